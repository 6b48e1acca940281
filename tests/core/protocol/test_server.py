"""The server against malicious clients."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import secagg
from secagg import InputError, OutOfTurn, Phase, ProtocolViolation, RoundAborted
from secagg.protocol import messages
from secagg.protocol.messages import PHASES
from tests.support.rounds import Cohort, decode_message, flip_bit, replace_fields


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("corrupt", [lambda reply: reply[:-1], lambda reply: reply + b"\0", lambda reply: b""])
def test_malformed_reply_drops_sender_without_corrupting_sum(phase, corrupt):
    cohort = Cohort().start().run_to(phase)
    with pytest.raises(secagg.MalformedMessage, match=f"'a' is dropped in phase {phase}"):
        cohort.server.receive("a", corrupt(cohort.create_reply("a")))
    assert "a" not in cohort.server.waiting
    assert cohort.finish().sum.tolist() == [14 if phase in PHASES[:3] else 15] * 4


@pytest.mark.parametrize("phase", [Phase.ADVERTISE, Phase.CONFIRM])
def test_invalid_signature_drops_sender(phase):
    cohort = Cohort().start().run_to(phase)
    reply = cohort.create_reply("a")
    with pytest.raises(ProtocolViolation, match="dropped"):
        cohort.server.receive("a", replace_fields(reply, signature=flip_bit(decode_message(reply).signature)))
    assert cohort.finish().sum[0] == (14 if phase is Phase.ADVERTISE else 15)


@pytest.mark.parametrize("cause", ["repeated", "low order"])
def test_invalid_key_drops_only_its_sender(cause):
    cohort = Cohort().start()
    secure_round = cohort.server.round
    first_reply = cohort.create_reply("a")
    cohort.server.receive("a", first_reply)
    keys = decode_message(cohort.create_reply("b")).keys[:32] + (
        decode_message(first_reply).keys[32:] if cause == "repeated" else bytes(32)
    )
    signature = secagg.Primitives().sign(cohort.identities["b"].secret, secure_round.build_keys_statement(1, keys))
    with pytest.raises(ProtocolViolation, match=cause):
        cohort.server.receive("b", messages.encode(messages.Keys(secure_round.id, keys, signature)))
    assert cohort.finish().sum[0] == 13


def test_out_of_turn_replies_leave_state_unchanged():
    cohort = Cohort().start().run_to(Phase.UPLOAD)
    upload = cohort.create_reply("a")
    other_round_upload = Cohort().start().run_to(Phase.UPLOAD).create_reply("b")
    cohort.server.receive("a", upload)
    for name, reply in [("a", upload), ("b", other_round_upload), ("b", cohort.received[1]), ("unknown", upload)]:
        with pytest.raises(OutOfTurn):
            cohort.server.receive(name, reply)
    assert cohort.finish().sum[0] == 15


def reveal_wrong_share(cohort, holder, share_index):
    reply = cohort.create_reply(holder)
    shares = flip_bit(decode_message(reply).shares, 33 * share_index + 20)
    cohort.server.receive(holder, replace_fields(reply, shares=shares))


@pytest.mark.parametrize(
    ("holder", "share_index", "owner"),
    [("a", 0, "b"), ("a", 1, "c"), ("a", 9, "a"), ("j", 0, "a")],
    ids=["mask key", "self seed", "own seed", "holder beyond the threshold"],
)
def test_round_finishes_with_wrong_share_and_names_holder_and_owner(holder, share_index, owner):
    cohort = Cohort(10).start().run_to(Phase.UPLOAD)
    cohort.finish_phase(silent="b")
    reveal_wrong_share(cohort.run_to(Phase.UNMASK), holder, share_index)
    assert cohort.finish().sum.tolist() == [55 - 2] * 4
    assert cohort.server.wrong_shares == [secagg.WrongShare(holder, owner)]


def test_share_that_its_owner_corrupted_is_reported():
    cohort = Cohort().start().run_to(Phase.UPLOAD)
    reply = cohort.create_reply("a")
    cohort.server.receive("a", replace_fields(reply, sealed=flip_bit(decode_message(reply).sealed)))
    assert cohort.finish().sum[0] == 15
    assert cohort.server.wrong_shares == [("b", "a")]


def test_too_few_right_shares_abort_round_and_name_holders():
    cohort = Cohort().start().run_to(Phase.UNMASK)
    reveal_wrong_share(cohort, "a", 3)
    reveal_wrong_share(cohort, "b", 3)
    with pytest.raises(RoundAborted, match="secret of 'e', and wrong ones from 'a', 'b'"):
        cohort.finish()
    assert cohort.server.wrong_shares == [("a", "e"), ("b", "e")]
    assert cohort.server.phase is Phase.FAILED
    with pytest.raises(OutOfTurn):
        cohort.server.advance()


@pytest.mark.parametrize(("silent", "cause"), [("", "another self seed"), ("a", "another mask key")])
def test_owner_that_shares_another_secret_is_named(silent, cause):
    class WrongSecretPrimitives(secagg.Primitives):
        def split(self, secret, threshold, xs):
            return super().split(flip_bit(secret, 5), threshold, xs)

    cohort = Cohort().start()
    cohort.clients["a"] = secagg.Client(
        cohort.identities["a"], cohort.roster, cohort.stores["a"], primitives=WrongSecretPrimitives()
    )
    cohort.run_to(Phase.UPLOAD).finish_phase(silent)
    with pytest.raises(RoundAborted, match=f"'a' shared {cause}"):
        cohort.finish()


@pytest.mark.parametrize("phase", [Phase.SHARE, Phase.UPLOAD])
def test_wrong_digest_count_drops_sender(phase):
    cohort = Cohort().start().run_to(phase)
    with pytest.raises(secagg.MalformedMessage, match="share digests"):
        cohort.server.receive("a", replace_fields(cohort.create_reply("a"), digests=b""))
    assert cohort.finish().sum[0] == 14


def test_abort_names_dropouts_of_every_phase():
    cohort = Cohort().start()
    cohort.finish_phase(silent="d")
    with pytest.raises(RoundAborted, match="no reply from 'b', 'd'") as raised:
        cohort.finish_phase(silent="b")
    assert (raised.value.missing, raised.value.is_released) == (("b", "d"), False)


def test_impossible_total_weight_aborts_round():
    cohort = Cohort().start().run_to(Phase.UPLOAD)
    cohort.server.receive("a", flip_bit(cohort.create_reply("a"), -1))
    with pytest.raises(RoundAborted, match="total weight"):
        cohort.finish()


def test_concurrent_uploads_are_all_summed():
    cohort = Cohort(8, values=1_000_000)
    with ThreadPoolExecutor(8) as pool:
        for number in range(1, 9):
            names = cohort.start(number).run_to(Phase.UPLOAD).server.waiting
            list(pool.map(cohort.server.receive, names, [cohort.create_reply(name) for name in names]))
            assert (cohort.finish().sum == 36).all()


@pytest.mark.parametrize("integers", [[0, 0, 0, 0, 0], [-4, 1, 1, 1, 1], [-(2**40), 2**31, 2**31, 2**40, -(2**32)]])
def test_unmasked_vector_reveals_no_carries(integers):
    cohort = Cohort()
    cohort.encoding = secagg.FixedPoint(secagg.Layout.of({"x": 0.0, "count": 0}), weight_range=(1, 20))
    cohort.updates = {
        name: secagg.Update({"x": 0.0, "count": value}, 3) for name, value in zip("abcde", integers, strict=True)
    }
    total = cohort.start().finish().float_steps.base
    assert (total.itemsize, total.view("<i8").tolist()) == (4, [0, 0, 15])


def test_valid_replies_fit_reply_limit():
    cohort = Cohort(26).start()
    for _ in PHASES:
        limit = cohort.server.reply_limit
        cohort.finish_phase()
        assert len(cohort.received[-1]) <= limit


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"cohort": "abca"}, "twice"), ({"cohort": "abz"}, "'z' is not on"), ({"number": 0}, "from 1")],
)
def test_server_rejects_invalid_arguments(options, cause):
    with pytest.raises(InputError, match=cause):
        Cohort().start(**options)
