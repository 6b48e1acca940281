"""The client against a malicious server."""

import re
from dataclasses import replace

import numpy as np
import pytest

import secagg
from secagg import InputError, OutOfTurn, Phase, Policy, PolicyViolation, ProtocolViolation, StorageError, ThreatModel
from secagg.protocol.index_set import IndexSet
from secagg.protocol.journal import MAX_ROUND_INCREMENT
from secagg.protocol.messages import MISSING_SHARE, PHASES
from tests.support.rounds import Cohort, decode_message, flip_bit, replace_fields


def assert_client_rejects(cohort, cause, /, name="a", error=ProtocolViolation, **changes):
    client = cohort.clients[name]
    with pytest.raises(error, match=cause):
        client.receive(replace_fields(cohort.server.request(name), **changes), cohort.updates[name])
    assert client.phase is Phase.FAILED


def create_bitmap(*client_indices):
    return IndexSet.of(client_indices, 5).bitmap


@pytest.mark.parametrize(
    ("policy", "threat", "cause"),
    [
        (Policy(), ThreatModel(server="curious"), "trusts the server"),
        (Policy(), ThreatModel(colluders=0), "0 colluders"),
        (Policy(), ThreatModel(dropouts=3), "tolerates 3 dropouts"),
        (Policy(colluders=2), None, "requires 2"),
        (Policy(honest=8), None, "7 honest"),
        (Policy(max_values=3), None, "max_values"),
        (Policy(bound=8), None, "bound is 32"),
        (Policy(weight_range=(1, 9)), None, "weight_range"),
        (Policy(encodings=()), None, "encoding"),
    ],
)
def test_client_rejects_round_weaker_than_policy(policy, threat, cause):
    assert_client_rejects(Cohort(10, policy).start(threat=threat), cause, error=PolicyViolation)


def test_client_accepts_stronger_threat_model():
    cohort = Cohort(10, Policy(server="curious")).start(threat=ThreatModel(colluders=4, dropouts=1))
    assert cohort.finish().sum[0] == 55


def test_client_rejects_cohort_with_too_few_honest_inputs():
    assert_client_rejects(Cohort(20).start(cohort="abcd"), "2 honest inputs; the policy requires 6")
    assert Cohort(20, Policy(honest=2)).start(cohort="abcd").finish().sum[0] == 10


def test_default_colluders_depend_on_roster_size():
    assert_client_rejects(Cohort(20).start(cohort="abcde", threat=ThreatModel(colluders=1)), "requires 2")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 1}, "version 1, which is no longer supported: upgrade secagg on the server"),
        ({"version": 3}, "version 3, and this client uses 2"),
        ({"roster_digest": bytes(32)}, "another roster"),
        ({"plan": replace(secagg.plan(5), threshold=2)}, "announced sizes"),
        ({"plan": replace(secagg.plan(5), quorum=1)}, "announced sizes"),
        ({"plan": replace(secagg.plan(5), colluders=3)}, "impossible"),
        ({"bits": 8}, "announced sizes"),
        ({"cohort": b"\xff"}, "bitmap"),
        ({"encoding": b"\x90"}, "FixedPoint"),
    ],
)
def test_client_rejects_inconsistent_announcement(changes, cause):
    assert_client_rejects(Cohort().start(), cause, **changes)


def test_client_rejects_cohort_without_itself():
    cohort = Cohort().start(cohort="bcde")
    with pytest.raises(ProtocolViolation, match="not in the announced cohort"):
        cohort.create_client("a").receive(cohort.server.request("b"))


@pytest.mark.parametrize(("number", "cause"), [(7, "replay"), (6, "replay"), (8 + MAX_ROUND_INCREMENT, "too far")])
def test_round_number_must_increase_by_bounded_increment(number, cause):
    cohort = Cohort().start(7).run_to(Phase.SHARE)
    assert_client_rejects(cohort.start(number), cause)
    assert cohort.start(8).finish().sum[0] == 15


def test_client_rejects_forged_keys():
    cohort = Cohort().start().run_to(Phase.SHARE)
    assert_client_rejects(
        cohort, "'b' are not signed", signed_keys=flip_bit(decode_message(cohort.server.request("a")).signed_keys)
    )


