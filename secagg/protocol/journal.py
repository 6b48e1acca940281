"""A client's durable record of the last message that it sent, so that it answers no phase of any round twice."""

from dataclasses import dataclass

from secagg import wire
from secagg.errors import ProtocolViolation
from secagg.protocol.identity import Roster
from secagg.protocol.messages import PHASES, Phase
from secagg.protocol.store import Store

FORMAT_VERSION = 1
MAX_ROUND_NUMBER = 1 << 62
# Allows a million increments before MAX_ROUND_NUMBER, and lets a server use the time in milliseconds.
MAX_ROUND_INCREMENT = 1 << 42
_PHASE_NUMBERS = {phase: number for number, phase in enumerate(PHASES, 1)}


@dataclass(frozen=True)
class _Entry:
    version: int
    round_number: int
    phase: int


class Journal:
    def __init__(self, store: Store, roster: Roster, name: str) -> None:
        self._store = store
        self._key = f"journal/{roster.digest.hex()}/{name}"

    def get_last_round(self) -> int:
        """Return the highest round number that this client has entered, or 0."""
        return _unpack_entry(self._store.read(self._key)).round_number

    def validate_session_upload(self, round_number: int) -> None:
        """Raise what `record` would raise for the upload of a one-message round, without recording it."""
        _validate_order(_unpack_entry(self._store.read(self._key)), round_number, Phase.UPLOAD, is_one_message=True)

    def record(self, round_number: int, phase: Phase, is_one_message: bool = False) -> None:
        """Durably record that `phase` of round `round_number` is being answered (specs/protocol.md §8).

        Precondition: the reply has not been sent.
        Postcondition: no client with this store can record this phase, or an earlier one, again.

        Raises:
            ProtocolViolation: The client has already reached that phase, or `round_number` is too high.
        """

        def replace_entry(stored: bytes | None) -> bytes:
            _validate_order(_unpack_entry(stored), round_number, phase, is_one_message)
            return wire.pack(_Entry(FORMAT_VERSION, round_number, _PHASE_NUMBERS[phase]))

        self._store.update(self._key, replace_entry)


def _validate_order(last: _Entry, round_number: int, phase: Phase, is_one_message: bool) -> None:
    has_advertised = (last.round_number, last.phase) == (round_number, _PHASE_NUMBERS[Phase.ADVERTISE])
    if phase is Phase.ADVERTISE or (is_one_message and not has_advertised):
        if round_number <= last.round_number:
            raise ProtocolViolation(f"round {round_number} is not after round {last.round_number}: a replay")
        if round_number > min(last.round_number + MAX_ROUND_INCREMENT, MAX_ROUND_NUMBER):
            raise ProtocolViolation(
                f"round {round_number} is too far after round {last.round_number}: "
                f"the maximum increment is {MAX_ROUND_INCREMENT} and the maximum number {MAX_ROUND_NUMBER}"
            )
    elif round_number != last.round_number or _PHASE_NUMBERS[phase] <= last.phase:
        raise ProtocolViolation(
            f"this copy of the client is stale: phase {phase} of round {round_number} is behind its store"
        )


def _unpack_entry(stored: bytes | None) -> _Entry:
    if stored is None:
        return _Entry(FORMAT_VERSION, 0, 0)
    return wire.unpack_stored(_Entry, stored, FORMAT_VERSION, "the round journal")
