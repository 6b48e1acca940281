"""The ResNet, LoRA and segmentation examples, each as `serve` and three `join` processes over TLS."""

import argparse
import filecmp
import json
import multiprocessing
import sys
import tempfile
from pathlib import Path

import safetensors

from benchmarks.common import print_table
from secagg import Roster
from secagg.fl.keyfiles import save_roster
from tests.support.deployment import COORDINATOR, NAMES, Deployment
from tests.support.docs import ROOT

SITE_NAMES = NAMES[:3]
# For each example, the task's arguments and the coordinator's settings of a small run.
SMALL_RUNS = {
    "resnet": ({"example_count": 8, "image_size": 32}, ["aggregation.num_rounds=1"]),
    "lora": ({"example_count": 4}, []),
    "segmentation": ({"example_count": 32}, ["aggregation.num_rounds=3"]),
}
_TIMEOUT_SECONDS = 600


def run_example(name: str, output_directory: Path, is_small: bool) -> dict:
    """Return the records of the rounds. Raise `RuntimeError` unless every party ends with the same model."""
    arguments, overrides = SMALL_RUNS[name] if is_small else ({}, [])
    task_settings = [f"task.function={name}_task:create_task", f"task.arguments={json.dumps(arguments)}"]
    with Deployment(output_directory) as deployment:
        save_roster(output_directory / "roster.yaml", Roster.of(map(deployment.identities.get, SITE_NAMES)))
        deployment.config.write_text((ROOT / "examples" / name / "coordinator.yaml").read_text())
        network = f"network={{port: {deployment.port}, certificate: server.pem, key: server.key}}"
        parties = [deployment.serve(network, *task_settings, *overrides)]
        for index, site_name in enumerate(SITE_NAMES):
            site_arguments = f"task.arguments={json.dumps({'site': index} | arguments)}"
            parties.append(deployment.join(site_name, task_settings[0], "task.arguments=null", site_arguments))
        deployment.run_until(lambda: not deployment.running_parties, timeout=_TIMEOUT_SECONDS)
        if any(party.exit_code for party in parties):
            raise RuntimeError([(party.name, party.exit_code, party.text_lines[-5:]) for party in parties])
        paths = [deployment.get_log_path(party).parent / "model.safetensors" for party in (COORDINATOR, *SITE_NAMES)]
    if not all(filecmp.cmp(paths[0], path, shallow=False) for path in paths[1:]):
        raise RuntimeError(f"the parties of {name} saved different models")
    with safetensors.safe_open(paths[0], "numpy") as file:
        adapter_keys = [key for key in file.keys() if "lora_" in key or "modules_to_save" in key]  # noqa: SIM118
        adapter_bytes = sum(file.get_tensor(key).nbytes for key in adapter_keys)
    return {
        "rounds": parties[0].get_events("round"),
        "model_bytes": paths[0].stat().st_size,
        "adapter_bytes": adapter_bytes,
    }


def summarize_run(name: str, result: dict) -> tuple:
    rounds = result["rounds"]
    figures = ", ".join(f"{key} {value:.3f}" for key, value in rounds[-1]["site_metrics"].items())
    bytes_down = max(record["bytes_out"] for record in rounds[1:] or rounds) / len(SITE_NAMES)
    ratio = bytes_down / result["adapter_bytes"] if result["adapter_bytes"] else "–"
    return name, len(rounds), figures, result["model_bytes"] / 1e6, bytes_down / 1e6, ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(SMALL_RUNS))
    parser.add_argument("--small", action="store_true", help="few records and rounds; prints JSON")
    options = parser.parse_args()
    names = options.names or list(SMALL_RUNS)
    sys.path += [str(ROOT / "examples" / name) for name in names]
    # The parties are forked from one process, so that the libraries are imported once.
    multiprocessing.set_forkserver_preload([*(f"{name}_task" for name in names), "tests.support.preload"])
    results = {}
    for name in names:
        with tempfile.TemporaryDirectory() as directory_name:
            results[name] = run_example(name, Path(directory_name), options.small)
    if options.small:
        print(json.dumps(results))
    else:
        header = (
            "example",
            "rounds",
            "on the sites' test sets",
            "model MB",
            "MB down per site and round",
            "of adapter",
        )
        print_table(header, (summarize_run(*item) for item in results.items()))


if __name__ == "__main__":
    main()
