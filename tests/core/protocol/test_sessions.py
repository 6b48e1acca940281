"""One-message rounds, and the sessions that keep their keys."""

import copy
import re
from dataclasses import replace

import numpy as np
import pytest

import secagg
from secagg import InputError, OutOfTurn, Phase, ProtocolViolation, RoundAborted, Session, StorageError, ThreatModel
from secagg.protocol import messages
from secagg.protocol.index_set import IndexSet
from secagg.protocol.session import MAX_KEY_AGE, MAX_KEY_SECONDS, RENEWAL_SECONDS, SignedKey
from tests.support.rounds import Cohort, SessionCohort, decode_message, flip_bit, replace_fields

NO_DROPOUTS = ThreatModel(dropouts=0)


@pytest.fixture
def cohort():
    """Five clients after their first round. The neighbours of "a" are "b" and "e"."""
    cohort = SessionCohort()
    assert cohort.start().finish().sum[0] == 15
    return cohort


def assert_rejected(cohort, request, cause, error=ProtocolViolation):
    """Check that "a" rejects `request` before it has an update."""
    client = cohort.create_client("a")
    with pytest.raises(error, match=cause):
        client.prepare(request)
    assert client.phase is Phase.FAILED


def assert_reports_missing_key(cohort, request):
    client = cohort.create_client("a")
    client.prepare(request)
    assert client.phase is Phase.ADVERTISE
    reply = client.receive(request)
    assert isinstance(decode_message(reply), messages.KeyMissing)
    assert client.phase is Phase.FAILED
    return reply


def sign_key(cohort, name, key, roster_digest=None):
    statement = key.build_statement(roster_digest or cohort.roster.digest, name)
    return replace(key, signature=secagg.Primitives().sign(cohort.identities[name].secret, statement))


def get_key(cohort, name):
    return cohort.sessions[name].keyring.keys[0].signed_key


def build_request(cohort, keys, owners=()):
    """Return a request to "a" for `keys`, by client index, that carries the keys of `owners`."""
    secure_round = cohort.server.round
    digest = secure_round.compute_keys_digest({index: key.public_key for index, key in keys.items()})
    signed_keys = b"".join(bytes(keys[owner]) for owner in owners)
    return messages.encode(
        messages.SessionRequest(secure_round.message, digest, IndexSet.of(owners, 5).bitmap, signed_keys)
    )


def get_keys_of_a(cohort):
    return {index: get_key(cohort, name) for index, name in [(0, "a"), (1, "b"), (4, "e")]}


def read_vector(upload):
    return np.frombuffer(messages.decode(upload)[1], "<u4")


def test_later_rounds_take_one_message_without_public_key_operations(cohort, monkeypatch):
    for name in ("sign", "verify", "agree", "public_key"):
        monkeypatch.delattr(secagg.Primitives, name)
    uploads = []
    for number in (2, 3):
        assert cohort.start(number).server.phase is Phase.UPLOAD
        assert cohort.finish_phase().sum.tolist() == [15] * 4
        uploads.append(read_vector(cohort.received[0]))
    assert (uploads[0] != uploads[1]).all()


@pytest.mark.parametrize("session_owners", [[], ["server"], list("abcde"), ["server", "a", "b"]])
def test_parties_without_sessions_advertise_in_each_round(session_owners):
    cohort = SessionCohort()
    cohort.sessions = {name: session if name in session_owners else None for name, session in cohort.sessions.items()}
    cohort.start().finish()
    assert cohort.start(2).server.waiting == list("cde" if session_owners == ["server", "a", "b"] else "abcde")
    assert cohort.finish().sum[0] == 15


def test_changing_cohorts_and_recovery_rounds_share_sessions():
    cohort = SessionCohort(8)
    assert cohort.start(1, cohort="abcd").finish().sum[0] == 10
    assert cohort.start(2, cohort="acdh").server.waiting == ["h"]
    assert cohort.finish().sum[0] == 16
    assert cohort.start(3, threat=None).finish().sum[0] == 36
    assert cohort.start(4, cohort="abh").finish_phase().sum[0] == 11


def test_sessions_start_anew_under_another_roster(cohort):
    cohort.roster = secagg.Roster.of(cohort.identities[name] for name in "abcd")
    assert cohort.start(1).server.waiting == list("abcd")
    assert cohort.finish().sum[0] == 10


