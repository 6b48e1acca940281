"""Mutants that each remove one security check of the state machines, with the invariant that must then fail."""

from secagg.dp import policy as private_policy
from secagg.dp.budget import account, ledger, ledger_storage
from secagg.protocol import (
    client,
    client_states,
    journal,
    policy,
    rounds,
    server,
    server_states,
    session,
    session_client,
    session_server,
)
from specs.checker.checks import (
    CONFLICTING_ROUNDS,
    EXPIRING_ROUNDS,
    RING_WITH_COLLUDER,
    SPARSE_RING,
    TWO_ROUNDS,
    create_budget_check,
    create_claims_check,
    create_honest_check,
    create_honest_sessions_check,
    create_malicious_check,
    create_proof_check,
    create_pytest_check,
    create_recovery_scenario,
    create_restarts_check,
    create_sessions_check,
    create_studies_check,
)
from specs.checker.invariants import AGREEMENT, ARITHMETIC, BUDGET, CORRECTNESS, PROGRESS, SECRECY, SINGLE_REPLY
from specs.checker.mutation import FAILING_TEST, Mutant, generate_guard_mutants
from specs.checker.restarts import HostFault
from specs.checker.scenario import SearchScenario
from specs.checker.studies import BUDGETS

_THREE_CLIENTS = create_malicious_check(create_recovery_scenario(3, 1, CONFLICTING_ROUNDS))
_NO_DROPOUT = create_malicious_check(create_recovery_scenario(3, 0, CONFLICTING_ROUNDS))
_ONE_DROPOUT = create_malicious_check(SearchScenario(3, 0, 1, round_numbers=CONFLICTING_ROUNDS))
_REPLAYS = create_malicious_check(create_recovery_scenario(3, 1, TWO_ROUNDS))
_SPARSE_MASKS = create_claims_check(SearchScenario(5, 1, 1, has_split_view=True))
_EXPIRING_KEYS = create_sessions_check(2, 0, EXPIRING_ROUNDS)
_CONFLICTING_SESSIONS = create_sessions_check(4, 1, CONFLICTING_ROUNDS)
_ONE_SESSION_ROUND = create_sessions_check(3, 1, (1,))
_STALE_SESSION = create_restarts_check(HostFault.STALE_SESSION)
_HONEST_SESSIONS = create_honest_sessions_check(2)
_HONEST_SERVER = create_honest_check(SearchScenario(3, 0, 1))
_CLIENT_TESTS = create_pytest_check("tests/core/protocol/test_client.py tests/specs/test_refusals.py")
_SERVER_TESTS = create_pytest_check("tests/specs/test_refusals.py tests/core/protocol/test_server.py")
_SESSION_TESTS = create_pytest_check("tests/core/protocol/test_sessions.py tests/specs/test_refusals.py")
# The ledger's test files take seconds, so each mutant runs only the tests that cover a guard.
_LEDGER_TESTS = create_pytest_check(
    "tests/specs/test_refusals.py "
    "tests/dp/budget/test_composition.py::test_migrated_ledger_without_delta_left_serves_only_reserved_steps "
    "tests/dp/test_ledger.py::test_ledger_rejects_damaged_newer_or_missing_record "
    "tests/dp/test_ledger.py::test_policy_rejects_noiseless_encoding_other_unit_and_low_noise "
    "tests/dp/test_ledger.py::test_run_resumes_but_keeps_its_parameters_and_step_limit "
    "tests/dp/test_ledger.py::test_infinite_budget_limits_round_and_run_counts"
)
_LEDGER_STORAGE_TESTS = create_pytest_check(
    "tests/dp/budget/test_ledger_storage.py::test_crash_after_archiving_leaves_account_unchanged "
    "tests/dp/budget/test_ledger_storage.py::test_missing_or_replaced_segment_is_never_read_as_unspent"
)

_STATES = "secagg.protocol.client_states:"
_SHARE = f"{_STATES}AwaitingShareRequest"
_UPLOAD = f"{_STATES}AwaitingUploadRequest"
_UNMASK = f"{_STATES}AwaitingUnmaskRequest"
_CERTIFICATE = f"{_STATES}check_certificate"
_RECEIVE = "secagg.protocol.client:Client.receive"
_JOURNAL = "secagg.protocol.journal:_validate_order"
_GRAPH = "secagg.protocol.graph:Graph"
_SIGNED_KEY = "secagg.protocol.session:SignedKey"
_RESOLVE_KEYS = "secagg.protocol.session_client:resolve_keys"
_ROUND = "secagg.protocol.rounds:PublicRound"
_ACCOUNT = "secagg.dp.budget.account:Account"
_CAN_SERVE = "secagg.dp.budget.reservations:Reservation.can_serve"
_ONE_RUN, _SEVERAL_RUNS, _FORMAT_1 = map(create_studies_check, BUDGETS)

