"""A record-level study through three roster changes and the loss of the coordinator's output, as real processes."""

import os
import shutil
import signal
from contextlib import chdir
from functools import partial

import pytest

from secagg.crypto.primitives import sha256
from secagg.fl.audit.log import AuditLogReader
from tests.support.deployment import COORDINATOR, Deployment

TASK_OPTION = "--task=tests.support.deployment:create_regression_task"
ROUND_COUNT = 12
SPARE_ROUND_COUNT = 22


class Consortium:
    """Gives each party its own directory and roster, and uses only the commands that an operator has."""

    def __init__(self, directory, deployment, secagg):
        self.directory = directory
        self.deployment = deployment
        self.sites = []
        self._secagg = secagg
        self.run_command(COORDINATOR, "init", "127.0.0.1", f"--port={deployment.port}", TASK_OPTION)

    def run_command(self, party, *arguments, status=0):
        (self.directory / party).mkdir(exist_ok=True)
        with chdir(self.directory / party):
            return self._secagg(*arguments, status=status)

    def generate_key(self, name, action):
        (self.directory / name / f"{name}.key").unlink(missing_ok=True)
        (self.directory / name / f"{name}.pub").unlink(missing_ok=True)
        public_key_path = self.directory / name / self.run_command(name, "keygen", name)["public"]
        self.run_command(COORDINATOR, "roster", action, public_key_path)

    def add_site(self, name):
        self.run_command(name, "init", "--site", name, TASK_OPTION, f"--task-arg=seed={len(self.sites)}")
        shutil.copy(self.directory / COORDINATOR / "ca.pem", self.directory / name)
        self.generate_key(name, "add")
        self.sites.append(name)

    def accept_roster(self):
        fingerprint = self.run_command(COORDINATOR, "roster", "show")["fingerprint"]
        for name in self.sites:
            self.run_command(name, "roster", "accept", f"../{COORDINATOR}/roster.yaml", "--fingerprint", fingerprint)

    def start(self, party, *arguments, settings):
        prepare = partial(os.chdir, self.directory / party)
        return self.deployment.start(party, *arguments, settings=settings, prepare=prepare)

    def serve(self, *settings):
        settings += (
            f"aggregation={{num_rounds: {ROUND_COUNT}, min_available_clients: {len(self.sites)}}}",
            f"security.differential_privacy.spare_rounds={SPARE_ROUND_COUNT}",
        )
        return self.start(COORDINATOR, "serve", "coordinator.yaml", settings=settings)

    def join(self, name):
        settings = "policy.privacy.max_records=16", "policy.privacy.step_seconds=0.2", "limits.backoff_seconds=0.2"
        return self.start(name, "join", self.deployment.url, settings=settings)

    def train_until_round(self, last_round):
        """Start all parties, stop them with SIGTERM after `last_round`, and return the coordinator's process."""
        parties = [self.serve(), *map(self.join, self.sites)]

        def stop_parties(party, event):
            if event.get("event") == "round" and event["round"] == last_round and not event["aborted"]:
                for party in parties:
                    os.kill(party.pid, signal.SIGTERM)

        self.deployment.run_until(lambda: not self.deployment.running_parties, stop_parties)
        assert {party.exit_code for party in parties} == {128 + signal.SIGTERM}, [p.text_lines for p in parties]
        return parties[0]


def test_study_survives_roster_changes_and_lost_output_within_first_budget(tmp_path, secagg):
    output_directory = tmp_path / COORDINATOR / "output"
    with Deployment(tmp_path / "unused") as deployment:
        consortium = Consortium(tmp_path, deployment, secagg)
        for name in "abcde":
            consortium.add_site(name)
        consortium.accept_roster()
        first_hub = consortium.train_until_round(3)
        assert (output_directory / "model.safetensors").exists()
        first_budget = consortium.run_command("a", "ledger", "state.db")["epsilon"]

        consortium.add_site("f")
        consortium.generate_key("b", "replace")
        consortium.run_command(COORDINATOR, "roster", "remove", "c")
        consortium.sites.remove("c")
        hub = consortium.serve()
        outdated_sites = [consortium.join(name) for name in "ac"]
        assert deployment.wait_for_exit(*outdated_sites) == [1, 1]
        assert "secagg roster accept" in outdated_sites[0].text_lines[-1]
        deployment.run_until(lambda: len(hub.get_events("rejected")) == 2)
        assert sorted(event["cause"] for event in hub.get_events("rejected")) == [
            "login of 'a': the site and the hub have different rosters",
            "the name and key are not on the hub's roster, or the login is not fresh",
        ]
        hub.process.kill()
        deployment.wait_for_exit(hub)

        consortium.accept_roster()
        hub = consortium.train_until_round(6)
        completed = [event for event in hub.get_events("round") if not event["aborted"]]
        assert [(event["round"], event["included"]) for event in completed[:3]] == [
            (number, list("abdef")) for number in (4, 5, 6)
        ]
        assert first_hub.get_events("round")[-1]["epsilon"] <= completed[0]["epsilon"] <= 3

        shutil.copy(output_directory / "audit.jsonl", tmp_path / "first.jsonl")
        shutil.rmtree(output_directory)
        site_model_path = tmp_path / "a/output/latest.safetensors"
        site_model_digest = sha256(site_model_path.read_bytes()).hex()
        assert site_model_digest in [event["model_digest"] for event in completed[1:]]
        hub = consortium.serve(f"initial_weights={site_model_path}")
        assert deployment.wait_for_exit(hub, *map(consortium.join, consortium.sites)) == [0] * 6
    assert (hub.events[-1]["stopped"], hub.events[-1]["rounds"]) == ("finished", ROUND_COUNT)
    assert next(iter(AuditLogReader(output_directory / "audit.jsonl")))["model"] == site_model_digest
    for name in "abcdef":
        assert consortium.run_command(name, "ledger", "state.db")["epsilon"] == pytest.approx(first_budget)
        assert consortium.run_command(name, "audit", "output/audit.jsonl")["logs"][0]["site"] == name
    assert first_budget <= 3
    log_paths = [tmp_path / "first.jsonl", *tmp_path.glob("*/output/audit.jsonl")]
    result = consortium.run_command("a", "audit", *log_paths)
    assert len(result["logs"]) == 8
    assert len(result["logs"][0]["rosters"]) == 2
    assert result["shared_rounds"] >= 6 + ROUND_COUNT
