"""Guards that the model checker cannot detect, because another guard backs them. Their mutants must fail here."""

import math
from dataclasses import replace

import pytest

from secagg import (
    BudgetExhausted,
    MemoryStore,
    OutOfTurn,
    Phase,
    Policy,
    PolicyViolation,
    ProtocolViolation,
    RoundAborted,
    StorageError,
    ThreatModel,
    dp,
    wire,
)
from secagg.crypto.primitives import Primitives, sha256
from secagg.dp.budget import account
from secagg.dp.budget.costs import MAX_ROUNDS, RoundCost, RunCost
from secagg.planning import plans
from secagg.planning.sizing import Sizes
from secagg.protocol import messages
from secagg.protocol.client import _SavedClient, _Version1State
from secagg.protocol.index_set import IndexSet
from secagg.protocol.rounds import derive_public_round
from secagg.protocol.snapshots import append_checksum
from tests.support.rounds import Cohort, decode_message, replace_fields


@pytest.fixture
def ring_cohort(monkeypatch):
    """Six clients, of which none may be missing from two windows, with a committee of three."""
    monkeypatch.setattr(plans, "_compute_sizes", lambda *_: Sizes(2, 2, committee=3, quorum=2, window_survivors=2))
    return Cohort(6, Policy(colluders=0)).start(threat=ThreatModel(0, 1))


def test_client_rejects_signer_outside_committee(ring_cohort):
    secure_round = ring_cohort.run_to(Phase.UNMASK).server.round
    non_members = IndexSet.of(set(range(6)) - set(secure_round.graph.committee), 6)
    all_clients = IndexSet.of(range(6), 6)
    statement = secure_round.build_survivors_statement(secure_round.compute_view(all_clients), all_clients)
    signatures = b"".join(
        Primitives().sign(ring_cohort.identities[secure_round.names[client_index]].secret, statement)
        for client_index in non_members
    )
    with pytest.raises(ProtocolViolation, match="not on the committee"):
        ring_cohort.clients["a"].receive(
            replace_fields(ring_cohort.server.request("a"), signers=non_members.bitmap, signatures=signatures)
        )


def test_server_aborts_on_gap_in_ring(ring_cohort):
    with pytest.raises(RoundAborted, match="two windows of the ring"):
        ring_cohort.finish_phase(silent="a")


@pytest.mark.parametrize("phase", [Phase.UPLOAD, Phase.CONFIRM, Phase.UNMASK])
def test_server_aborts_in_phase_with_too_few_replies(phase):
    with pytest.raises(RoundAborted) as aborted:
        Cohort().start().run_to(phase).finish_phase(silent="ab")
    error = aborted.value
    assert (error.phase, error.answered, error.needed, error.cause) == (phase, 3, 4, "too many dropouts")


def test_client_rejects_all_requests_after_violation():
    cohort = Cohort().start().run_to(Phase.UPLOAD)
    with pytest.raises(ProtocolViolation, match="too few"):
        cohort.clients["a"].receive(replace_fields(cohort.server.request("a"), sharers=b"\x01"), cohort.updates["a"])
    with pytest.raises(OutOfTurn, match="round is over"):
        cohort.create_reply("a")


def test_client_rejects_keys_signed_for_earlier_round():
    cohort = Cohort().start().run_to(Phase.SHARE)
    earlier_keys = decode_message(cohort.server.request("a")).signed_keys
    cohort.start(2).run_to(Phase.SHARE)
    with pytest.raises(ProtocolViolation, match="not signed for this round"):
        cohort.clients["a"].receive(replace_fields(cohort.server.request("a"), signed_keys=earlier_keys))


def test_pair_masks_differ_between_views():
    secure_round = Cohort().start().server.round
    pair = ((0, b"a" * 64), (1, b"b" * 64))
    first_view, second_view = (secure_round.compute_view(IndexSet.of(range(size), 5)) for size in (4, 5))
    assert secure_round.build_pair_mask_info(first_view, *pair) != secure_round.build_pair_mask_info(second_view, *pair)


@pytest.mark.parametrize("has_other_message", [False, True])
def test_restore_rejects_state_without_announcement(has_other_message):
    cohort = Cohort().start().run_to(Phase.SHARE)
    saved = wire.unpack(_SavedClient, cohort.clients["a"].save()[:-32])
    record = wire.pack(replace(saved, announcement=cohort.server.request("a") if has_other_message else b""))
    with pytest.raises(StorageError, match="not an announcement" if has_other_message else "has no announcement"):
        cohort.create_client("a").restore(record + sha256(record))


