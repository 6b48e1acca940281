"""The commands that need no network."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from secagg import InputError
from secagg.fl import load_config, simulate
from secagg.fl.cli import main
from secagg.fl.cli.events import MAX_REJECTIONS_PER_MINUTE, EventPrinter
from secagg.fl.config.site import SiteLimits, SiteSettings, load_site_settings
from secagg.fl.config.site_policy import BudgetSettings, SitePolicy
from secagg.fl.keyfiles import load_identity, load_roster
from secagg.transport import Rejected
from tests.support.docs import ROOT

CENTRAL_DP_SETTINGS = """coordinator:
  network: {ip: 127.0.0.1, port: 0, max_message_size_bytes: 67108864}
  aggregation: {algorithm: FedAvg, min_fit_clients: 10, min_available_clients: 15, fraction_fit: 0.8, num_rounds: 50}
  security:
    differential_privacy: {enabled: true, noise_multiplier: 1.2, l2_norm_clip: 1.0, target_delta: 1e-5}
    secure_aggregation: {enabled: false}
"""
SITE_SETTINGS = """site:
  identity: a.key
  policy:
    server: malicious
    privacy:
      unit: record
      epsilon: 3
      delta: 0.00001
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("coordinator.yaml").write_text("coordinator:\n  network: {port: 0}\n")


def test_keygen_writes_private_file_in_working_directory_and_never_overwrites(secagg):
    generated = secagg("keygen", "../St. Mary")
    key = Path(generated["key"])
    assert (key.parent, key.stat().st_mode & 0o777) == (Path(), 0o600)
    identity = load_identity(key)
    assert identity.secret.hex() not in str(generated) + Path(generated["public"]).read_text()
    assert "already exists" in secagg("keygen", "../St. Mary", status=2)
    assert load_identity(key) == identity


def test_roster_add_show_and_remove(secagg):
    generated = {name: secagg("keygen", name)["fingerprint"] for name in ("no", "007")}
    Path("no.pub").write_bytes(b"\xef\xbb\xbf" + Path("no.pub").read_bytes().replace(b"\n", b"\r\n"))
    assert secagg("roster", "add", "no.pub", "007.pub", "no.pub")["sites"] == generated
    secagg("keygen", "no", "--key", "other.key")
    assert "roster replace" in secagg("roster", "add", "other.pub", status=2)
    assert load_identity("no.key").secret.hex() not in secagg("roster", "add", "no.key", status=2)
    assert "not on the roster" in secagg("roster", "remove", "no", "nobody", status=2)
    full_roster = secagg("roster", "show")
    assert full_roster["sites"] == generated
    assert secagg("roster", "remove", "--roster", "roster.yaml", "no")["fingerprint"] != full_roster["fingerprint"]
    assert load_roster("roster.yaml").names == ("007",)


def test_plan_prints_epsilon_for_trusted_server(secagg, capsys):
    Path("central.yaml").write_text(CENTRAL_DP_SETTINGS)
    plan = secagg("plan", "central.yaml")
    assert plan["epsilon"] == pytest.approx(41.7, abs=0.06)
    assert (plan["sites"], plan["cohort"], plan["secure"], plan["server"]) == (15, 12, False, "trusted")
    main(["plan", "central.yaml"])
    assert "ε = 41.75" in capsys.readouterr().out
    assert "did you mean 'num_rounds'" in secagg("plan", "central.yaml", "--set=aggregation.num_round=1", status=2)
    assert "only 9 sites" in secagg("plan", "central.yaml", "--sites=9", status=2)


@pytest.mark.parametrize(
    "setting",
    [
        "security.secure_aggregation.enabled=true",
        "security.secure_aggregation.enabled=false",
        "security.differential_privacy={enabled: true, target_epsilon: 3}",
        "compression={keep: 0.5}",
    ],
)
def test_plan_predicts_real_round(secagg, setting):
    settings = [
        setting,
        "task.function=secagg.fl.tasks:digits",
        "aggregation.num_rounds=2",
        "simulation.dropout_rate=0",
    ]
    plan = secagg("plan", "coordinator.yaml", *(f"--set={override}" for override in settings))
    first_record, record = simulate(load_config("coordinator.yaml", settings)).history
    assert 5 * plan["bytes_up"] == pytest.approx(first_record.bytes_in, 0.03)
    assert (5 * plan["later_bytes_up"], 5 * plan["bytes_down"]) == pytest.approx(
        (record.bytes_in, record.bytes_out), 0.03
    )
    assert plan["epsilon"] == record.epsilon
    assert record.error_bound <= plan["error_bound"]


