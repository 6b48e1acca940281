"""Each element of `CHEATS` has the effect that it declares, and none changes a sum."""

import pytest

from secagg import MemoryStore, ProtocolViolation, RoundAborted, ThreatModel
from secagg.testing import CHEATS, CheatingClient, LyingServer, Scenario

CHEATER = "a"
SCENARIOS = [Scenario(tuple("abcde"), ThreatModel(1, dropouts)) for dropouts in (1, 0)]


def run_round(scenario, cheat):
    """Return the server, the aggregate or the abort, and the phases of the modified and of the rejected replies."""
    server = LyingServer(scenario)
    clients = {name: scenario.client(name, MemoryStore()) for name in scenario.cohort}
    twin = scenario.client(CHEATER, MemoryStore())
    clients[CHEATER] = CheatingClient(clients[CHEATER], cheat)
    modified_phases = []
    rejected_phases = []
    outcome = None
    while outcome is None:
        for name in server.waiting:
            request = server.request(name)
            reply = clients[name].receive(request, scenario.updates[name])
            if name == CHEATER and reply != twin.receive(request, scenario.updates[name]):
                modified_phases.append(server.phase)
            try:
                server.receive(name, reply)
            except ProtocolViolation:
                rejected_phases.append(server.phase)
        try:
            outcome = server.advance()
        except RoundAborted as error:
            outcome = error
    return server, outcome, modified_phases, rejected_phases


@pytest.mark.parametrize("cheat", CHEATS, ids=lambda cheat: f"{cheat.phase}: {cheat.name}")
def test_cheat_has_declared_effect(cheat):
    is_applied = False
    for scenario in SCENARIOS:
        _, outcome, modified_phases, rejected_phases = run_round(scenario, cheat)
        is_applied |= modified_phases == [cheat.phase]
        assert rejected_phases == (modified_phases if cheat.is_rejected else [])
        if isinstance(outcome, RoundAborted):
            assert modified_phases
            assert cheat.may_abort or scenario.plan.is_one_message
        else:
            is_excluded = bool(rejected_phases) and cheat.phase in ("advertise", "share", "upload")
            scenario.check(outcome, scenario.cohort[is_excluded:])
    assert is_applied


@pytest.mark.parametrize(("cheat_name", "owners"), [("wrong shares", "abcde"), ("one flipped bit in a share", "a")])
def test_server_names_holder_and_owner_of_wrong_share(cheat_name, owners):
    (cheat,) = [cheat for cheat in CHEATS if cheat.name == cheat_name]
    server, *_ = run_round(SCENARIOS[0], cheat)
    assert server.wrong_shares == [(CHEATER, owner) for owner in owners]