def test_prepare_sets_round_and_phase_and_charges_nothing(cohort):
    charged_rounds = []

    class RecordingPolicy(secagg.Policy):
        def charge(self, secure_round):
            charged_rounds.append(secure_round.number)

    cohort.policy = RecordingPolicy()
    request = cohort.start(2, context=b"model").server.request("a")
    client = cohort.clients["a"]
    client.prepare(request)
    client.validate_upload(request, b"model")
    assert (client.phase, client.round.number, charged_rounds) == (Phase.UPLOAD, 2, [])
    with pytest.raises(InputError):
        client.receive(request)
    client.receive(request, secagg.Update(np.ones(4), context=b"model"))
    assert (client.phase, charged_rounds) == (Phase.DONE, [2])
    with pytest.raises(ProtocolViolation, match="another context"):
        cohort.create_reply("b")


def test_policy_applies_to_one_message_request(cohort):
    request = cohort.start(2, threat=ThreatModel(0, 0)).server.request("a")
    assert_rejected(cohort, request, "0 colluders", secagg.PolicyViolation)


def test_client_rejects_one_message_request_for_recovery_plan(cohort):
    request = cohort.start(2).server.request("a")
    announcement = cohort.start(2, threat=None).server.round.message
    assert_rejected(cohort, replace_fields(request, announcement=announcement), "announced plan is not")


def test_request_of_another_round_leaves_advertised_client_unchanged(cohort):
    other_request = cohort.start(3).server.request("a")
    cohort.sessions["server"].forget("a")
    cohort.start(2).finish_phase()
    for request in (other_request, cohort.server.round.message):
        with pytest.raises(OutOfTurn):
            cohort.clients["a"].receive(request, cohort.updates["a"])
    assert cohort.finish().sum[0] == 15


def test_dropout_aborts_round_and_retry_starts_with_its_key(cohort):
    with pytest.raises(RoundAborted, match="no reply from 'c'") as raised:
        cohort.start(2).finish_phase(silent="c")
    error = copy.copy(raised.value)  # as an executor returns it
    assert (error.missing, error.keyless, error.is_released) == (("c",), (), True)
    assert cohort.start(3).server.waiting == ["c"]
    with pytest.raises(RoundAborted) as raised:
        cohort.finish_phase(silent="c")
    assert (raised.value.answered, raised.value.missing, raised.value.is_released) == (4, ("c",), False)
    assert cohort.start(4, cohort="abde").finish_phase().sum[0] == 12


def test_late_upload_completes_aborted_round_so_a_smaller_retry_reveals_its_input(cohort):
    late_upload = cohort.start(2).create_reply("c")
    with pytest.raises(RoundAborted):
        cohort.finish_phase(silent="c")
    total = sum(map(read_vector, [*cohort.received, late_upload]))[:4] * cohort.result.step
    assert (total - cohort.start(3, cohort="abde").finish().sum).tolist() == cohort.updates["c"].values.tolist()


def test_restarted_client_reports_missing_key_and_advertises_in_retry(cohort):
    cohort.sessions["a"] = Session()
    cohort.start(2)
    cohort.server.receive("a", assert_reports_missing_key(cohort, cohort.server.request("a")))
    with pytest.raises(RoundAborted, match=r"must be renewed .* no session key at 'a'") as raised:
        cohort.finish_phase()
    assert (raised.value.missing, raised.value.keyless, raised.value.is_released) == ((), ("a",), True)
    assert cohort.start(3).server.waiting == ["a"]
    assert cohort.finish().sum[0] == 15


def test_client_that_loses_its_session_after_advertising_reports_missing_key():
    cohort = SessionCohort().start().run_to(Phase.UPLOAD)
    cohort.sessions["a"] = Session()
    assert_reports_missing_key(cohort, cohort.server.request("a"))


def test_second_upload_under_one_round_id_would_reveal_difference_of_inputs(cohort):
    request = cohort.start(2).server.request("a")
    rolled_back = copy.deepcopy((cohort.sessions["a"], cohort.stores["a"]))
    first = read_vector(cohort.create_reply("a"))
    cohort.sessions["a"], cohort.stores["a"] = rolled_back
    second = read_vector(cohort.create_client("a").receive(request, secagg.Update(np.full(4, 3.0))))
    assert ((second - first)[:4] * cohort.result.step).tolist() == [2] * 4


@pytest.mark.parametrize("intact_record", ["journal", "session"])
def test_journal_and_session_each_reject_second_upload(cohort, intact_record):
    request = cohort.start(2).server.request("a")
    rolled_back = cohort.sessions if intact_record == "journal" else cohort.stores
    snapshot = copy.deepcopy(rolled_back["a"])
    concurrent_client = cohort.create_client("a")
    concurrent_client.prepare(request)
    cohort.create_reply("a")
    with pytest.raises(ProtocolViolation, match="replay"):
        concurrent_client.receive(request, cohort.updates["a"])
    rolled_back["a"] = snapshot
    assert_rejected(cohort, request, "replay")


