from contextlib import suppress
from itertools import product

from secagg import Aggregate, Phase, Policy, RoundAborted, SecAggError, ThreatModel
from secagg.protocol.messages import PHASES
from specs import diagrams
from tests.support.rounds import SessionCohort


def test_committed_page_matches_generator():
    committed_page = diagrams.OUTPUT_PATH.read_text(encoding="utf-8")
    assert committed_page == diagrams.generate_page(), "run python -m specs.diagrams"


def get_state_name(machine):
    if isinstance(machine._state, Aggregate):
        return Aggregate.__name__
    return "RoundAborted" if machine._state is None else type(machine._state).__name__


def iterate_transitions(cohort, corrupted_phase):
    """Run a round with empty requests in `corrupted_phase`, and yield the source and target of each transition."""
    server = cohort.server
    clients = cohort.clients
    while get_state_name(server) not in (Aggregate.__name__, RoundAborted.__name__):
        for name in server.waiting:
            source_state = get_state_name(clients[name])
            request = b"" if server.phase == corrupted_phase else server.request(name)
            with suppress(SecAggError):
                server.receive(name, clients[name].receive(request, cohort.updates[name]))
            yield source_state, get_state_name(clients[name])
        source_state = get_state_name(server)
        with suppress(RoundAborted):
            server.advance()
        yield source_state, get_state_name(server)


def test_diagram_edges_match_observed_transitions():
    cohort = SessionCohort(4, Policy(server="curious"))
    threats = [ThreatModel(), ThreatModel(server="curious"), ThreatModel(dropouts=0)]
    observed_transitions = set()
    for number, (threat, phase) in enumerate(product(threats, (*PHASES, None)), 1):
        if phase is Phase.UPLOAD:
            cohort.sessions["server"].forget("a")  # so that "a" advertises first, and the others do not
        observed_transitions.update(iterate_transitions(cohort.start(number, threat=threat), phase))
    edges = [*diagrams.iterate_client_edges(), *diagrams.iterate_server_edges()]
    assert observed_transitions == {(source, target) for source, target, _ in edges}
