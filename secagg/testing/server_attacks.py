"""The requests that a malicious server forges. Each has one defect, so exactly one client check can reject it."""

from dataclasses import replace

from secagg.crypto.primitives import KEY_BYTES, SIGNATURE_BYTES, Primitives
from secagg.planning.plans import CURIOUS
from secagg.protocol.index_set import IndexSet
from secagg.protocol.messages import (
    Message,
    Phase,
    SessionRequest,
)
from secagg.protocol.rounds import PublicRound
from secagg.protocol.session import MAX_KEY_AGE
from secagg.testing.lying_server import FORGED_KEY, Lie, RequestForger

_OTHER_FORGED_KEY = Primitives().public_key(b"\x02" * KEY_BYTES)


def _change_version(forger: RequestForger) -> Message:
    return forger.replace_fields(version=forger.request.version + 1)


def _change_roster(forger: RequestForger) -> Message:
    return forger.replace_fields(roster_digest=bytes(32))


def _exclude_victim_from_cohort(forger: RequestForger) -> Message | None:
    return forger.build_announcement(excluded_name=forger.secure_round.names[forger.victim_index])


def _decrease_colluders(forger: RequestForger) -> Message | None:
    return forger.build_announcement(colluders=max(forger.secure_round.plan.colluders - 1, 0))


def _increase_dropouts(forger: RequestForger) -> Message | None:
    return forger.build_announcement(dropouts=forger.secure_round.plan.dropouts + 1)


def _announce_curious_server(forger: RequestForger) -> Message | None:
    return forger.build_announcement(server=CURIOUS)


def _decrease_threshold(forger: RequestForger) -> Message:
    plan = forger.secure_round.plan
    return forger.replace_fields(plan=replace(plan, threshold=plan.threshold - 1))


