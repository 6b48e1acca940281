"""Runs the app on a SuperLink and five SuperNodes on 127.0.0.1, with keys that last for this run only."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from secagg import Identity, Roster
from secagg.dp import noise_for
from secagg.fl.keyfiles import save_identity, save_roster

HOST = "127.0.0.1"
SITE_COUNT = 5
DELTA = 1e-5
STEP_SECONDS = 60.0


def create_sites(
    output_directory: Path,
    epsilon: float | None = None,
    site_count: int = SITE_COUNT,
    step_seconds: float = STEP_SECONDS,
) -> list[dict]:
    """Write the keys and roster.yaml, and return each SuperNode's node config."""
    identities = [Identity.generate(f"site-{index}") for index in range(site_count)]
    save_roster(output_directory / "roster.yaml", Roster.of(identities))
    for identity in identities:
        save_identity(output_directory / f"{identity.name}.key", identity)
    budget = {"secagg-epsilon": epsilon, "secagg-delta": DELTA, "secagg-step-seconds": step_seconds}
    return [
        {
            "partition-id": index,
            "secagg-identity": str(output_directory / f"{identity.name}.key"),
            "secagg-roster": str(output_directory / "roster.yaml"),
            "secagg-store": str(output_directory / f"{identity.name}.db"),
            **({"secagg-privacy": "none"} if epsilon is None else budget),
        }
        for index, identity in enumerate(identities)
    ]


def run_app(app_directory: Path, output_directory: Path, node_configs: list[dict], run_config: dict) -> None:
    """Run the app and print the ServerApp's log. The other logs go into `output_directory`."""
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "FLWR_HOME": str(output_directory),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "no_proxy": HOST,
    }
    superlink_port, *supernode_ports = find_free_ports(1 + len(node_configs))
    address = f"{HOST}:{superlink_port}"
    (output_directory / "config.toml").write_text(
        f'[superlink]\ndefault = "loopback"\n[superlink.loopback]\naddress = "{address}"\ninsecure = true\n'
    )
    with ExitStack() as exit_stack:

        def start_program(program: str, port: int, *options: str) -> None:
            log_file = exit_stack.enter_context((output_directory / f"{program}-{port}.log").open("w"))
            command = [program, "--insecure", "--host", HOST, "--port", str(port), *options]
            process = exit_stack.enter_context(
                subprocess.Popen(command, env=environment, stdout=log_file, stderr=log_file)
            )
            exit_stack.callback(process.terminate)
            while not is_listening(port):
                if process.poll() is not None:
                    raise SystemExit(f"{program} did not start:\n{Path(log_file.name).read_text()}")
                time.sleep(0.2)

        start_program("flower-superlink", superlink_port)
        for port, config in zip(supernode_ports, node_configs, strict=True):
            start_program(
                "flower-supernode", port, "--superlink", address, "--node-config", format_config_option(config)
            )
        options = format_config_option({"roster": str(output_directory / "roster.yaml"), **run_config})
        subprocess.run(
            ["flwr", "run", app_directory, "loopback", "--stream", "-c", options], env=environment, check=True
        )
        # `flwr run` exits with 0 whether or not the run succeeds.
        [run] = json.loads(subprocess.check_output(["flwr", "list", "--format", "json"], env=environment))["runs"]
        if run["status"] != "finished:completed":
            raise SystemExit(f"the run has status {run['status']}: {run['status-details']}")


def format_config_option(config: dict) -> str:
    return " ".join(f"{key}={json.dumps(value)}" for key, value in config.items())


def find_free_ports(port_count: int) -> list[int]:
    with ExitStack() as exit_stack:
        return [exit_stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(port_count)]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--epsilon", type=float, help=f"each site's budget for client-level DP, at δ = {DELTA}")
    parser.add_argument("--step-seconds", type=float, default=STEP_SECONDS, help="the fixed reply time under a budget")
    options = parser.parse_args()
    noise_multiplier = (
        0.0 if options.epsilon is None else noise_for(epsilon=options.epsilon, delta=DELTA, steps=options.rounds)
    )
    with tempfile.TemporaryDirectory() as directory_name:
        output_directory = Path(directory_name)
        node_configs = create_sites(output_directory, options.epsilon, step_seconds=options.step_seconds)
        run_config = {"rounds": options.rounds, "noise-multiplier": noise_multiplier}
        run_app(Path(__file__).parent, output_directory, node_configs, run_config)


if __name__ == "__main__":
    main()
