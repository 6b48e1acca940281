"""The example Flower app, with a dropout at each phase in turn and every round checked against plain FedAvg.

The tests run it in one process. Through a real SuperLink it takes minutes:
python -m tests.support.flower_example_checker [--dp]
"""

import argparse
import json
import os
import runpy
import shutil
import struct
import tempfile
from pathlib import Path
from unittest import mock

from tests.support.flower_grid import EXAMPLE_DIRECTORY, create_sites, serialize_messages, transfer_messages

# isort: split
import numpy as np
from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from secagg.dp import Ledger, SqliteStore
from secagg.fl.adapters.flower import SecureGrid
from secagg.fl.adapters.flower.envelope import unpack_envelope
from secagg.protocol.messages import PHASES

SITE_NAMES = [f"site-{index}" for index in range(5)]
client_app = ClientApp()
server_app = ServerApp()


@client_app.train()
@client_app.evaluate()
def run_site_with_dropout(message, context):
    """Site i fails in phase i of training round i + 1."""
    from secure_fedavg.client_app import app

    if message.metadata.message_type == "train":
        step = unpack_envelope(message.content)["step"].decode()
        site_index = context.node_config["partition-id"]
        # A SuperNode starts a process for each message, so the round count is kept in a file.
        counter_path = Path(context.node_config["secagg-store"]).with_suffix(".rounds")
        round_count = int(counter_path.read_text()) if counter_path.exists() else 0
        if step == PHASES[0]:
            round_count += 1
            counter_path.write_text(str(round_count))
        if round_count == site_index + 1 and step == PHASES[site_index]:
            raise ConnectionError("a planned dropout")
    return app(message, context)


@server_app.main()
def run_checked_server(grid, context):
    from secure_fedavg.server_app import app

    site_replies = []
    report = []
    pull_messages = grid.pull_messages
    run_secure_round = SecureGrid.send_and_receive

    def record_replies(message_ids):
        replies = list(pull_messages(message_ids))
        site_replies.extend(replies)
        return replies

    def run_checked_round(secure_grid, messages, timeout):
        site_replies.clear()
        replies = run_secure_round(secure_grid, messages, timeout=timeout)
        if messages:
            report.append(check_round(messages[0], replies[0], secure_grid, site_replies, context))
        return replies

    with (
        mock.patch.object(grid, "pull_messages", record_replies),
        mock.patch.object(SecureGrid, "send_and_receive", run_checked_round),
    ):
        app(grid, context)
    Path(context.run_config["roster"]).with_name("report.json").write_text(json.dumps(report))


def check_round(request, aggregate_reply, secure_grid, site_replies, context):
    """Assert that the round leaked nothing and, without DP, equals plain FedAvg. Return its report entry."""
    from secure_fedavg.client_app import evaluate, train

    is_training = request.metadata.message_type == "train"
    handler = train if is_training else evaluate
    plaintext_replies = {
        name: handler(next(transfer_messages([request])), Context(1, 1, {"partition-id": index}, RecordDict(), {}))
        for index, name in enumerate(SITE_NAMES)
    }
    assert_no_plaintext(site_replies, plaintext_replies.values())

    entry = {"training": is_training, "included": secure_grid.included if is_training else SITE_NAMES}
    if context.run_config["noise-multiplier"]:
        return entry | {"epsilons": {name: spent.epsilon for name, spent in secure_grid.spent.items()}}
    included_replies = [plaintext_replies[name] for name in entry["included"]]
    assert_matches_fedavg(aggregate_reply.content, included_replies, is_training, secure_grid.error_bound)
    if is_training:
        entry["error_bound"] = secure_grid.error_bound
    return entry


def assert_no_plaintext(site_replies, plaintext_replies):
    traffic = b"".join(map(serialize_message, site_replies))
    for reply in plaintext_replies:
        markers = extract_markers(reply.content)
        assert any(marker in serialize_message(reply) for marker in markers)
        assert not any(marker in traffic for marker in markers)
    assert all(reply.has_error() or list(reply.content) == ["secagg"] for reply in site_replies)


