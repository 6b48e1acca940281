"""The statistics guide, with its commands run as they are written."""

import json
import os
import re
import shlex
import shutil
import subprocess
from functools import partial

import pytest
from safetensors.numpy import load_file

from secagg.dp import Ledger, SqliteStore
from secagg.fl.cli import main
from tests.support.deployment import Deployment
from tests.support.docs import ROOT
from tests.support.skipped_waits import enter_directory_without_waits
from tests.support.tables import create_cohort

PAGE = (ROOT / "docs/statistics.md").read_text("utf-8")


def test_guide_runs_statistics_training_and_evaluation_on_one_budget_over_tls(tmp_path, monkeypatch):
    hub = tmp_path / "coordinator"
    sites = [tmp_path / str(number) for number in range(5)]
    parties = {"coordinator": [hub], "each site": sites, "everyone": [hub, *sites]}
    cohort = create_cohort(5000)
    hub.mkdir()
    for index, site in enumerate(sites):  # steps 2 and 3 of the deployment tutorial
        site.mkdir()
        cohort[index::5].to_csv(site / "table.csv", index=False)
        monkeypatch.chdir(site)
        assert main(["keygen", f"hospital-{index}"]) == 0
    monkeypatch.chdir(hub)
    assert main(["init", "localhost"]) == 0
    assert main(["roster", "add", *map(str, tmp_path.glob("*/hospital-*.pub"))]) == 0
    for site in sites:
        shutil.copy(hub / "roster.yaml", site)
        shutil.copy(hub / "ca.pem", site)

    results = {}
    with Deployment(tmp_path / "unused") as deployment:
        page = PAGE.replace("8443", str(deployment.port))
        for party, script in re.findall(r"^```sh\n# (.*?)\n(.*?)^```$", page, re.DOTALL | re.MULTILINE):
            setup, _, command = script.partition("\nsecagg ") if "END" in script else ("", "", script[7:])
            arguments = shlex.split(command)
            for directory in parties[party]:
                subprocess.run(
                    ["bash", "-ec", setup], cwd=directory, env=os.environ | {"SITE": directory.name}, check=True
                )
                if arguments:
                    process = deployment.start(
                        directory.name, *arguments, prepare=partial(enter_directory_without_waits, directory)
                    )
                    results[arguments[0]] = process
            if party == "each site":
                running = deployment.running_parties
                assert not any(deployment.wait_for_exit(*running)), [process.text_lines for process in running]

    statistics = results["stats"].events[-1]
    assert statistics["rows"] == pytest.approx(5000, abs=80)
    assert statistics["columns"]["age"]["mean"] == pytest.approx(cohort.age.mean(), abs=1)
    assert statistics["columns"] == json.loads((hub / "statistics/cohort.json").read_text())["columns"]
    assert (hub / "statistics/cohort.html").exists()
    summary = results["serve"].events[-1]
    assert summary["rounds"] == 20
    assert summary["site_metrics"]["accuracy"] > 0.6
    assert load_file(hub / "output/model.safetensors")["0.mean"] == pytest.approx([55, 30], abs=4)
    account = Ledger.read(SqliteStore(sites[0] / "state.db"))
    assert account.rounds == 1 + 1 + 20 + 1
    costs = {name: guarantee.epsilon for name, guarantee in account.compute_study_costs().items()}
    assert costs == pytest.approx({"Relapse: statistics": 1, "Relapse": summary["epsilon"]}, rel=1e-4)
    assert 2.4 < summary["epsilon"] <= 2.5 < account.spent.epsilon <= 3
    for log in (hub / "statistics/cohort.audit.jsonl", hub / "output/audit.jsonl", sites[0] / "output/audit.jsonl"):
        assert main(["audit", str(log), "--roster", "roster.yaml"]) == 0


def test_python_example_prints_a_frame(capsys):
    exec(re.search(r"^```python\n(.*?)^```$", PAGE, re.DOTALL | re.MULTILINE)[1], {})
    assert re.search(r"age +6 +0 +51.0", capsys.readouterr().out)
