"""With default settings, a one-off sum leaks no input, and no figure that it reports is false."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

from secagg import (
    Client,
    FixedPoint,
    Identity,
    InputError,
    Layout,
    MemoryStore,
    Policy,
    Roster,
    RoundAborted,
    Server,
    Update,
    run_in_memory,
    simulate_round,
    wire,
)
from secagg.dp import ClientLevel, Ledger, PrivatePolicy, SqliteStore
from secagg.fl.cli import main
from secagg.transport import (
    Limits,
    client_tls,
    collect_sum,
    collect_sum_async,
    contribute,
    contribute_async,
    server_tls,
)
from secagg.transport.sum_input import SumInput
from tests.support.deployment import NAMES, Deployment
from tests.support.network import Network

PRIVATE = "--set=security.differential_privacy={enabled: true, target_epsilon: 50}"
CLIP = "--set=security.differential_privacy.l2_norm_clip="
COUNTS = [pd.Series(list(answers)).value_counts() for answers in ("y" * 9 + "n", "n" * 9 + "y", "y" * 9 + "n")]


@pytest.fixture
async def network():
    async with Network() as network:
        yield network


@pytest.fixture
def deployment(tmp_path):
    return Deployment(tmp_path)


async def run_sum(network, inputs, cohort=None, **options):
    """Return the coordinator's aggregate or error, and each site's."""
    url = asyncio.Future()
    encoding = FixedPoint(Layout.of(next(iter(inputs.values()))), 1000, (1, 5))
    coordinator = network.spawn_task(
        collect_sum_async(network.roster, encoding, cohort=cohort, on_listening=url.set_result)
    )
    await url
    sites = [
        contribute_async(
            url.result(), network.identities[name], network.roster, values, network.stores[name], **options
        )
        for name, values in inputs.items()
    ]
    aggregate, *outcomes = await asyncio.gather(coordinator, *sites, return_exceptions=True)
    return aggregate, outcomes


def start_sites(threads, deployment, inputs, weights=None):
    options = {
        "tls": client_tls(deployment.tls.ca),
        "policy": Policy(encodings=(FixedPoint, ClientLevel)),
        "limits": Limits(give_up_seconds=20, backoff_seconds=0.05),
    }
    for name, values, weight in zip(reversed(NAMES), inputs, weights or [1] * 5, strict=False):
        identity = deployment.identities[name]
        threads.submit(
            contribute, deployment.url, identity, deployment.roster, values, MemoryStore(), weight=weight, **options
        )


def run_sum_command(deployment, inputs, *options, weights=None):
    """Return the exit status of `secagg sum`, which writes result.npy. With one input, no site starts."""
    example = deployment.directory / "example.npy"
    np.save(example, inputs[0])
    arguments = "sum", deployment.config, deployment.directory / "result.npy", "--like", example, *options
    timeout = f"--set=network.wait_seconds={20 if len(inputs) > 1 else 0.01}"
    with ThreadPoolExecutor(5) as threads:
        if len(inputs) > 1:
            start_sites(threads, deployment, inputs, weights)
        return main([*map(str, arguments), timeout])


def run_contribute_command(deployment, values, encoding, *options):
    """Return the exit status of `secagg contribute` at site a. Four other sites contribute zeros."""
    path = deployment.directory / "input.npy"
    np.save(path, values)
    tls = server_tls(deployment.tls.certificate, deployment.tls.key)
    with ThreadPoolExecutor(5) as threads:
        threads.submit(collect_sum, deployment.roster, encoding, port=deployment.port, tls=tls, wait=20)
        start_sites(threads, deployment, [np.zeros_like(values)] * 4)
        return main(
            ["contribute", deployment.url, str(path), "--settings", str(deployment.get_settings_path("a")), *options]
        )


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda x: {"x": x, "y": -x}, id="same"),
        pytest.param(lambda x: {"y": -x, "x": x}, id="tensor order"),
        pytest.param(lambda x: {"x": x.astype(np.float32), "y": -x.astype(np.int16)}, id="dtype"),
        pytest.param(lambda x: np.concatenate([-x[::-1], [0], x]), id="label order, empty label and one array"),
        pytest.param(lambda x: {"x": x, "y": x + 0.5}, id="one tensor changed"),
    ],
)
async def test_repeat_of_finished_sum_requires_again(network, transform):
    arrays = {name: np.array([1.0, 2, 4]) + 10 * index for index, name in enumerate(NAMES)}
    first, _ = await run_sum(network, {name: {"x": arrays[name], "y": -arrays[name]} for name in "abcd"}, cohort="abcd")
    assert first.included == list("abcd")

    inputs = {name: transform(array) for name, array in arrays.items()}
    second, outcomes = await run_sum(network, inputs, weight=2)
    assert isinstance(second, RoundAborted)
    assert any(isinstance(outcome, InputError) and "--again" in str(outcome) for outcome in outcomes[:4])

    third, _ = await run_sum(network, inputs, again=True)
    assert third.included == NAMES


@pytest.mark.parametrize("keep_key", [True, False])
async def test_renamed_site_still_requires_again(network, keep_key):
    inputs = [np.array([index + 1.0]) for index in range(5)]
    await run_sum(network, dict(zip(NAMES, inputs, strict=True)))
    network.identities = {
        name.upper(): Identity(name.upper(), identity.secret) if keep_key else Identity.generate(name.upper())
        for name, identity in network.identities.items()
    }
    network.roster = Roster.of(network.identities.values())
    network.stores = {name.upper(): store for name, store in network.stores.items()}
    aggregate, _ = await run_sum(network, dict(zip(network.identities, inputs, strict=True)))
    assert isinstance(aggregate, RoundAborted)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ((PRIVATE,), "--clip NORM"),
        ((PRIVATE, "--bound=1000"), "--clip 2000"),
        ((PRIVATE, f"{CLIP}1", "--bound=1000"), "--bound"),
        ((PRIVATE, f"{CLIP}1", "--set=security.differential_privacy.noise_multiplier=0.12"), "exceeds target_epsilon"),
        (("--set=security.differential_privacy.enabled=false", f"{CLIP}1"), "--clip has no effect"),
    ],
)
def test_sum_rejects_ignored_or_missing_settings(deployment, capsys, options, advice):
    assert run_sum_command(deployment, [np.full(4, 137.0)], *options) == 2
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize("clip", [1, 1000])
def test_noisy_sum_reports_clipping_and_valid_bound(deployment, capsys, clip):
    assert run_sum_command(deployment, [np.array([137.0])] * 5, PRIVATE, f"{CLIP}{clip}") == 0
    summary = capsys.readouterr().out
    match = re.search(r"within (\S+) of the sum of the clipped inputs", summary)
    assert match
    assert abs(np.load(deployment.directory / "result.npy")[0] - 5 * min(137, clip)) <= float(match[1])
    assert f"L2 norm above {clip}.0 was scaled down" in summary
    assert "ε = 50," in summary


@pytest.mark.parametrize(
    ("clip", "expected"), [(1.0, "clipped from L2 norm 137 to 1.0: the sum holds 0.00729927"), (200.0, "not clipped")]
)
def test_contribute_reports_clipping(deployment, capsys, clip, expected):
    values = np.array([137.0])
    budget = "--set=policy.privacy={unit: client, epsilon: 50}"
    assert run_contribute_command(deployment, values, ClientLevel(Layout.of(values), clip, 1.0), budget) == 0
    assert expected in capsys.readouterr().out
    assert "norm" not in deployment.get_log_path("a").read_text()


def test_site_summary_shows_overruns(deployment, capsys):
    store = SqliteStore(deployment.get_settings_path("a").with_name("state.db"))
    store.update("overruns", lambda _: wire.pack((1, (2, 0, 0.0, 0, 0.0))))
    assert run_contribute_command(deployment, np.ones(2), FixedPoint(Layout.of(np.ones(2)))) == 0
    assert "overruns  2 that did not depend on the data" in capsys.readouterr().out


def test_summaries_without_privacy_warn_of_differencing(deployment, capsys):
    values = np.ones(2)
    assert run_sum_command(deployment, [values] * 5) == 0
    assert "subtracting two sums" in capsys.readouterr().out
    assert run_contribute_command(deployment, values, FixedPoint(Layout.of(values))) == 0
    assert "subtracting two sums" in capsys.readouterr().out


@pytest.mark.parametrize(
    "inputs",
    [
        pytest.param(np.array([[1, 0], [0, 2], [0, 3], [0, -7], [0, 0]]), id="int64"),
        pytest.param(np.array([[True], [False], [False], [True], [False]]), id="bool"),
        pytest.param(np.array([255, 254, 255, 255, 255], np.uint8), id="uint8 scalar"),
        pytest.param(np.array([[2**57 + index] for index in range(5)]), id="beyond float64"),
        pytest.param(np.array([[65504], [65504], [65504], [65504], [65472]], np.float16), id="float16"),
    ],
)
def test_mean_is_within_its_reported_bound(deployment, capsys, inputs):
    weights = [1, 2, 3, 1, 4]
    options = "--mean", "--max-weight=4", "--bound=65504", "--json"
    assert run_sum_command(deployment, list(inputs), *options, weights=weights) == 0
    error_bound = json.loads(capsys.readouterr().out.splitlines()[-1])["error_bound"]
    means = np.load(deployment.directory / "result.npy").ravel().tolist()
    for mean, column in zip(means, inputs.reshape(5, -1).T.tolist(), strict=True):
        expected = sum(Fraction(value) * weight for value, weight in zip(column, weights, strict=True)) / 11
        assert abs(Fraction(mean) - expected) <= error_bound <= abs(expected) * 1e-3


def test_printed_bound_is_rounded_up(deployment, capsys):
    half_step = 2.0**-26  # every input is rounded by this much, the maximum
    assert run_sum_command(deployment, [np.array([half_step])] * 5, "--mean") == 0
    error = abs(np.load(deployment.directory / "result.npy")[0] - half_step)
    assert 0 < error <= float(re.search(r"within (\S+)", capsys.readouterr().out)[1])


LABELLED_INPUTS = {
    "value counts": COUNTS,
    "integer labels": [pd.Series([9, 1], index) for index in ([0, 1], [1, 0], [0, 1])],
    "categorical": [counts.set_axis(pd.CategoricalIndex(counts.index)) for counts in COUNTS],
    "columns": [pd.DataFrame([[9, 1]], columns=list(columns)) for columns in ("yn", "ny", "yn")],
    "rows": [pd.DataFrame([[9], [1]], index=list(rows)) for rows in ("yn", "ny", "yn")],
}


@pytest.mark.parametrize("inputs", LABELLED_INPUTS.values(), ids=LABELLED_INPUTS)
def test_labelled_inputs_are_added_by_label(inputs):
    assert simulate_round(inputs).sum.to_numpy().ravel().tolist() == [19, 11]


@pytest.mark.parametrize(
    "inputs",
    [[COUNTS[0].to_numpy(), *COUNTS[1:]], [pd.Series([9, 1]), pd.Series([9, 1])[::-1], pd.Series([9, 1])]],
    ids=["array first", "reversed range"],
)
def test_labelled_inputs_are_rejected_by_positional_layout(inputs):
    with pytest.raises(InputError, match=r"\.reindex\("):
        simulate_round(inputs)


def test_budget_rejects_labels_before_connecting():
    policy = PrivatePolicy(ledger=Ledger(MemoryStore(), unit="client", epsilon=8, delta=1e-5))
    with pytest.raises(InputError, match="takes no pandas labels"):
        SumInput({"answers": COUNTS[0]}, 1, policy)


def test_client_rejects_labelled_input(network):
    server = Server(network.roster, FixedPoint(Layout.of(np.zeros(2, np.int64))), 1)
    clients = {name: Client(network.identities[name], network.roster, MemoryStore()) for name in NAMES}
    with pytest.raises(InputError, match=r"\.reindex\(labels, fill_value=0\)\.to_numpy\(\)"):
        run_in_memory(server, clients, dict.fromkeys(NAMES, Update(COUNTS[0])))


async def test_contribute_rejects_labelled_input(network):
    url = asyncio.Future()
    encoding = FixedPoint(Layout.of(np.zeros(2, np.int64)))
    network.spawn_task(collect_sum_async(network.roster, encoding, on_listening=url.set_result))
    await url
    sites = [
        contribute_async(url.result(), network.identities[name], network.roster, COUNTS[1], network.stores[name])
        for name in NAMES
    ]
    for outcome in await asyncio.gather(*sites, return_exceptions=True):
        assert isinstance(outcome, InputError)
        assert ".reindex(" in str(outcome)