def assert_matches_fedavg(content, plaintext_replies, is_training, error_bound):
    weights = [reply.content["metrics"]["num-examples"] for reply in plaintext_replies]
    if is_training:
        expected_arrays, expected_metrics = FedAvg().aggregate_train(1, plaintext_replies)
    else:
        expected_arrays = {}
        expected_metrics = FedAvg().aggregate_evaluate(1, plaintext_replies)
    assert dict(content["metrics"]).keys() == {*expected_metrics, "num-examples"}
    assert content["metrics"]["num-examples"] == sum(weights)
    assert all(abs(content["metrics"][name] - value) < 1e-9 for name, value in expected_metrics.items())
    for name, expected in expected_arrays.items():
        actual = content["arrays"][name].numpy()
        inputs = [reply.content["arrays"][name].numpy() for reply in plaintext_replies]
        exact_mean = np.average(inputs, 0, np.array(weights, float))
        ulp = np.spacing(np.abs(inputs).max(0).astype(actual.dtype))
        assert actual.dtype == expected.numpy().dtype
        assert (abs(actual - exact_mean) <= error_bound + 2 * ulp).all(), name
        assert (abs(actual - expected.numpy()) <= error_bound + len(inputs) * ulp).all(), name


def serialize_message(message):
    return b"".join(serialize_messages([message]).values())


def extract_markers(content):
    """Return a reply's values as they would be serialized. Each is too long to occur by chance."""
    markers = [array.numpy().tobytes()[:8] for record in content.array_records.values() for array in record.values()]
    markers += [struct.pack("<d", value) for value in content["metrics"].values()]
    return [marker for marker in markers if marker.count(0) < 4] + [b"num-examples"]


def check_report(output_directory, round_count, epsilon=None):
    """Assert that the report has the planned dropouts and each ledger's ε, and return it."""
    report = json.loads((output_directory / "report.json").read_text())
    training_entries = [entry for entry in report if entry["training"]]
    assert len(training_entries) == round_count
    for index, entry in enumerate(training_entries):
        has_uploaded = PHASES[index] in ("confirm", "unmask")
        assert entry["included"] == [name for name in SITE_NAMES if name != SITE_NAMES[index] or has_uploaded]
    if epsilon:
        spent = {name: Ledger.read(SqliteStore(output_directory / f"{name}.db")).spent.epsilon for name in SITE_NAMES}
        assert {name: report[-1]["epsilons"].get(name, 0.0) for name in SITE_NAMES} == spent
        assert 0 < spent["site-0"] < spent["site-4"] <= epsilon  # site-0 dropped out of one round
    return report


def copy_example_with_checker(destination):
    """Copy the example app to `destination`, with this module's apps as its components."""
    app_directory = shutil.copytree(EXAMPLE_DIRECTORY, destination)
    # Flower requires the module of a component to be in the app, and to assign the named attribute.
    (app_directory / "checker.py").write_text(
        "from tests.support import flower_example_checker\napps = flower_example_checker\n"
    )
    project = (app_directory / "pyproject.toml").read_text()
    for component in ("client_app", "server_app"):
        project = project.replace(f"secure_fedavg.{component}:app", f"checker:apps.{component}")
    (app_directory / "pyproject.toml").write_text(project)
    return app_directory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dp", action="store_true", help="two rounds with DP, which check each site's ε")
    has_dp = parser.parse_args().dp
    round_count = 2 if has_dp else len(PHASES)
    epsilon = 8.0 if has_dp else None
    os.environ |= {"PYTHONPATH": str(EXAMPLE_DIRECTORY.parents[1]), "OMP_NUM_THREADS": "1"}
    run_app = runpy.run_path(str(EXAMPLE_DIRECTORY / "run_locally.py"))["run_app"]
    with tempfile.TemporaryDirectory() as directory_name:
        output_directory = Path(directory_name)
        app_directory = copy_example_with_checker(output_directory / "app")
        run_config = {"rounds": round_count, "fraction-evaluate": 0.0, "noise-multiplier": 1.0 if has_dp else 0.0}
        run_app(app_directory, output_directory, create_sites(output_directory, epsilon), run_config)
        print(*check_report(output_directory, round_count, epsilon), sep="\n")


if __name__ == "__main__":
    main()