@pytest.mark.parametrize("cause", ["repeated", "low order"])
def test_client_rejects_repeated_or_low_order_key(cause):
    cohort = Cohort().start().run_to(Phase.SHARE)
    records = decode_message(cohort.server.request("a")).signed_keys
    keys = (decode_message(cohort.received[0]).keys[32:] if cause == "repeated" else bytes(32)) + records[32:64]
    signature = secagg.Primitives().sign(
        cohort.identities["b"].secret, cohort.server.round.build_keys_statement(1, keys)
    )
    assert_client_rejects(cohort, cause, signed_keys=keys + signature + records[128:])


def test_client_rejects_low_order_mask_key_before_it_needs_the_update():
    cohort = Cohort(4).start().run_to(Phase.SHARE)  # with four clients, every two are partners
    request = cohort.server.request("a")
    records = decode_message(request).signed_keys
    keys = records[:32] + bytes(32)
    statement = cohort.server.round.build_keys_statement(1, keys)
    signature = secagg.Primitives().sign(cohort.identities["b"].secret, statement)
    forged_request = replace_fields(request, signed_keys=keys + signature + records[128:])
    cohort.server.receive("a", cohort.clients["a"].receive(forged_request))
    with pytest.raises(ProtocolViolation, match="low order"):
        cohort.clients["a"].validate_upload(cohort.run_to(Phase.UPLOAD).server.request("a"), b"")


@pytest.mark.parametrize(
    ("sharers", "cause"), [(create_bitmap(0, 1, 2), "too few"), (create_bitmap(1, 2, 3, 4), "omitted this client")]
)
def test_client_rejects_inadmissible_sharers(sharers, cause):
    assert_client_rejects(Cohort().start().run_to(Phase.UPLOAD), cause, sharers=sharers)


def test_client_rejects_sharer_without_keys():
    cohort = Cohort().start()
    cohort.finish_phase(silent="e")
    assert_client_rejects(
        cohort.run_to(Phase.UPLOAD),
        "did not receive the keys",
        sharers=create_bitmap(0, 1, 2, 3, 4),
        sealed=bytes(4 * 49),
    )


def test_client_rejects_update_from_another_context():
    cohort = Cohort().start(context=b"the announced model").run_to(Phase.UPLOAD)
    cohort.updates["a"] = secagg.Update(np.ones(4), context=b"a model for this client alone")
    assert_client_rejects(cohort, "another context")


@pytest.mark.parametrize("phase", [Phase.CONFIRM, Phase.UNMASK])
def test_client_rejects_invalid_uploaders(phase):
    assert_client_rejects(Cohort().start().run_to(phase), "too few", uploaders=create_bitmap(0, 1, 2))
    cohort = Cohort().start().run_to(Phase.SHARE)
    cohort.finish_phase(silent="e")
    assert_client_rejects(cohort.run_to(phase), "not among the sharers", uploaders=create_bitmap(0, 1, 2, 4))


def test_client_rejects_certificate_without_quorum():
    cohort = Cohort().start().run_to(Phase.UNMASK)
    signatures = decode_message(cohort.server.request("a")).signatures
    assert_client_rejects(cohort, "3 confirmed", signers=create_bitmap(0, 1, 2), signatures=signatures[:-64])
    assert_client_rejects(cohort, "'d' did not confirm", name="b", signatures=flip_bit(signatures, -1))


def test_undecryptable_share_is_masked_for_and_reported_missing():
    cohort = Cohort(10).start().run_to(Phase.UPLOAD)
    request = replace_fields(cohort.server.request("a"), sealed=bytes(9 * 49))
    cohort.server.receive("a", cohort.clients["a"].receive(request, cohort.updates["a"]))
    cohort.finish_phase(silent="b")
    assert cohort.finish().sum[0] == 55 - 2
    shares_of_a = decode_message(cohort.received[-9]).shares
    assert shares_of_a.startswith(MISSING_SHARE)
    assert shares_of_a.count(MISSING_SHARE) == 1


