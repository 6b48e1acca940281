"""What a site's ε does not cover, as `join` and `ledger` print it with ε."""

from dataclasses import asdict
from typing import Any

from secagg.dp.budget.overruns import read_overruns
from secagg.fl.client.unbudgeted import has_unbudgeted_upload
from secagg.protocol.store import Store


def describe_exclusions(store: Store) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the JSON fields and the text rows for the ledger in `store`. Both are empty if ε covers all uploads."""
    fields: dict[str, Any] = {}
    rows: dict[str, str] = {}
    overruns = read_overruns(store)
    if description := str(overruns):
        fields["overruns"] = asdict(overruns)
        rows["overruns"] = description
    if has_unbudgeted_upload(store):
        fields["has_unbudgeted_upload"] = True
        rows["earlier"] = "this site has also trained with `privacy: none`, which ε does not cover"
    return fields, rows
