"""`secagg sum` and `secagg contribute`: behind a proxy, and in the advice of their errors."""

import asyncio
import json

import numpy as np
import pytest
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from secagg.fl.cli import main
from secagg.fl.cli.events import EventPrinter
from secagg.transport import Disconnected, client_tls, server_tls
from secagg.transport.websocket.messages import SUBPROTOCOL
from tests.support.certificates import make_certificates
from tests.support.deployment import COORDINATOR, NAMES, Deployment

FRAGMENT_BYTES = 1000


def start_contribution(deployment, name, url, *options):
    settings = deployment.get_settings_path(name)
    return deployment.start(
        name, "contribute", url, deployment.directory / "input.npy", "--settings", settings, *options
    )


def start_sum(deployment, result_name, *options):
    directory = deployment.directory
    return deployment.start(
        COORDINATOR, "sum", deployment.config, directory / result_name, "--like", directory / "input.npy", *options
    )


async def forward_in_fragments(source, sink):
    async for message in source:
        await sink.send(message[start : start + FRAGMENT_BYTES] for start in range(0, len(message), FRAGMENT_BYTES))
    await sink.close(source.close_code)


async def test_sum_works_behind_proxy_that_terminates_tls_and_fragments(tmp_path):
    async def handle_site(site):
        tls = client_tls(deployment.tls.ca)
        async with connect(deployment.url, ssl=tls, subprotocols=[SUBPROTOCOL], proxy=None) as hub:
            await asyncio.gather(
                forward_in_fragments(site, hub), forward_in_fragments(hub, site), return_exceptions=True
            )

    values = np.arange(50_000)
    np.save(tmp_path / "input.npy", values)
    (tmp_path / "proxy").mkdir()
    files = make_certificates(tmp_path / "proxy")
    proxy_tls = server_tls(files.certificate, files.key)
    with Deployment(tmp_path) as deployment:
        hub = start_sum(deployment, "sum.npy", "--front", files.certificate)
        await asyncio.to_thread(deployment.run_until, lambda: hub.events)
        async with serve(handle_site, "127.0.0.1", 0, ssl=proxy_tls, subprotocols=[SUBPROTOCOL]) as proxy:
            url = f"wss://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
            sites = [start_contribution(deployment, name, url, f"--set=ca={files.ca}") for name in NAMES]
            assert await asyncio.to_thread(deployment.wait_for_exit, hub, *sites) == [0] * 6
    np.testing.assert_array_equal(np.load(tmp_path / "sum.npy"), 5 * values)


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        ("--max-weight=0", "--max-weight must be"),
        (f"--max-weight={2**40}", "is too large for 5 sites"),
        ("--set=security.differential_privacy={enabled: true, target_epsilon: 1}", "a floating-point dtype"),
    ],
)
def test_invalid_sum_is_refused_with_flag_advice_before_any_file_is_written(tmp_path, capsys, option, advice):
    np.save(tmp_path / "input.npy", np.arange(3) * (1 if "privacy" in option else 1.0))
    config = Deployment(tmp_path).config
    assert main(["sum", str(config), str(tmp_path / "sum.npy"), f"--like={tmp_path / 'input.npy'}", option]) == 2
    assert advice in capsys.readouterr().err
    assert not list(tmp_path.glob("sum*"))


def test_confirmation_of_finish_is_printed_only_as_json(capsys):
    for as_json in (False, True):
        EventPrinter(as_json)(Disconnected("a", "it closed the connection", is_finished=True))
    EventPrinter(False)(Disconnected("b", "it closed the connection"))
    output = capsys.readouterr()
    assert output.err == "b is not connected: it closed the connection\n"
    assert json.loads(output.out)["site"] == "a"
