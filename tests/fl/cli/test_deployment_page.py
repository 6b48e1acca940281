"""The deployment page and the compose example, with their commands run as they are written."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import yaml

from tests.support.deployment import Deployment, find_free_port, fork_command
from tests.support.docs import ROOT

EXAMPLE = ROOT / "examples" / "deploy"
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}


def run_concurrently(commands, forked_directories=()):
    """Run the script for each directory in `commands` concurrently, and return the output of each.

    A script in `forked_directories` must be one `secagg` command, which is forked to avoid the cost of its imports.
    """
    with ExitStack() as stack:
        shells = {}
        forks = {}
        for directory, script in commands.items():
            if directory in forked_directories:
                program, *arguments = shlex.split(script.replace("$SITE", directory.name))
                assert program == "secagg"
                forks[directory] = fork_command(arguments, directory, "output.txt")
                stack.callback(forks[directory].join)
                stack.callback(forks[directory].kill)
                continue
            shell = subprocess.Popen(
                ["bash", "-ec", script],  # a last command replaces the shell, so `kill` reaches it
                cwd=directory,
                env=ENVIRONMENT | {"SITE": directory.name},
                stdout=stack.enter_context((directory / "output.txt").open("w")),
                stderr=subprocess.STDOUT,
            )
            shells[directory] = shell
            stack.callback(shell.wait)
            stack.callback(shell.kill)
        for directory, shell in shells.items():
            assert shell.wait(500) == 0, (directory / "output.txt").read_text()
        for directory, process in forks.items():
            process.join(500)
            assert process.exitcode == 0, (directory / "output.txt").read_text()
    return {directory: (directory / "output.txt").read_text() for directory in commands}


def test_deployment_page_trains_private_model_at_five_sites(tmp_path):
    hub = tmp_path / "coordinator"
    sites = [tmp_path / str(number) for number in range(5)]
    parties = {"coordinator": [hub], "each site": sites, "everyone": [hub, *sites]}
    for directory in parties["everyone"]:
        directory.mkdir()
    page = (ROOT / "docs/deployment.md").read_text("utf-8").replace("8443", str(find_free_port()))
    (_, install), *blocks = re.findall(r"^```sh\n# (.*?)\n(.*?)^```$", page, re.DOTALL | re.MULTILINE)
    assert "fl" in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert install == "pip install './secagg[fl]'\n"  # the one block that is not run

    commands = {}
    outputs = {}
    for party, script in blocks:
        command = " ".join(re.findall(r"^secagg (\w+)", script, re.MULTILINE))
        commands |= dict.fromkeys(parties[party], script)
        if command != "serve":  # `serve` runs concurrently with the next block.
            outputs[command] = run_concurrently(commands, forked_directories=sites[1:])
            commands = {}
        for site in sites:  # Copy the files that the page tells the parties to exchange.
            if command == "keygen":
                shutil.copy(site / f"hospital-{site.name}.pub", hub)
            if command == "roster":
                shutil.copy(hub / "roster.yaml", site)
                shutil.copy(hub / "ca.pem", site)

    assert "ε = 3, δ = 1e-05 for each record; the server is not trusted" in outputs["plan"][hub]
    assert float(re.search(r"accuracy +([\d.]+)% on the test set", outputs["join"][hub])[1]) > 70
    assert len({(directory / "output/model.safetensors").read_bytes() for directory in parties["everyone"]}) == 1
    assert (hub / "output/report.html").exists()
    assert "rounds 1 to 100 completed" in outputs["audit"][hub]
    for site in sites:
        assert re.search(r"check +(\S+)", outputs["keygen"][site])[1] in outputs["roster"][site]
        assert "signed every entry" in outputs["audit"][site]
        assert "spent   ε = 3, δ = 1e-05 for each record" in outputs["ledger"][site]


def test_compose_commands_train_and_report_health(tmp_path):
    run_concurrently({tmp_path: shlex.quote(str(EXAMPLE / "prepare.sh"))})
    text = (EXAMPLE / "compose.yaml").read_text().replace("//coordinator:", "//localhost:")
    with Deployment(tmp_path / "unused") as deployment:
        text = text.replace("0.0.0.0", "127.0.0.1").replace("8443", str(deployment.port))
        services = yaml.safe_load(text)["services"]

        def start_service(name, *settings):
            [volume] = services[name]["volumes"]
            change_directory = partial(os.chdir, tmp_path / volume.removesuffix(":/data"))
            return deployment.start(name, *services[name]["command"], settings=settings, prepare=change_directory)

        def is_healthy():
            probe = [sys.executable, *services["coordinator"]["healthcheck"]["test"][2:]]
            return not subprocess.run(probe, cwd=tmp_path / "run/coordinator", capture_output=True).returncode

        assert not is_healthy()
        hub = start_service("coordinator", f"network.port={deployment.port}", "aggregation.num_rounds=2")
        deployment.run_until(lambda: hub.get_events("listening"))
        assert is_healthy()
        sites = [start_service(name) for name in services if name != "coordinator"]
        assert deployment.wait_for_exit(hub, *sites) == [0] * 6
    assert hub.events[-1]["rounds"] == 2


def test_dockerfile_copies_all_wheel_sources(tmp_path):
    dockerfile = (EXAMPLE / "Dockerfile").read_text()
    ignore_patterns = (EXAMPLE / "Dockerfile.dockerignore").read_text().split()
    (tmp_path / "source").mkdir()
    for *sources, target in map(str.split, re.findall(r"^COPY (.*)", dockerfile, re.MULTILINE)):
        for source in sources:
            assert f"!{source}" in ignore_patterns
            copy = partial(shutil.copytree, symlinks=True) if (ROOT / source).is_dir() else shutil.copy
            copy(ROOT / source, tmp_path / target.lstrip("/"))
    run_concurrently({tmp_path: "python -m build --wheel --no-isolation source"})
    assert list(tmp_path.glob("source/dist/secagg-*.whl"))