def _halve_lane_bits(forger: RequestForger) -> Message:
    return forger.replace_fields(bits=forger.request.bits // 2)


def _insert_unsigned_keys(forger: RequestForger) -> Message | None:
    return forger.replace_keys(FORGED_KEY + _OTHER_FORGED_KEY, should_sign=False)


def _insert_duplicate_key(forger: RequestForger) -> Message | None:
    return forger.replace_keys(FORGED_KEY + FORGED_KEY)


def _insert_low_order_key(forger: RequestForger) -> Message | None:
    return forger.replace_keys(bytes(KEY_BYTES) + FORGED_KEY)


def _truncate_survivors(forger: RequestForger) -> Message:
    """List one survivor fewer than the plan's minimum, including the victim."""
    peers = sorted(forger.survivor_indices - {forger.victim_index})
    return forger.replace_survivors({forger.victim_index, *peers[: forger.secure_round.plan.survivors - 2]})


def _exclude_victim_from_survivors(forger: RequestForger) -> Message:
    return forger.replace_survivors(forger.survivor_indices - {forger.victim_index})


def _create_ring_gap(forger: RequestForger) -> Message | None:
    """Remove the victim's neighbours, which are two disjoint windows, until fewer than `window_survivors` remain."""
    plan = forger.secure_round.plan
    if not plan.window_survivors:
        return None
    survivors = forger.survivor_indices
    survivors -= set(forger.filter_neighbours(survivors)[plan.window_survivors - 1 :])
    return forger.replace_survivors(survivors) if len(survivors) >= plan.survivors else None


def _include_dropout(forger: RequestForger) -> Message | None:
    """List a neighbour that had dropped out before the phase whose survivors the request lists."""
    listed_phase = Phase.SHARE if forger.request.phase is Phase.UPLOAD else Phase.UPLOAD
    neighbours = set(forger.secure_round.graph.get_neighbours(forger.victim_index))
    dropouts = neighbours - forger.server.recipients_by_phase[listed_phase]
    return forger.replace_survivors(forger.survivor_indices | {min(dropouts)}) if dropouts else None


def _remove_signer(forger: RequestForger) -> Message | None:
    return forger.replace_certificate(forger.signer_indices[1:], forger.survivor_indices)


def _zero_last_signature(forger: RequestForger) -> Message | None:
    if not forger.signer_indices:
        return None
    return forger.replace_fields(signatures=forger.request.signatures[:-SIGNATURE_BYTES] + bytes(SIGNATURE_BYTES))


def _certify_other_survivors(forger: RequestForger) -> Message | None:
    return forger.replace_certificate(forger.signer_indices, forger.remove_one_peer(forger.survivor_indices))


def _certify_other_view(forger: RequestForger) -> Message | None:
    sharers = forger.remove_one_peer(forger.server.recipients_by_phase[Phase.UPLOAD])
    return forger.replace_certificate(forger.signer_indices, forger.survivor_indices, sharers)


def _insert_non_committee_signer(forger: RequestForger) -> Message | None:
    non_members = forger.survivor_indices - set(forger.secure_round.graph.committee)
    if not non_members:
        return None
    return forger.replace_certificate([*forger.signer_indices[1:], min(non_members)], forger.survivor_indices)


def _request_upload_without_recovery(forger: RequestForger) -> Message | None:
    secure_round = forger.secure_round
    if secure_round.plan.is_one_message:
        return None
    return SessionRequest(secure_round.message, bytes(32), IndexSet.of((), secure_round.plan.clients).bitmap, b"")


def _insert_unsigned_session_key(forger: RequestForger) -> Message:
    return forger.replace_session_key(should_sign=False, public_key=FORGED_KEY)


def _insert_low_order_session_key(forger: RequestForger) -> Message:
    return forger.replace_session_key(public_key=bytes(KEY_BYTES))


def _insert_expired_session_key(forger: RequestForger) -> Message:
    return forger.replace_session_key(drawn_round=forger.secure_round.number - 1, age=1)


def _insert_future_session_key(forger: RequestForger) -> Message:
    return forger.replace_session_key(drawn_round=forger.secure_round.number + 1)


def _insert_long_lived_session_key(forger: RequestForger) -> Message:
    return forger.replace_session_key(age=MAX_KEY_AGE + 1)


def _insert_non_neighbour_session_key(forger: RequestForger) -> Message | None:
    keys = forger.session_keys
    non_neighbours = set(range(forger.secure_round.plan.clients)) - {forger.victim_index, *keys}
    if not non_neighbours:
        return None
    keys[min(non_neighbours)] = forger.get_session_key(min(non_neighbours))
    return forger.build_session_request(keys, keys)


def _decrease_colluders_in_upload_request(forger: RequestForger) -> Message | None:
    announcement = forger.build_announcement(colluders=max(forger.secure_round.plan.colluders - 1, 0))
    if announcement is None:
        return None
    keys = {index: forger.get_session_key(index) for index in range(forger.secure_round.plan.clients)}
    neighbours = PublicRound(forger.secure_round.roster, announcement).graph.get_neighbours(forger.victim_index)
    return forger.build_session_request(keys, neighbours, announcement)


_SESSION_ATTACKS = {
    "a session key that its owner did not sign": _insert_unsigned_session_key,
    "a low-order session key": _insert_low_order_session_key,
    "an expired session key": _insert_expired_session_key,
    "a session key of a later round": _insert_future_session_key,
    "a session key above the maximum age": _insert_long_lived_session_key,
    "the session key of a client that is not a neighbour": _insert_non_neighbour_session_key,
    "an upload request with fewer colluders than the policy's": _decrease_colluders_in_upload_request,
}
_SURVIVOR_SET_PHASES = (Phase.UPLOAD, Phase.CONFIRM, Phase.UNMASK)
RING_LIES = (
    *(Lie("a gap in the ring", phase, _create_ring_gap) for phase in _SURVIVOR_SET_PHASES),
    Lie("a signer from outside the committee", Phase.UNMASK, _insert_non_committee_signer),
)
LIES = (
    Lie("another protocol version", Phase.ADVERTISE, _change_version),
    Lie("another roster", Phase.ADVERTISE, _change_roster),
    Lie("a cohort without the client", Phase.ADVERTISE, _exclude_victim_from_cohort),
    Lie("fewer colluders than the policy's", Phase.ADVERTISE, _decrease_colluders),
    Lie("more dropouts than the policy's", Phase.ADVERTISE, _increase_dropouts),
    Lie("a curious server against the policy", Phase.ADVERTISE, _announce_curious_server),
    Lie("a lowered threshold", Phase.ADVERTISE, _decrease_threshold),
    Lie("narrowed lanes", Phase.ADVERTISE, _halve_lane_bits),
    Lie("keys that their owner did not sign", Phase.SHARE, _insert_unsigned_keys),
    Lie("a repeated key", Phase.SHARE, _insert_duplicate_key),
    Lie("a low-order key", Phase.SHARE, _insert_low_order_key),
    *(Lie("too few survivors", phase, _truncate_survivors) for phase in _SURVIVOR_SET_PHASES),
    *(Lie("survivors without the client", phase, _exclude_victim_from_survivors) for phase in _SURVIVOR_SET_PHASES),
    *(Lie("a dropout among the survivors", phase, _include_dropout) for phase in _SURVIVOR_SET_PHASES),
    Lie("a certificate short of the quorum", Phase.UNMASK, _remove_signer),
    Lie("a certificate with a forged signature", Phase.UNMASK, _zero_last_signature),
    Lie("a certificate of other survivors", Phase.UNMASK, _certify_other_survivors),
    Lie("a certificate of another view", Phase.UNMASK, _certify_other_view),
    *RING_LIES,
    Lie("a one-message upload request for a recovery plan", Phase.ADVERTISE, _request_upload_without_recovery),
    *(Lie(name, Phase.UPLOAD, attack, is_one_message=True) for name, attack in _SESSION_ATTACKS.items()),
)
