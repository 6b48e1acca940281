"""A round that a test advances one message or phase at a time."""

from dataclasses import replace

import numpy as np

from secagg import (
    Client,
    FixedPoint,
    Identity,
    Layout,
    MemoryStore,
    Phase,
    Roster,
    Server,
    Session,
    ThreatModel,
    Update,
)
from secagg.protocol import messages


class Cohort:
    """Clients "a", "b", … whose inputs are 1, 2, … in every value."""

    def __init__(self, size=5, policy=None, values=4):
        self.identities = {name: Identity.generate(name) for name in "abcdefghijklmnopqrstuvwxyz"[:size]}
        self.roster = Roster.of(self.identities.values())
        self.policy = policy
        self.sessions = {}
        self.stores = {name: MemoryStore() for name in self.identities}
        self.updates = {name: Update(np.full(values, index + 1.0)) for index, name in enumerate(self.identities)}
        self.encoding = FixedPoint(Layout.of(np.zeros(values)), bound=32.0)

    def create_client(self, name):
        return Client(
            self.identities[name], self.roster, self.stores[name], self.policy, session=self.sessions.get(name)
        )

    def start(self, number=1, **options):
        self.server = Server(self.roster, self.encoding, number, **options)
        self.clients = {name: self.create_client(name) for name in self.server.round.names}
        self.received = []
        return self

    def create_reply(self, name):
        return self.clients[name].receive(self.server.request(name), self.updates[name])

    def finish_phase(self, silent=()):
        for name in self.server.waiting:
            if name not in silent:
                self.received.append(self.create_reply(name))
                self.server.receive(name, self.received[-1])
        return self.server.advance()

    def run_to(self, phase):
        while self.server.phase is not phase:
            self.result = self.finish_phase()
        return self

    def finish(self):
        return self.run_to(Phase.DONE).result


class SessionCohort(Cohort):
    """A cohort whose parties keep sessions, in rounds without dropouts. Each session's clock reads `times[name]`."""

    def __init__(self, size=5, policy=None, values=4):
        super().__init__(size, policy, values)
        self.times = dict.fromkeys([*self.identities, "server"], 0.0)
        self.sessions = {name: Session(clock=lambda name=name: self.times[name]) for name in self.times}

    def start(self, number=1, **options):
        return super().start(
            number, **{"threat": ThreatModel(dropouts=0), "session": self.sessions["server"]} | options
        )


def decode_message(data):
    return messages.decode(data)[0]


def replace_fields(data, **changes):
    message, vector = messages.decode(data)
    return messages.encode(replace(message, **changes)) + bytes(vector)


def flip_bit(data, index=0):
    """Return `data` with the lowest bit of byte `index` inverted."""
    changed = bytearray(data)
    changed[index] ^= 1
    return bytes(changed)
