"""The stored form of an account, and the migration from format 1 (specs/ledger.md §7).

`wire.pack` stores fields by position. Adding, removing or reordering a field of `Segment`, or of a record in it,
requires a new FORMAT_VERSION.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, count

from secagg import wire
from secagg.dp.budget.account import Account, LedgerBudget
from secagg.dp.budget.costs import RunCost, compute_overflow_probability
from secagg.dp.budget.reservations import MIGRATED, Reservation
from secagg.dp.budget.studies import NO_LABEL, StudyRun
from secagg.errors import InputError, StorageError

FORMAT_VERSION = 2
_FORMAT_1_PREFIX = b"\x92\x01"  # a msgpack array of two items, of which the first is 1
_DESCRIPTION = "the ledger"


@dataclass(frozen=True)
class Segment:
    """The difference between an account and that of the previous segment.

    Attributes:
        version: The format version.
        changes: The account, with only the `reservations` and `studies` that are new or changed.
        reservation_indices: The index of each of those reservations in the whole account.
        study_indices: The same for `studies`.
        previous_digest: The SHA-256 of the previous segment, or empty if there is none.
    """

    version: int
    changes: Account
    reservation_indices: tuple[int, ...]
    study_indices: tuple[int, ...]
    previous_digest: bytes


@dataclass(frozen=True)
class _Format1Reservation:
    run: tuple[str, float, float, int, float]  # the first fields of `RunCost`
    epsilon: float
    steps_used: int


@dataclass(frozen=True)
class _Format1Account:
    unit: str
    budget: LedgerBudget
    rounds: int
    loss: int
    reservations: tuple[_Format1Reservation, ...]
    server: str
    colluders: int


@dataclass(frozen=True)
class _Format1Ledger:
    version: int
    account: _Format1Account


def create_segment(account: Account, base: Account | None = None, base_digest: bytes = b"") -> Segment:
    """Return the segment that extends `base`, whose last segment has `base_digest`, to `account`."""
    reservation_indices = _find_changed_indices(account.reservations, base.reservations if base else ())
    study_indices = _find_changed_indices(account.studies, base.studies if base else ())
    changes = replace(
        account,
        reservations=tuple(account.reservations[index] for index in reservation_indices),
        studies=tuple(account.studies[index] for index in study_indices),
    )
    return Segment(FORMAT_VERSION, changes, reservation_indices, study_indices, base_digest)


def merge_segments(base: Account | None, segments: Sequence[Segment]) -> Account:
    """Return `base` after the changes of `segments`, or raise `StorageError`. `segments` must not be empty."""
    reservations = list(base.reservations if base else ())
    studies = list(base.studies if base else ())
    for segment in segments:
        _assign_entries(reservations, segment.reservation_indices, segment.changes.reservations)
        _assign_entries(studies, segment.study_indices, segment.changes.studies)
    return replace(segments[-1].changes, reservations=tuple(reservations), studies=tuple(studies))


def unpack_segment(data: bytes) -> Segment:
    """Return the segment that `data` holds, or raise `StorageError`. An account of format 1 is one segment."""
    if not data.startswith(_FORMAT_1_PREFIX):
        return wire.unpack_stored(Segment, data, FORMAT_VERSION, _DESCRIPTION)
    try:
        return create_segment(_migrate_account(wire.unpack_stored(_Format1Ledger, data, 1, _DESCRIPTION).account))
    except InputError as error:
        raise StorageError(f"{_DESCRIPTION} is damaged: {error}") from None


def _find_changed_indices(entries: Sequence[object], base_entries: Sequence[object]) -> tuple[int, ...]:
    """Compare by identity, which is fast. Entries are immutable, so at worst an equal one is stored again."""
    changed_indices = compress(count(), map(operator.is_not, entries, base_entries, strict=False))
    return *changed_indices, *range(len(base_entries), len(entries))


def _assign_entries[Entry](entries: list[Entry], indices: Sequence[int], changed_entries: Sequence[Entry]) -> None:
    if len(indices) != len(changed_entries):
        raise StorageError(f"{_DESCRIPTION} is damaged: {len(changed_entries)} entries have {len(indices)} indices")
    for index, entry in zip(indices, changed_entries, strict=True):
        if not 0 <= index <= len(entries):
            raise StorageError(f"{_DESCRIPTION} is damaged: entry {index} is out of range")
        entries[index : index + 1] = [entry]


def _migrate_account(stored: _Format1Account) -> Account:
    """Keep every stored price. Format 1 has no names or dates."""
    reservations = []
    studies = []
    for item in stored.reservations:
        run = RunCost(*item.run)
        reservation = Reservation(run, item.epsilon, item.steps_used, pricing=MIGRATED)
        reservations.append(replace(reservation, overflow_probability=compute_overflow_probability(run, item.epsilon)))
        studies.append(StudyRun.create(NO_LABEL, run, None).add_rounds(run, item.steps_used, None))
    if stored.loss:
        studies.append(StudyRun("", "", "", None, steps_used=stored.rounds, loss=stored.loss))
    return Account(
        unit=stored.unit,
        budget=stored.budget,
        rounds=stored.rounds,
        loss=stored.loss,
        reservations=tuple(reservations),
        server=stored.server,
        colluders=stored.colluders,
        studies=tuple(studies),
    )
