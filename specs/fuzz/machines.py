"""Fuzz targets for what a client or the server receives, in each phase of both kinds of round."""

from contextlib import suppress
from functools import partial

from secagg import Phase
from secagg.errors import ProtocolViolation
from secagg.protocol.messages import PHASES
from secagg.testing import Scenario
from specs.fuzz import Target
from specs.fuzz.rounds import CLIENT_NAME, ONE_MESSAGE_SCENARIO, SCENARIO, copy_server, get_snapshots


def create_client_target(phase: Phase, scenario: Scenario) -> Target:
    snapshot = get_snapshots(scenario)[phase]
    update = scenario.updates[CLIENT_NAME]
    return Target(lambda data: snapshot.restore_client().receive(data, update), [snapshot.request])


def create_server_target(phase: Phase, scenario: Scenario) -> Target:
    """Finish the round after the server accepts the input, since shares and lanes are read only at the end."""
    snapshots = get_snapshots(scenario)

    def finish_round(data: bytes) -> object:
        server = copy_server(snapshots[phase].server)
        server.receive(CLIENT_NAME, data)
        while True:
            for name, reply in snapshots[server.phase].replies.items():
                with suppress(ProtocolViolation):
                    server.receive(name, reply)
            if aggregate := server.advance():
                return aggregate.sum, aggregate.mean

    return Target(finish_round, [snapshots[phase].replies[CLIENT_NAME]])


TARGETS = {
    f"{prefix}{party}-{phase}": partial(create_target, phase, scenario)
    for prefix, scenario, phases in [
        ("", SCENARIO, PHASES),
        ("session-", ONE_MESSAGE_SCENARIO, (Phase.ADVERTISE, Phase.UPLOAD)),
    ]
    for party, create_target in [("client", create_client_target), ("server", create_server_target)]
    for phase in phases
}
