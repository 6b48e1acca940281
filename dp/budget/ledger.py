"""A client's privacy budget: the transitions of an account, applied through a store (specs/ledger.md §1)."""

import time
from collections.abc import Callable
from dataclasses import replace

from secagg.dp.budget.account import Account, LedgerBudget
from secagg.dp.budget.costs import Cost, Guarantee
from secagg.dp.budget.ledger_storage import AccountStorage
from secagg.dp.budget.studies import NO_LABEL, StudyLabel
from secagg.errors import InputError, StorageError
from secagg.planning.plans import Plan
from secagg.protocol.store import Store, validate_store

KEY = "ledger"


class Ledger:
    """The durable record of a client's privacy spending.

    A store holds one account, which is created if it does not exist. Reopening it replaces the budget and keeps what
    is spent. The unit never changes.

    Args:
        store: The store that holds the account.
        unit: What is protected: "client", "record" or "group".
        epsilon: The maximum ε. With `math.inf`, the ledger records ε without limiting it.
        delta: The maximum δ.
        clock: Returns the Unix time, for the dates of studies.

    Raises:
        InputError: An argument is out of range, or the stored account has another unit.
        StorageError: The store failed, or the stored account is damaged or has another format version.
    """

    def __init__(
        self, store: Store, *, unit: str, epsilon: float, delta: float, clock: Callable[[], float] = time.time
    ) -> None:
        self.store = validate_store(store)
        self.unit = unit
        self.budget = LedgerBudget(epsilon, delta)
        self._clock = clock
        self._storage = AccountStorage(store, KEY)
        empty_account = Account(unit, self.budget)

        def set_budget(stored: Account | None) -> Account:
            account = empty_account if stored is None else stored
            if account.unit != unit:
                raise InputError(f"this ledger protects each {account.unit}, so it cannot be opened with {unit=}")
            return replace(account, budget=self.budget)

        self._storage.update(set_budget)

    @staticmethod
    def read(store: Store) -> Account | None:
        """Read an account without writing to the store.

        Args:
            store: The store to read.

        Returns:
            The account, or None if `store` has none.

        Raises:
            InputError: `store` is not a `secagg.Store`.
            StorageError: The store failed, or the account is damaged or has another format version.
        """
        return AccountStorage(validate_store(store), KEY).read()

    @property
    def account(self) -> Account:
        """The account that the store currently holds."""
        return _require_account(self._storage.read())

    @property
    def spent(self) -> Guarantee:
        """The guarantee for all charged rounds and reserved steps."""
        return self.account.spent

    def check(self, cost: Cost, plan: Plan | None, label: StudyLabel = NO_LABEL) -> None:
        """Raise the error that `charge` would raise now, without writing to the store.

        Args:
            cost: The cost of the round.
            plan: The plan of the round, or None for a trusted server.
            label: The study and the encoding of the round.
        """
        self._apply_charge(self._storage.read(), cost, plan, label)

    def charge(self, cost: Cost, plan: Plan | None, label: StudyLabel = NO_LABEL) -> None:
        """Charge one round, atomically and durably. After an error, nothing is charged.

        Precondition: no output of the round has been released. Postcondition: the stored account includes the round,
        and is within both this ledger's budget and the stored one (specs/ledger.md §1).

        Args:
            cost: The cost of the round.
            plan: The plan of the round, or None for a trusted server.
            label: The study and the encoding of the round.

        Raises:
            BudgetExhausted: The round exceeds the budget, the run's `steps`, or the limits of a ledger.
            PolicyViolation: `cost` protects another unit, or its `run_id` was charged with other parameters.
            StorageError: The store failed, or the account is missing or damaged.
        """
        self._storage.update(lambda stored: self._apply_charge(stored, cost, plan, label))

    def _apply_charge(self, stored: Account | None, cost: Cost, plan: Plan | None, label: StudyLabel) -> Account:
        account = _require_account(stored).apply_charge(cost, plan, 1, label, int(self._clock()))
        if account.budget != self.budget:  # another process may have reopened the ledger with a larger budget
            account.validate_spending(self.budget)
        return account


def _require_account(stored: Account | None) -> Account:
    if stored is None:
        raise StorageError(f"the ledger is missing: its store has no key {KEY!r}")
    return stored
