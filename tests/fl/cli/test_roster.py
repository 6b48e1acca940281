"""`secagg roster`, when a roster changes."""

import shutil
from pathlib import Path

import pytest

from secagg.fl.keyfiles import load_roster, load_roster_history


@pytest.fixture
def proposal(tmp_path, monkeypatch, secagg):
    """The output of `roster show` for new.yaml, which adds d, removes c and replaces the key of b in roster.yaml."""
    monkeypatch.chdir(tmp_path)
    secagg("roster", "add", *(secagg("keygen", name)["public"] for name in "abc"))
    shutil.copy("roster.yaml", "new.yaml")
    secagg("roster", "add", secagg("keygen", "d")["public"], "--roster=new.yaml")
    secagg("roster", "replace", secagg("keygen", "b", "--key=b2.key")["public"], "--roster=new.yaml")
    return secagg("roster", "remove", "c", "--roster=new.yaml")


def test_every_change_keeps_previous_roster(proposal):
    history = load_roster_history(Path("new.yaml"))
    assert history[0].names == tuple("abd")
    assert sorted("".join(roster.names) for roster in set(history[1:])) == ["abc", "abcd", "abcd"]


def test_accept_lists_changes_and_requires_fingerprint(proposal, secagg):
    previous = secagg("roster", "show")
    message = secagg("roster", "accept", "new.yaml", status=2)
    assert message.splitlines()[1:4] == [
        f"{proposal['sites']['b']}  new key  b",
        f"{proposal['sites']['d']}  added    d",
        f"{previous['sites']['c']}  removed  c",
    ]
    for fingerprint in (previous["fingerprint"], proposal["fingerprint"][:9], ""):
        assert "not accepted" in secagg("roster", "accept", "new.yaml", f"--fingerprint={fingerprint}", status=2)
    assert secagg("roster", "show") == previous

    previous_roster = load_roster("roster.yaml")
    dictated = proposal["fingerprint"].upper().replace("-", " ")
    assert secagg("roster", "accept", "new.yaml", "--fingerprint", dictated) == proposal
    assert load_roster_history(Path("roster.yaml")) == [load_roster("new.yaml"), previous_roster]


def test_replace_rejects_unknown_site_and_conflicting_keys(proposal, secagg):
    expected = load_roster("roster.yaml")
    assert "roster add" in secagg("roster", "replace", "d.pub", status=2)
    assert "than an earlier file" in secagg("roster", "replace", "b2.pub", "b.pub", status=2)
    assert load_roster("roster.yaml") == expected