def test_seed_shares_of_client_with_another_view_do_not_open():
    # Its graph of pair masks differs from the others', so only its self mask is certain to hide its input.
    cohort = Cohort().start().run_to(Phase.UPLOAD)
    request = cohort.server.request("a")
    sealed = decode_message(request).sealed[:-49]
    reply = cohort.clients["a"].receive(
        replace_fields(request, sharers=create_bitmap(0, 1, 2, 3), sealed=sealed), cohort.updates["a"]
    )
    upload = decode_message(reply)
    cohort.server.receive(
        "a", replace_fields(reply, sealed=upload.sealed + bytes(49), digests=upload.digests + bytes(16))
    )
    cohort.finish_phase()
    cohort.finish_phase(silent="a")
    with pytest.raises(secagg.RoundAborted, match="too few right shares of a secret of 'a'"):
        cohort.finish()
    assert all(decode_message(reply).shares.startswith(MISSING_SHARE) for reply in cohort.received[-4:])


def test_out_of_turn_requests_leave_state_unchanged():
    cohort = Cohort().start()
    other_cohort = Cohort().start()
    for phase in PHASES:
        request = cohort.server.request("a")
        if phase is not Phase.ADVERTISE:
            with pytest.raises(OutOfTurn, match="another round"):
                cohort.clients["a"].receive(other_cohort.run_to(phase).server.request("a"))
        result = cohort.finish_phase()
        with pytest.raises(OutOfTurn):
            cohort.clients["a"].receive(request, cohort.updates["a"])
    assert result.sum[0] == 15


def test_invalid_update_can_be_retried():
    cohort = Cohort().start().run_to(Phase.UPLOAD)
    for update in (None, secagg.Update(np.full(4, 99.0))):
        with pytest.raises(InputError):
            cohort.clients["a"].receive(cohort.server.request("a"), update)
    assert cohort.finish().sum[0] == 15


def test_failed_charge_prevents_upload():
    class ExhaustedPolicy(Policy):
        def charge(self, secure_round):
            raise secagg.BudgetExhausted("nothing left")

    assert_client_rejects(
        Cohort(policy=ExhaustedPolicy()).start().run_to(Phase.UPLOAD), "nothing left", error=secagg.BudgetExhausted
    )


def test_restored_client_continues_and_stale_copy_is_rejected():
    cohort = Cohort().start()
    for _ in PHASES:
        saved = cohort.clients["a"].save()
        request = cohort.server.request("a")
        cohort.clients["a"] = cohort.create_client("a").restore(saved)
        result = cohort.finish_phase()
        with pytest.raises(ProtocolViolation, match=r"stale|replay"):
            cohort.create_client("a").restore(saved).receive(request, cohort.updates["a"])
    assert result.sum[0] == 15


def test_restore_rejects_damaged_state_or_another_client():
    cohort = Cohort().start().run_to(Phase.UPLOAD)
    saved = cohort.clients["a"].save()
    with pytest.raises(StorageError, match="checksum"):
        cohort.create_client("a").restore(flip_bit(saved, -40))
    with pytest.raises(StorageError, match="another client"):
        cohort.create_client("b").restore(saved)


@pytest.mark.parametrize(("stored", "cause"), [(b"", "damaged"), (b"\x94\x02\x00\x00\x00", "format 2")])
def test_client_rejects_unreadable_journal(stored, cause):
    cohort = Cohort().start().run_to(Phase.SHARE)
    cohort.stores["a"].values = dict.fromkeys(cohort.stores["a"].values, stored)
    assert_client_rejects(cohort.start(2), cause, error=StorageError)


def test_repr_contains_no_secret():
    cohort = Cohort().start()
    for _ in PHASES:
        cohort.finish_phase()
        client = cohort.clients["a"]
        text = repr([vars(client), vars(cohort.server), decode_message(cohort.received[-1])])
        assert not re.search(r"[ =(]b[\"']", text)
    assert repr(cohort.updates["a"]) == "Update()"


def test_policy_from_plan_accepts_that_plan_and_rejects_weaker_ones():
    threat = ThreatModel(colluders=2, dropouts=3)
    policy = Policy.from_plan(secagg.plan(10, threat), bound=32)
    assert policy == Policy(colluders=2, honest=5, bound=32)
    assert Cohort(10, policy).start(threat=threat).finish().sum[0] == 55
    assert_client_rejects(Cohort(10, policy).start(), "requires 2", error=PolicyViolation)