def test_copied_session_with_new_store_rejects_second_upload(cohort):
    request = cohort.start(2).server.request("a")
    stale_session = copy.deepcopy(cohort.sessions["a"])
    cohort.create_reply("a")
    cohort.sessions["a"], cohort.stores["a"] = stale_session, secagg.MemoryStore()
    assert_rejected(cohort, request, "durable store", StorageError)


def test_recovery_round_cannot_advance_new_journal_past_restored_session(cohort):
    saved_session = cohort.sessions["a"].save()
    request = cohort.start(5).server.request("a")
    cohort.create_reply("a")
    cohort.sessions["a"] = Session(clock=cohort.sessions["a"].clock).restore(saved_session)
    cohort.stores["a"] = secagg.MemoryStore()
    with pytest.raises(StorageError, match="durable store"):
        cohort.create_client("a").receive(secagg.Server(cohort.roster, cohort.encoding, 2).request("a"))
    assert_rejected(cohort, request, "durable store", StorageError)


def test_simulation_keeps_sessions_with_an_executor_that_copies_clients(monkeypatch):
    class CopyingExecutor:
        workers = 1

        def map(self, function, tasks):
            return (function(copy.deepcopy(task)) for task in tasks)

    options = {"threat": NO_DROPOUTS, "executor": CopyingExecutor(), "session": Session()}
    secagg.simulate_round(np.ones((3, 2)), **options)
    monkeypatch.delattr(secagg.Primitives, "agree")
    assert secagg.simulate_round(np.ones((3, 2)), **options).sum.tolist() == [3, 3]


def test_validate_upload_rejects_request_whose_reply_would_not_be_charged():
    cohort = SessionCohort().start().run_to(Phase.UPLOAD)
    request = replace_fields(cohort.server.request("a"), keys_digest=bytes(32))
    with pytest.raises(ProtocolViolation, match="session key that this client lacks"):
        cohort.clients["a"].validate_upload(request, cohort.updates["a"].context)


@pytest.mark.parametrize(("threat", "is_one_message"), [(None, False), (ThreatModel(1), False), (NO_DROPOUTS, True)])
def test_three_clients_use_one_message_only_on_request(threat, is_one_message):
    assert Cohort(3).start(threat=threat).finish().included == list("abc")
    with pytest.raises(RoundAborted) as raised:
        secagg.simulate_round(np.ones((3, 2)), dropouts={0: "upload"}, threat=threat)
    assert raised.value.is_released == is_one_message


def test_replayed_announcement_does_not_replace_key(cohort):
    with pytest.raises(ProtocolViolation, match="replay"):
        cohort.create_client("a").receive(cohort.server.round.message)
    assert cohort.start(2).finish_phase().sum[0] == 15


@pytest.mark.parametrize(("number", "elapsed_seconds"), [(1 + MAX_KEY_AGE, 0), (2, RENEWAL_SECONDS)])
def test_server_renews_keys_without_abort(cohort, number, elapsed_seconds):
    old_key = get_key(cohort, "a")
    cohort.times |= dict.fromkeys(cohort.times, elapsed_seconds)
    assert cohort.start(number).server.phase is Phase.ADVERTISE
    assert cohort.finish().sum[0] == 15
    assert get_key(cohort, "a").public_key != old_key.public_key


def test_key_serves_until_its_last_round(cohort):
    assert cohort.start(MAX_KEY_AGE).finish_phase().sum[0] == 15


@pytest.mark.parametrize("time", [MAX_KEY_SECONDS, -MAX_KEY_SECONDS])
def test_client_discards_key_by_its_own_clock(cohort, time):
    cohort.times["a"] = time
    assert_reports_missing_key(cohort, cohort.start(2).server.request("a"))


@pytest.mark.parametrize("renewed_names", ["ae", "be"], ids=["cached key", "own key"])
def test_client_uses_no_stored_key_past_its_age(cohort, renewed_names):
    for name in renewed_names:
        cohort.sessions["server"].forget(name)
    cohort.start(10).finish()
    assert_reports_missing_key(cohort.start(1 + MAX_KEY_AGE), build_request(cohort, get_keys_of_a(cohort)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"age": 1}, "not current"),
        ({"drawn_round": 3}, "not current"),
        ({"age": MAX_KEY_AGE + 1}, "not current"),
        ({"public_key": bytes(32)}, "low order"),
    ],
)
def test_client_rejects_invalid_neighbour_key(cohort, changes, cause):
    keys = get_keys_of_a(cohort.start(2))
    keys[1] = sign_key(cohort, "b", replace(keys[1], **changes))
    assert_rejected(cohort, build_request(cohort, keys, [1]), cause)


