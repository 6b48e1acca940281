"""Errors in a deployment name their cause at once, with settings keys and site names."""

import asyncio
import logging
import re

import pytest

from secagg import Client, PlanError, Roster, RoundAborted, StorageError
from secagg.fl import load_config
from secagg.fl.config.run_plan import RunPlan
from secagg.testing import CHEATS
from secagg.transport import Hub, TransportError, participate, server_tls
from tests.support.certificates import make_certificates
from tests.support.deployment import NAMES
from tests.support.in_process import InProcessDeployment


def test_second_run_on_one_store_is_refused_with_name_of_first(tmp_path):
    deployment = InProcessDeployment(tmp_path)
    cause = r"'a' is already in a run with .*state\.db \(process \d+, with output .*a/output\)"
    with deployment.open_resources("a"):
        with pytest.raises(StorageError, match=cause), deployment.open_resources("a", "output=second"):
            pass
        with deployment.open_resources("b", f"state={tmp_path / 'a/state.db'}") as resources:
            assert resources.identity.name == "b"
    with deployment.open_resources("a", "output=second") as resources:
        assert resources.log.path.parent.name == "second"


def test_impossible_min_available_clients_is_explained_before_waiting(caplog):
    with caplog.at_level(logging.WARNING):
        run_plan = RunPlan(load_config(None, ["aggregation.min_available_clients=8"]), 10_000)
    assert run_plan.min_available == 1002
    assert "min_available_clients is 8, but a round waits for 1002 sites" in caplog.text
    assert "1000 colluders" in caplog.text


def test_plan_error_names_settings_keys_and_no_python_syntax():
    with pytest.raises(PlanError, match=r"under security\.secure_aggregation") as error:
        RunPlan(load_config(None, ["security.secure_aggregation.colluders=4"]), 5)
    assert "ThreatModel" not in str(error.value)


def test_aborted_round_names_sites_that_did_not_reply(tmp_path):
    deployment = InProcessDeployment(tmp_path, private=False)
    for name in "bd":
        path = deployment.get_settings_path(name)
        path.write_text(path.read_text().replace("privacy: none", "privacy: none\n    max_values: 1"))
    with pytest.raises(RoundAborted, match=r"\bb\b.*\bd\b") as error:
        deployment.train("aggregation.max_retries=0")
    assert error.value.missing == ("b", "d")
    assert "aggregation.max_retries is 0" in str(error.value)


def test_rounds_finish_and_name_site_that_flips_bit_in_share(tmp_path, monkeypatch, caplog):
    [cheat] = [cheat for cheat in CHEATS if cheat.name == "one flipped bit in a share"]
    receive = Client.receive

    def receive_and_flip_bit(client, *arguments):
        is_modified = client.phase is cheat.phase and client.identity.name == "c"
        reply = receive(client, *arguments)
        return cheat.tamper_reply(reply) if is_modified else reply

    monkeypatch.setattr(Client, "receive", receive_and_flip_bit)
    deployment = InProcessDeployment(tmp_path)
    summary = deployment.train("security.differential_privacy.spare_rounds=0")
    assert summary.stopped == "finished"
    assert [record.included for record in summary.history] == [NAMES] * 3
    assert re.findall(r"wrong shares came from (\w+) \(a share of \w+\);", caplog.text) == ["c"] * 3


@pytest.mark.parametrize(
    ("mistake", "expected_message"),
    [
        ("other_ca", r"not trusted: .*\. site\.ca is .*other/ca\.pem; it must be"),
        ("no_ca", r"not trusted: .*\. site\.ca is not set"),
        ("other_host", r"not valid for '127\.0\.0\.1'\. The URL must have a host name"),
        ("removed_site", r"refused 'a'.*removed this site.*site\.identity"),
        ("old_roster", r"different rosters.*secagg roster accept"),
        ("no_coordinator", r"no hub at .*site\.limits\.give_up_seconds"),
    ],
)
def test_connection_error_names_setting_or_command(tmp_path, mistake, expected_message):
    deployment = InProcessDeployment(tmp_path, private=False)
    files = make_certificates(tmp_path, ["localhost" if mistake == "other_host" else "127.0.0.1"])
    (tmp_path / "other").mkdir()
    settings = {
        "other_ca": [f"ca={make_certificates(tmp_path / 'other').ca}"],
        "no_ca": ["ca=null"],
        "no_coordinator": ["limits.give_up_seconds=0.01"],
    }
    removed_name = {"removed_site": "a", "old_roster": "b"}.get(mistake)
    roster = Roster.of(identity for name, identity in deployment.identities.items() if name != removed_name)

    async def connect(resources):
        async with Hub(roster, "127.0.0.1", 0, tls=server_tls(files.certificate, files.key)) as hub:
            url = deployment.url if mistake == "no_coordinator" else hub.url
            await participate(
                url, resources.identity, resources.roster, None, None, step_seconds=0, **resources.connection_options
            )

    with (
        pytest.raises(TransportError, match=expected_message),
        deployment.open_resources("a", *settings.get(mistake, [])) as resources,
    ):
        asyncio.run(connect(resources))


def test_coordinator_without_sites_names_them_and_its_timeout(tmp_path, secagg):
    message = secagg("serve", InProcessDeployment(tmp_path).config, "--set=network.wait_seconds=0.01", status=1)
    assert "not a, b, c, d, e. The timeout is network.wait_seconds" in message