def test_public_round_matches_round_without_decoding_encoding():
    cohort = Cohort(6).start(cohort="bcdef")
    secure_round = cohort.server.round
    public_round = derive_public_round(secure_round.message, cohort.roster)
    for name in ("id", "number", "plan", "names", "public_keys", "client_indices"):
        assert getattr(public_round, name) == getattr(secure_round, name)
    message = replace_fields(secure_round.message, encoding_kind="unknown", encoding=b"")
    assert derive_public_round(message, cohort.roster).plan == secure_round.plan


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"roster_digest": bytes(32)}, "not an announcement for this roster"),
        ({"plan": replace(plans.plan(5), quorum=1)}, "does not follow from its threat model"),
        ({"plan": replace(plans.plan(5), colluders=3)}, "impossible"),
    ],
)
def test_public_round_rejects_invalid_announcement(changes, cause):
    cohort = Cohort().start()
    with pytest.raises(ProtocolViolation, match=cause):
        derive_public_round(replace_fields(cohort.server.round.message, **changes), cohort.roster)


def create_unlimited_ledger(unit):
    return dp.Ledger(MemoryStore(), unit=unit, epsilon=math.inf, delta=0.5)


def test_ledger_rejects_cost_in_another_unit():
    with pytest.raises(PolicyViolation, match="ledger's unit"):
        create_unlimited_ledger("record").charge(RoundCost(1.0), None)


def test_ledger_rejects_more_than_max_rounds():
    with pytest.raises(BudgetExhausted, match="covers at most"):
        create_unlimited_ledger("client").account.apply_charge(RoundCost(1.0), None, MAX_ROUNDS + 1)


def test_ledger_rejects_more_than_max_runs(monkeypatch):
    monkeypatch.setattr(account, "MAX_RUNS", 1)
    site_ledger = create_unlimited_ledger("record")
    run = RunCost("first", 1.0, 1.0, 1, 1e-5)
    site_ledger.charge(run, None)
    with pytest.raises(BudgetExhausted, match="at most 1 runs"):
        site_ledger.charge(replace(run, run_id="second"), None)


def test_private_policy_rejects_upload_without_noise():
    with pytest.raises(PolicyViolation, match="adds no noise"):
        dp.PrivatePolicy(ledger=create_unlimited_ledger("client")).charge(Cohort().start().server.round)


def test_validate_upload_rejects_request_without_update():
    cohort = Cohort().start().run_to(Phase.UPLOAD)
    client = cohort.clients["a"]
    request = cohort.server.request("a")
    client.validate_upload(request, b"")
    assert client.phase is Phase.UPLOAD
    with pytest.raises(ProtocolViolation, match="another context"):
        client.validate_upload(request, b"another model")
    with pytest.raises(ProtocolViolation, match="bad UploadRequest"):
        client.validate_upload(request[:-1], b"")


def test_session_masks_differ_for_equivalent_encodings_of_a_key():
    """X25519 ignores the highest bit of a public key, so the shared secret alone does not identify the keys."""
    secure_round = Cohort().start(threat=ThreatModel(1, 0)).server.round
    infos = {secure_round.build_session_mask_info((0, b"a" * 32), (1, b"b" * 31 + last)) for last in (b"\x01", b"\x81")}
    assert len(infos) == 2


def test_client_rejects_session_request_for_recovery_plan():
    cohort = Cohort().start()
    request = messages.SessionRequest(cohort.server.round.message, bytes(32), b"\0", b"")
    with pytest.raises(ProtocolViolation, match="the announced plan is not"):
        cohort.clients["a"].receive(messages.encode(request))


def test_client_that_advertised_ignores_session_request_with_other_announcement():
    cohort = Cohort().start(threat=ThreatModel(1, 0)).run_to(Phase.UPLOAD)
    announcement = replace_fields(cohort.server.round.message, context_digest=bytes(32))
    with pytest.raises(OutOfTurn, match="another round"):
        cohort.clients["a"].receive(replace_fields(cohort.server.request("a"), announcement=announcement))


def test_client_of_version_1_restores_only_under_its_name_and_cannot_continue():
    cohort = Cohort().start()
    saved = append_checksum(wire.pack(_Version1State(1, "a", b"", "share", b"")))
    with pytest.raises(StorageError, match="another client"):
        cohort.clients["b"].restore(saved)
    with pytest.raises(ProtocolViolation, match="version 1, which is no longer supported"):
        cohort.clients["a"].restore(saved).receive(cohort.server.request("a"))


def test_validate_upload_rejects_request_that_needs_missing_session_key():
    cohort = Cohort().start(threat=ThreatModel(1, 0)).run_to(Phase.UPLOAD)
    with pytest.raises(ProtocolViolation, match="key"):
        cohort.create_client("a").validate_upload(cohort.server.request("a"), b"")