# fmt: off
NAMED_MUTANTS = [
    Mutant("signature on keys", f"{_SHARE}._verify_signed_keys",
           "not context.primitives.verify(", "False and not context.primitives.verify(", _THREE_CLIENTS, SECRECY),
    Mutant("threshold of the mask key", f"{_SHARE}.handle_request",
           "secure_round.plan.threshold", "1", _THREE_CLIENTS, SECRECY),
    Mutant("threshold of the self seed", f"{_UPLOAD}.handle_request",
           "secure_round.plan.threshold", "1", _SPARSE_MASKS, SECRECY),
    Mutant("minimum survivors", f"{_GRAPH}.is_admissible",
           "len(members) < self.plan.survivors", "False", _NO_DROPOUT, SECRECY),
    Mutant("window rule", f"{_GRAPH}.is_admissible",
           "not self.plan.window_survivors", "True", create_claims_check(SPARSE_RING), SECRECY),
    Mutant("two windows hold an honest survivor", f"{_GRAPH}._has_dense_window_pairs",
           "min_other_counts).min() >=", "min_other_counts).min() + 1 >=",
           create_claims_check(RING_WITH_COLLUDER), SECRECY),
    Mutant("every pair of windows", f"{_GRAPH}._has_dense_window_pairs", "len(counts) - 2 * width + 1", "1",
           create_claims_check(SPARSE_RING), SECRECY),
    Mutant("connectivity κ, not κ − 1", "secagg.planning.plans:get_mask_connectivity",
           "honest + 1", "honest", _SPARSE_MASKS, SECRECY),
    Mutant("mask graph on the members of U2", f"{_GRAPH}.get_partners", "members = list(sharers)",
           "return sharers.intersect(get_harary_neighbours(client_index, self.plan.clients,"
           " get_mask_connectivity(len(sharers), self.plan.honest)))", _SPARSE_MASKS, SECRECY),
    Mutant("masking despite an unopened share", f"{_UPLOAD}.handle_request", "*masks]",
           "*(mask for mask, share in zip(masks, key_shares)"
           " if primitives.open(share.receive_key, KEY_SHARE_NONCE, secure_round.id, share.sealed))]",
           _THREE_CLIENTS, SECRECY),
    Mutant("self mask", f"{_UPLOAD}.handle_request", "Mask(self_mask_key, added=True), ", "", _ONE_DROPOUT, SECRECY),
    Mutant("secret pair masks", "secagg.protocol.rounds:derive_pair_masks",
           "derive(secret,", "derive(view,", _THREE_CLIENTS, SECRECY),
    Mutant("key per direction", f"{_ROUND}.build_channel_info", "return encode_with_domain(",
           "sender, recipient = sorted((sender, recipient)); return encode_with_domain(", _THREE_CLIENTS, SECRECY),
    Mutant("nonce per share", f"{_STATES}_seal_shares",
           "peer.send_key, nonce", "peer.send_key, KEY_SHARE_NONCE", _THREE_CLIENTS, SECRECY),
    Mutant("quorum", _CERTIFICATE, "len(signers) < public_round.plan.quorum", "False", _ONE_DROPOUT, AGREEMENT),
    Mutant("signatures in the certificate", _CERTIFICATE,
           "not primitives.verify(", "False and not primitives.verify(", _ONE_DROPOUT, AGREEMENT),
    Mutant("survivors in the confirmation", f"{_ROUND}.build_survivors_statement",
           "view, uploaders.bitmap", "view", _ONE_DROPOUT, AGREEMENT),
    Mutant("view in the confirmation", f"{_ROUND}.build_survivors_statement",
           "view, uploaders.bitmap", "uploaders.bitmap", _ONE_DROPOUT, AGREEMENT),
    Mutant("view in the sealed shares", f"{_UPLOAD}.handle_request", "SEED_SHARE_NONCE, view",
           "SEED_SHARE_NONCE, secure_round.id", _ONE_DROPOUT, AGREEMENT, second_function=f"{_UNMASK}.handle_request"),
    Mutant("one kind of share", f"{_UNMASK}.handle_request", "+ self.own_share",
           "+ self.own_share + (primitives.open(self.key_shares[-1].receive_key, KEY_SHARE_NONCE, secure_round.id,"
           " self.key_shares[-1].sealed) or b'')", _THREE_CLIENTS, SINGLE_REPLY),
    Mutant("confirm once", _JOURNAL,
           "] <= last.phase", "] < last.phase + (phase != 'confirm')",
           _THREE_CLIENTS, SINGLE_REPLY),
    Mutant("unmask once", _JOURNAL,
           "] <= last.phase", "] < last.phase + (phase != 'unmask')", _THREE_CLIENTS, SINGLE_REPLY),
    Mutant("no return to an earlier round", _JOURNAL,
           "round_number != last.round_number", "False", _REPLAYS, SINGLE_REPLY),
    Mutant("increasing round numbers", _JOURNAL,
           "round_number <= last.round_number", "False", _THREE_CLIENTS, SINGLE_REPLY),
    Mutant("connectivity C + 1, not C", "secagg.planning.plans:_compute_sizes",
           "Sizes(connectivity,", "Sizes(max(colluders, 2),",
           create_sessions_check(5, 2, (1,), colluders=(1, 3)), SECRECY),
    Mutant("signature on session keys", f"{_SIGNED_KEY}.validate",
           "not primitives.verify(", "False and not primitives.verify(", _ONE_SESSION_ROUND, SECRECY),
    Mutant("age in the signed key", f"{_SIGNED_KEY}.build_statement",
           ", self.drawn_round, self.age", "", _EXPIRING_KEYS, SECRECY),
    Mutant("key age", f"{_SIGNED_KEY}.is_current", " < self.drawn_round + self.age", "", _EXPIRING_KEYS, SECRECY),
    Mutant("key of a later round", f"{_SIGNED_KEY}.is_current",
           "self.drawn_round <= round", "round", _EXPIRING_KEYS, SECRECY),
    Mutant("age of cached keys", _RESOLVE_KEYS,
           " or not peer_key.signed_key.is_current(secure_round.number)", "", _EXPIRING_KEYS, SECRECY),
    Mutant("age of the client's own key", "secagg.protocol.session_client:_is_own_key_usable",
           "own_key.signed_key.is_current(context.round.number)", "True", _EXPIRING_KEYS, SECRECY),
    Mutant("round id in session masks", f"{_ROUND}.build_session_mask_info", "self.id, ", "", _EXPIRING_KEYS, SECRECY),
    Mutant("whole announcement in session masks", f"{_ROUND}.build_session_mask_info",
           "self.id", "self.number", _CONFLICTING_SESSIONS, SECRECY),
    Mutant("names and keys in session masks", f"{_ROUND}.build_session_mask_info",
           ", *self._list_pair_fields(first, second)", "", _ONE_SESSION_ROUND, SECRECY),
    Mutant("session keys in session masks", f"{_ROUND}.build_session_mask_info",
           "(first, second))", "(first, second)[::2])", _SESSION_TESTS, FAILING_TEST),
    Mutant("journal allows one upload", _JOURNAL, "has_advertised = ",
           "if is_one_message and phase is Phase.UPLOAD and round_number == last.round_number: return\n"
           "    has_advertised = ", _STALE_SESSION, SINGLE_REPLY),
    Mutant("session allows one upload", "secagg.protocol.session:Keyring.validate_upload",
           "public_round.number <= last_round", "False", create_restarts_check(HostFault.LOST_JOURNAL), SINGLE_REPLY),
    Mutant("digest of the session keys", _RESOLVE_KEYS, "keys_digest != request.keys_digest",
           "not (keys_digest := request.keys_digest)", _HONEST_SESSIONS, PROGRESS),
    Mutant("server renews missing keys", "secagg.protocol.server:Server._abort_round",
           "self._session.forget(name)", "pass", _HONEST_SESSIONS, PROGRESS),
    Mutant("charge before send", _RECEIVE, "step.phase is Phase.UPLOAD", "step.phase is Phase.CONFIRM",
           create_budget_check("client"), BUDGET),
    Mutant("charge is stored", "secagg.dp.policy:PrivatePolicy.charge",
           "ledger.charge", "ledger.check", create_budget_check("client"), BUDGET),
    Mutant("refused charge stops the upload", "secagg.dp.budget.ledger:Ledger.charge",
           "self._storage.update(lambda stored: self._apply_charge(stored, cost, plan, label))",
           "try: self._storage.update(lambda stored: self._apply_charge(stored, cost, plan, label))\n"
           "    except Exception: pass",
           create_budget_check("client"), BUDGET),
    Mutant("budget limit", f"{_ACCOUNT}._is_within_budget",
           "spent.epsilon <= self.budget.epsilon", "True", create_budget_check("client"), BUDGET),
    Mutant("losses accumulate", f"{_ACCOUNT}.apply_charge", "self.loss + ", "", create_budget_check("client"), BUDGET),
    Mutant("drawn steps are used up", f"{_ACCOUNT}._draw_steps",
           "reservation.steps_used + drawn_count", "reservation.steps_used", _ONE_RUN, BUDGET),
    Mutant("carried step has enough noise", _CAN_SERVE,
           "run.noise_multiplier >= self.run.noise_multiplier", "True", _ONE_RUN, BUDGET),
    Mutant("carried step has no higher rate", _CAN_SERVE,
           "run.sampling_rate <= self.run.sampling_rate", "True", _ONE_RUN, BUDGET),
    Mutant("steps carry over", _CAN_SERVE,
           "self.steps_left > 0", "self.steps_left > 0 and run.run_id == self.run.run_id", _ONE_RUN, PROGRESS),
    Mutant("reservations accumulate", "secagg.dp.budget.reservations:compute_composed_epsilon",
           "for reservation in others)", "for reservation in others[:1])", _SEVERAL_RUNS, BUDGET),
    Mutant("slack pool is set aside", f"{_ACCOUNT}._compute_spent", ", -self.slack_pool", "", _SEVERAL_RUNS, BUDGET),
    Mutant("migrated δ stays spent", f"{_ACCOUNT}._compute_spent", " -delta,", "", _FORMAT_1, BUDGET),
    Mutant("migration never reprices", "secagg.dp.budget.ledger_format:_migrate_account",
           ", pricing=MIGRATED", "", _FORMAT_1, BUDGET),
    Mutant("spending persists across a restart", "secagg.dp.budget.ledger:Ledger.__init__",
           "stored is None", "True", create_budget_check("client"), BUDGET),
    Mutant("client that always aborts", _CERTIFICATE,
           "len(signers) < public_round.plan.quorum", "True", _THREE_CLIENTS, PROGRESS),
    Mutant("server that always aborts", "secagg.protocol.server_states:ServerContext.require_admissible",
           "len(members) < min_survivors", "True", _HONEST_SERVER, PROGRESS),
    Mutant("one reply from each client", "secagg.protocol.server:Server._get_pending_client",
           "client_index not in self._waiting", "client_index not in state.recipients", _SERVER_TESTS, FAILING_TEST),
    Mutant("low-order keys", "secagg.protocol.server_states:CollectingKeys.accept",
           "primitives.agree(self._probe_secret, public_keys)", "pass", _SERVER_TESTS, FAILING_TEST),
    Mutant("rejection is final", "secagg.protocol.client:Client._begin_transition",
           "self._state = Failed()", "pass", _CLIENT_TESTS, FAILING_TEST),
    Mutant("round in the signed keys", f"{_ROUND}.build_keys_statement", "self.id, ", "", _CLIENT_TESTS, FAILING_TEST),
    Mutant("view in the pair masks", f"{_ROUND}.build_pair_mask_info", '", view, ', '", ', _CLIENT_TESTS, FAILING_TEST),
    Mutant("server that loses a value", "secagg.protocol.server_states:CollectingUnmaskings.close",
           "return secure_round.codec", "uploads.total[0] = 0; return secure_round.codec", _HONEST_SERVER, CORRECTNESS),
    Mutant("strict majority", "secagg.planning.plans:get_majority_size",
           " + 1", "", create_proof_check("complete graph"), ARITHMETIC),
    Mutant("C + 2D < n", "secagg.planning.plans:_get_max_dropouts",
           " - 1) // 2", ") // 2", create_proof_check("complete graph"), ARITHMETIC),
    Mutant("ring quorum", "secagg.planning.sizing:find_min_committee",
           "size + max_colluders", "size", create_proof_check("ring committee"), ARITHMETIC),
    Mutant("headroom for the sign", "secagg.encoding.formats:get_max_step_count",
           ") - 1)", "))", create_proof_check("float sum"), ARITHMETIC),
    Mutant("headroom for the weights", "secagg.encoding.formats:get_integer_bound",
           " // max_weight", "", create_proof_check("integer sum"), ARITHMETIC),
]
# fmt: on


def list_mutants() -> list[Mutant]:
    """Return the named mutants, and one for each guard in the state machines, the policies and the ledger."""
    modules_by_check = {
        _CLIENT_TESTS: (client, client_states, journal, policy, rounds),
        _SERVER_TESTS: (server, server_states),
        _SESSION_TESTS: (session, session_client, session_server),
        _LEDGER_TESTS: (account, ledger, private_policy),
        _LEDGER_STORAGE_TESTS: (ledger_storage,),
    }
    mutants = list(NAMED_MUTANTS)
    for check, modules in modules_by_check.items():
        for module in modules:
            mutants.extend(generate_guard_mutants(module, check))
    return mutants
