"""A site's durable record of its last answer without a budget, so that a second sum that differs needs consent."""

from dataclasses import dataclass

from secagg import wire
from secagg.errors import InputError
from secagg.protocol.rounds import Round
from secagg.protocol.store import Store

FORMAT_VERSION = 1
KEY_PREFIX = "queries/last-answer/"


@dataclass(frozen=True)
class _Answer:
    version: int
    cohort: tuple[str, ...]
    dropouts: int
    column_digests: tuple[tuple[str, str], ...]


class QueryHistory:
    """Permits another query only over the same rows of the same sites, since any two queries share the row count.

    Args:
        store: The site's store.
        name: The site's name.
        column_digests: The digest of each offered column.
        again: Whether the caller consents to a sum over other sites or other rows.

    Raises:
        InputError: The table has changed since the last answer, and `again` is false.
    """

    def __init__(self, store: Store, name: str, column_digests: dict[str, str], again: bool) -> None:
        self._store = store
        self._key = KEY_PREFIX + name
        self._column_digests = column_digests
        self._again = again
        self._read_last_answer(store.read(self._key))

    def validate_round(self, secure_round: Round) -> None:
        """Raise `InputError` if the round's sum could cover other sites than the last one did."""
        self._add_answer(self._store.read(self._key), secure_round)

    def record_upload(self, secure_round: Round) -> None:
        """Record the answer durably. Call this before the upload is sent."""
        self._store.update(self._key, lambda stored: self._add_answer(stored, secure_round))

    def _read_last_answer(self, stored: bytes | None) -> _Answer | None:
        if stored is None or self._again:
            return None
        answer = wire.unpack_stored(_Answer, stored, FORMAT_VERSION, "the query history")
        for name, digest in answer.column_digests:
            if self._column_digests.get(name, digest) != digest:
                raise _create_repeat_error(f"other values in column {name!r}", "the changed rows")
        return answer

    def _add_answer(self, stored: bytes | None, secure_round: Round) -> bytes:
        last_answer = self._read_last_answer(stored)
        cohort = tuple(secure_round.names)
        dropouts = secure_round.plan.dropouts
        if last_answer and (last_answer.cohort != cohort or last_answer.dropouts or dropouts):
            cause = "other sites" if last_answer.cohort != cohort else "sites that may differ by dropouts"
            raise _create_repeat_error(cause, "one site's figures")
        digests = dict(last_answer.column_digests if last_answer else ()) | self._column_digests
        return wire.pack(_Answer(FORMAT_VERSION, cohort, dropouts, tuple(digests.items())))


def _create_repeat_error(cause: str, exposed_data: str) -> InputError:
    return InputError(
        f"this site has answered a query with {cause}. Without differential privacy, the difference of the two results "
        f"can reveal {exposed_data}. To answer anyway, set the option `again` (--again)"
    )
