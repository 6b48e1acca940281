"""The keys, the audit log and the store that a site's settings refer to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from secagg.dp import Guarantee, Ledger, SqliteStore
from secagg.errors import InputError, StorageError
from secagg.fl.audit.log import AuditLog
from secagg.fl.audit.schema import EntryKind
from secagg.fl.cli.connection_errors import explain_site_errors
from secagg.fl.cli.site_lock import lock_site
from secagg.fl.config.site import SiteSettings
from secagg.fl.keyfiles import load_and_archive_roster, load_identity
from secagg.fl.storage.output import AUDIT_LOG_FILE_NAME
from secagg.protocol.identity import Identity, Roster
from secagg.protocol.journal import Journal
from secagg.transport import Limits, client_tls


@dataclass(frozen=True, repr=False)
class SiteResources:
    """A site's open resources. `connection_options` holds keyword arguments for `participate`."""

    identity: Identity
    roster: Roster
    log: AuditLog
    store: SqliteStore
    connection_options: dict[str, Any]

    @classmethod
    @contextmanager
    def open(cls, settings: SiteSettings) -> Iterator[SiteResources]:
        """Open the files that `settings` refers to. The audit log stays locked until the context exits.

        Postcondition: the store has every charge and round that the audit log records, so restoring an old state file
        alone can neither reset the budget nor allow a replay (specs/privacy.md, section 6).

        Raises:
            InputError: A file is invalid, or the policy does not state its privacy or conflicts with the store.
            StorageError: Another process runs this site, the log is locked, or the store is older than the log.
        """
        settings.policy.require_privacy_statement()
        identity = load_identity(settings.identity)
        roster = load_and_archive_roster(settings.roster)
        if identity.name not in roster:
            raise InputError(f"{identity.name!r} is not on the roster {settings.roster}")
        if roster.public_key(identity.name) != identity.public_key:
            raise InputError(
                f"{settings.roster} has another key for {identity.name!r} than {settings.identity}: set site.identity "
                "to the matching key file, or run `secagg roster accept` on the roster that has this key"
            )
        limits = Limits(**settings.limits.model_dump(), ping_seconds=settings.limits.silence_seconds / 4)
        connection_options = {
            "tls": client_tls(settings.ca) if settings.ca else None,
            "proxy": settings.proxy,
            "limits": limits,
        }
        store = SqliteStore(settings.state)
        with (
            lock_site(store.path, roster, identity.name, settings.output),
            AuditLog(settings.output / AUDIT_LOG_FILE_NAME, roster, identity, retained_kinds=[EntryKind.CHARGE]) as log,
        ):
            logged_charge_count = log.retained_entries[-1]["rounds"] if log.retained_entries else 0
            log.retained_entries.clear()
            account = Ledger.read(store)
            stored_charge_count = account.rounds if account else 0
            if stored_charge_count < logged_charge_count:
                raise StorageError(
                    f"{settings.state} holds {stored_charge_count} charges, and {log.path} shows "
                    f"{logged_charge_count}: restore the newest state file. Another data set with its own budget also "
                    "needs its own output directory"
                )
            if Journal(store, roster, identity.name).get_last_round() < log.last_announced_round:
                raise StorageError(
                    f"{settings.state} has forgotten rounds that {log.path} shows, so they could be replayed: restore "
                    "the newest state file, or use a new output directory"
                )
            settings.policy.validate_store(store)
            with explain_site_errors(settings.ca):
                yield cls(identity, roster, log, store, connection_options)

    @property
    def spent(self) -> Guarantee | None:
        """The privacy loss in the site's ledger, or None if it has no ledger."""
        account = Ledger.read(self.store)
        return account.spent if account else None
