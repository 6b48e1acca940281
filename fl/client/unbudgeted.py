"""A site's durable record that it has uploaded without a budget. `secagg ledger` reads it without the trainer."""

from secagg import wire
from secagg.protocol.store import Store

FORMAT_VERSION = 1
UNBUDGETED_KEY = "unbudgeted-upload"  # holds the format version


def record_unbudgeted_upload(store: Store) -> None:
    store.update(UNBUDGETED_KEY, lambda _: wire.pack((FORMAT_VERSION,)))


def has_unbudgeted_upload(store: Store) -> bool:
    """Return whether the site has trained under `privacy: none`, which a ledger that it opens later does not cover."""
    return store.read(UNBUDGETED_KEY) is not None