def test_client_rejects_key_not_signed_by_its_owner_for_this_roster(cohort):
    keys = get_keys_of_a(cohort.start(2))
    forged_keys = [
        replace(keys[1], public_key=keys[4].public_key),
        replace(keys[1], drawn_round=2),
        keys[4],
        sign_key(cohort, "b", keys[1], roster_digest=bytes(32)),
    ]
    for forged_key in forged_keys:
        assert_rejected(cohort, build_request(cohort, keys | {1: forged_key}, [1]), "'b' is not signed")
    assert_rejected(cohort, build_request(cohort, keys | {2: get_key(cohort, "c")}, [2]), "not a neighbour")


def test_client_reports_keys_that_differ_from_those_of_the_server(cohort):
    request = cohort.start(2).server.request("a")
    assert_reports_missing_key(cohort, replace_fields(request, keys_digest=bytes(32)))


def test_masks_do_not_cancel_between_different_announcements(cohort):
    uploads = [
        cohort.start(2, context=b"another model")
        .clients["a"]
        .receive(cohort.server.request("a"), secagg.Update(np.ones(4), context=b"another model"))
    ]
    uploads += [cohort.start(2).create_reply(name) for name in "bcde"]
    assert (sum(map(read_vector, uploads))[:4] * cohort.result.step != 15).all()


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda reply: replace_fields(reply, keys_digest=bytes(32)), "other session keys"),
        (lambda reply: reply[:-1], "the vector has"),
    ],
)
def test_invalid_upload_aborts_round(cohort, corrupt, cause):
    with pytest.raises(ProtocolViolation, match=cause):
        cohort.start(2).server.receive("a", corrupt(cohort.create_reply("a")))
    with pytest.raises(RoundAborted, match="no reply from 'a'"):
        cohort.finish_phase()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [(None, "not signed"), ({"public_key": bytes(32)}, "low order"), ({"drawn_round": 1}, "drawn in round 1, not 2")],
)
def test_server_drops_client_with_invalid_session_key(changes, cause):
    cohort = SessionCohort().start(2)
    reply = cohort.create_reply("a")
    signed_key = decode_message(reply).signed_key
    if changes:
        signed_key = bytes(sign_key(cohort, "a", replace(SignedKey.parse(signed_key), **changes)))
    with pytest.raises(ProtocolViolation, match=cause):
        cohort.server.receive("a", replace_fields(reply, signed_key=signed_key if changes else flip_bit(signed_key)))
    assert not cohort.sessions["server"].directory


def test_restored_sessions_continue_with_one_message(cohort):
    for number in (2, 3):
        cohort.sessions = {name: Session(clock=float).restore(each.save()) for name, each in cohort.sessions.items()}
        assert cohort.start(number).finish_phase().sum[0] == 15


def test_restored_session_requires_its_journal(cohort):
    cohort.sessions["a"] = Session(clock=float).restore(cohort.sessions["a"].save())
    cohort.stores["a"] = secagg.MemoryStore()
    assert_rejected(cohort, cohort.start(2).server.request("a"), "durable store", StorageError)


def test_saved_client_without_session_keeps_its_key_and_uploads_once():
    cohort = Cohort().start(threat=NO_DROPOUTS).run_to(Phase.UPLOAD)
    saved = cohort.clients["a"].save()
    request = cohort.server.request("a")
    cohort.clients["a"] = cohort.create_client("a").restore(saved)
    assert cohort.finish().sum[0] == 15
    for store, error in [(cohort.stores["a"], ProtocolViolation), (secagg.MemoryStore(), StorageError)]:
        cohort.stores["a"] = store
        with pytest.raises(error):
            cohort.create_client("a").restore(saved).receive(request, cohort.updates["a"])


def test_session_rejects_damage_and_misuse(cohort):
    with pytest.raises(StorageError, match="checksum"):
        Session().restore(flip_bit(cohort.sessions["a"].save(), 50))
    with pytest.raises(InputError, match="belongs to 'a', not 'b'"):
        secagg.Client(cohort.identities["b"], cohort.roster, cohort.stores["b"], session=cohort.sessions["a"])
    with pytest.raises(InputError, match=r"must be a secagg\.Session"):
        cohort.start(2, session=Session)


def test_session_repr_contains_no_secret(cohort):
    session = cohort.sessions["a"]
    assert not re.search(r"[ =(]b[\"']", repr([vars(session), session.keyring.keys]))


def test_simulated_rounds_with_session_reuse_keys(monkeypatch):
    session = Session()
    inputs = [np.full(3, index / 4) for index in range(7)]
    secagg.simulate_round(inputs[:5], threat=NO_DROPOUTS, session=session)
    secagg.simulate_round(inputs, threat=NO_DROPOUTS, session=session)
    monkeypatch.delattr(secagg.Primitives, "agree")
    assert secagg.simulate_round(inputs, threat=NO_DROPOUTS, session=session).sum.tolist() == [5.25] * 3
