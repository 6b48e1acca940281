"""A site's keys, store and privacy statement, from its own configuration."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from secagg.dp import Ledger, PrivatePolicy, SqliteStore
from secagg.dp.budget.costs import CLIENT
from secagg.dp.budget.overruns import validate_step_seconds
from secagg.dp.budget.timing import MAX_STEP_SECONDS
from secagg.errors import InputError
from secagg.fl.adapters.host.interface import Envelope
from secagg.fl.adapters.host.roster_cache import load_cached_roster
from secagg.fl.disclosure import NO_PRIVACY_PERMITS
from secagg.fl.keyfiles import load_identity
from secagg.protocol.identity import Identity, Roster
from secagg.protocol.policy import Policy
from secagg.protocol.store import Store
from secagg.validation import validate_float

PATH_KEYS = ("secagg-identity", "secagg-roster", "secagg-store")
_BUDGET_KEYS = ("secagg-epsilon", "secagg-delta")
_PRIVACY_KEY = "secagg-privacy"
_STEP_SECONDS_KEY = "secagg-step-seconds"
_KNOWN_KEYS = (*PATH_KEYS, *_BUDGET_KEYS, _STEP_SECONDS_KEY, _PRIVACY_KEY)


class PrivacySettingsError(InputError):
    """The site's privacy statement is missing or unusable. The text names no path, so the server may read it."""


@dataclass(frozen=True, repr=False)
class Site:
    """The arguments of a site's clients. `step_seconds` is its fixed reply time, or None without a budget."""

    identity: Identity
    roster: Roster
    store: Store
    policy: Policy
    step_seconds: float | None


def open_site(settings: Mapping[str, Any], policy: Policy, roster_cache: Envelope) -> Site:
    """Open the files that the `secagg-*` keys of `settings` name, and add the site's budget to `policy`.

    `roster_cache` starts empty and is modified. Keep it at the site until the next call.

    Raises:
        PrivacySettingsError: The site states no privacy, or two kinds, or has no usable reply time for its budget.
        InputError: Another setting or a file is unusable.
    """
    # A misspelt budget must not leave the site without one.
    if unknown_keys := {key for key in settings if key.lower().startswith("secagg")} - {*_KNOWN_KEYS}:
        raise InputError(f"the site's settings have {min(unknown_keys)!r}; the valid keys are {', '.join(_KNOWN_KEYS)}")
    if missing_keys := [key for key in PATH_KEYS if not isinstance(settings.get(key), str)]:
        raise InputError(f"the site's settings need a path under {' and '.join(missing_keys)}")
    identity_path, roster_path, store_path = (settings[key] for key in PATH_KEYS)
    identity = load_identity(identity_path)
    store = SqliteStore(store_path)
    return create_site(identity, load_cached_roster(roster_path, roster_cache, identity), store, settings, policy)


def create_site(identity: Identity, roster: Roster, store: Store, settings: Mapping[str, Any], policy: Policy) -> Site:
    """Return the site with the privacy statement in `settings`, or raise `PrivacySettingsError`."""
    try:
        policy, step_seconds = _apply_privacy_statement(settings, policy, store)
    except InputError as error:
        raise PrivacySettingsError(str(error)) from None
    return Site(identity, roster, store, policy, step_seconds)


def _apply_privacy_statement(settings: Mapping[str, Any], policy: Policy, store: Store) -> tuple[Policy, float | None]:
    budget = [settings[key] for key in _BUDGET_KEYS if key in settings]
    if len(budget) == 1 or (budget and policy.has_budget):
        raise InputError(f"a budget needs either both of {' and '.join(_BUDGET_KEYS)}, or a PrivatePolicy")
    account = Ledger.read(store)
    if _PRIVACY_KEY in settings:
        _validate_no_privacy(settings, policy, has_ledger=account is not None)
        return policy, None
    if isinstance(policy, PrivatePolicy):
        if policy.ledger.unit != CLIENT:
            raise InputError(f"the PrivatePolicy has unit={policy.ledger.unit!r}; the adapter needs {CLIENT!r}")
        return policy, _read_step_seconds(settings, policy.ledger.store)
    if not budget and account:  # a restart that omits the budget does not remove it
        budget = [account.budget.epsilon, account.budget.delta]
    if not budget:
        raise InputError(
            "this site does not state its privacy. Add to its settings either "
            f'`secagg-epsilon=8 secagg-delta=1e-5 {_STEP_SECONDS_KEY}=60` or `{_PRIVACY_KEY}="none"`. '
            f"{NO_PRIVACY_PERMITS}"
        )
    step_seconds = _read_step_seconds(settings, store)  # first, since a ledger cannot be removed
    ledger = Ledger(store, unit=CLIENT, epsilon=budget[0], delta=budget[1])
    return PrivatePolicy.from_policy(policy, ledger), step_seconds


def _validate_no_privacy(settings: Mapping[str, Any], policy: Policy, has_ledger: bool) -> None:
    if str(settings[_PRIVACY_KEY]).strip().lower() != "none":
        raise InputError(
            f'{_PRIVACY_KEY} is {settings[_PRIVACY_KEY]!r:.40}; expected "none". '
            f"For a budget, remove it and set {', '.join(_BUDGET_KEYS)} and {_STEP_SECONDS_KEY}"
        )
    conflicts = [key for key in (*_BUDGET_KEYS, _STEP_SECONDS_KEY) if key in settings]
    if policy.has_budget:
        conflicts.append("the PrivatePolicy of the adapter")
    if has_ledger:
        conflicts.append("the ledger in secagg-store")
    if conflicts:
        raise InputError(
            f'{_PRIVACY_KEY}="none" conflicts with {" and ".join(conflicts)}. Remove {_PRIVACY_KEY} to keep the budget'
        )


def _read_step_seconds(settings: Mapping[str, Any], ledger_store: Store) -> float:
    if _STEP_SECONDS_KEY not in settings:
        raise InputError(
            "a site with a budget replies at a fixed time, since the duration of training reveals its data. Add "
            f"`{_STEP_SECONDS_KEY}=60` to its settings, with several times the longest duration of the app's `train`"
        )
    step_seconds = validate_float(settings[_STEP_SECONDS_KEY], _STEP_SECONDS_KEY, 1e-6, MAX_STEP_SECONDS)
    validate_step_seconds(ledger_store, step_seconds, f"{_STEP_SECONDS_KEY}={{}}")
    return step_seconds