def test_non_training_commands_do_not_import_torch():
    script = """if True:
        import sys
        from secagg.fl.cli import COMMANDS, main
        for name in "init keygen roster plan serve join sum contribute audit".split():
            __import__(f"secagg.fl.cli.{name}")
        import secagg.fl.cli.site_resources
        assert not main(["keygen", "a"]) + main(["roster", "add", "a.pub"])
        assert not main(["plan", "coordinator.yaml", "--sites=5"])
        assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_invalid_settings_are_reported_before_listening(secagg):
    for name in "abcde":
        secagg("roster", "add", secagg("keygen", name)["public"])
    np.save("like.npy", np.zeros(3))
    sum_arguments = "sum", "coordinator.yaml", "--like=like.npy"
    Path("custom.yaml").write_text(SITE_SETTINGS)
    for cause, arguments in {
        "task.function is missing": ("serve", "coordinator.yaml"),
        "network.certificate and network.key": ("serve", "coordinator.yaml", "--set=network.key=server.key"),
        "already exists": (*sum_arguments, "like.npy"),
        "does not match the input": (*sum_arguments, "sum.npz"),
        "needs secure_aggregation": (*sum_arguments, "sum.npy", "--set=security.secure_aggregation.enabled=no"),
        "cannot read site.yaml": ("join", "ws://127.0.0.1:1"),
        "site.task.function": ("join", "ws://127.0.0.1:1", "--settings=custom.yaml"),
    }.items():
        assert cause in secagg(*arguments, status=2)


def test_site_settings_accept_editor_variants_and_report_typos(tmp_path):
    def write_and_load(text):
        (tmp_path / "site" / "site.yaml").write_bytes(text.encode())
        return load_site_settings(tmp_path / "site" / "site.yaml")

    (tmp_path / "site").mkdir()
    expected = write_and_load(SITE_SETTINGS)
    assert (expected.identity, expected.state) == (tmp_path / "site/a.key", tmp_path / "site/state.db")
    variant = SITE_SETTINGS.replace("0.00001", "1e-5").replace("3", '"3"').replace("unit: record", "Unit: Record")
    assert write_and_load("\ufeff" + variant.replace("\n", "\r\n")) == expected
    for text, cause in {
        SITE_SETTINGS.replace("epsilon", "epsilom"): "did you mean 'epsilon'",
        SITE_SETTINGS.replace("    privacy:\n", "  privacy:\n"): "did you mean 'policy.privacy'",
        SITE_SETTINGS.replace("  policy", "\tpolicy"): "line 3.*not tabs",
        SITE_SETTINGS.replace("identity: ", "identity:\xa0"): "line 3.*no-break space",
        f"```yaml\n{SITE_SETTINGS}```": "line 1.*remove the ```",
        SITE_SETTINGS.replace("3", "3,5"): "site.policy.privacy.epsilon",
        SITE_SETTINGS.replace("  identity: a.key\n", ""): "site.identity",
    }.items():
        with pytest.raises(InputError, match=cause):
            write_and_load(text)


def test_every_site_setting_is_documented():
    page = (ROOT / "docs/operations.md").read_text("utf-8")
    sections = {"": SiteSettings, "policy.": SitePolicy, "policy.privacy.": BudgetSettings, "limits.": SiteLimits}
    keys = {prefix + key for prefix, section in sections.items() for key in section.model_fields}
    assert [key for key in keys if f"`{key}" not in page] == []


def test_event_printer_limits_rejections_and_removes_escape_sequences(capsys, monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 0)
    event_printer = EventPrinter(as_json=False)
    for _ in range(1000):
        event_printer(Rejected("127.0.0.1", "\x1b[2J\n"))
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == MAX_REJECTIONS_PER_MINUTE
    assert lines[0].isprintable()
