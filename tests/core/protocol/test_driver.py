"""The synchronous round loop."""

import pytest

from secagg import MalformedMessage, Phase, RoundAborted
from secagg.protocol.driver import drive_round
from tests.support.rounds import Cohort


def create_exchange(cohort, silent=(), truncated=()):
    def exchange(server):
        for name in server.waiting:
            if name not in silent:
                reply = cohort.create_reply(name)
                yield name, reply[:-1] if name in truncated and server.phase is Phase.UPLOAD else reply

    return exchange


def test_client_without_reply_drops_out():
    cohort = Cohort().start()
    assert drive_round(cohort.server, create_exchange(cohort, silent="a")).sum[0] == 14
    with pytest.raises(RoundAborted):
        drive_round(cohort.start(2).server, create_exchange(cohort, silent="ab"))


def test_violation_is_raised_by_default():
    cohort = Cohort().start()
    with pytest.raises(MalformedMessage, match="'b' is dropped"):
        drive_round(cohort.server, create_exchange(cohort, truncated="b"))


def test_round_continues_after_reported_violation():
    cohort = Cohort().start()
    violations = {}
    aggregate = drive_round(cohort.server, create_exchange(cohort, truncated="b"), violations.__setitem__)
    assert aggregate.sum[0] == 13
    assert {name: type(error) for name, error in violations.items()} == {"b": MalformedMessage}
