"""The stored format of an audit log: the kinds of entry and their keys.

Each line is a JSON object with `kind`, `time`, the keys of its kind, `hash` and `signature`, in that order. `AuditLog`
rejects any other key, so renaming a Python field cannot silently change what is stored.
"""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

FORMAT = "secagg-audit"
FORMAT_VERSION = 2  # version 1 has a subset of its keys

KIND_KEY = "kind"
TIME_KEY = "time"
HASH_KEY = "hash"  # covers the preceding keys and the hash of the previous entry
SIGNATURE_KEY = "signature"  # a site's signature of the hash; null in a coordinator's log


class EntryKind(StrEnum):
    START = "start"  # a process opened the log
    ANNOUNCEMENT = "announcement"  # a secure round began
    MODEL = "model"  # a site received this model in a secure round; a coordinator's digest changed outside a round
    PLAINTEXT = "plaintext"  # a site trained on this model in a plaintext round
    CHARGE = "charge"  # privacy budget was spent
    SURVIVORS = "survivors"  # the survivors of a secure round, with their certificate
    ROUND = "round"  # a coordinator completed or aborted a training round
    SUM = "sum"  # a coordinator saved the result of `secagg sum`
    END = "end"  # a process finished, stopped or failed


# The keys that each kind may have. A key is absent where it does not apply to the party.
ENTRY_KEYS: dict[str, frozenset[str]] = {
    EntryKind.START: frozenset({"format", "version", "site", "roster", "run_id", "secure", "rounds", "model"}),
    EntryKind.ANNOUNCEMENT: frozenset(
        {"round_id", "number", "cohort", "encoding", "context", "message", "has_certificate", "evaluated_model"}
    ),
    EntryKind.MODEL: frozenset({"round_id", "model"}),
    EntryKind.PLAINTEXT: frozenset({"model"}),
    EntryKind.CHARGE: frozenset({"round_id", "rounds", "number", "sites", "epsilon", "delta"}),
    EntryKind.SURVIVORS: frozenset({"round_id", "sharers", "survivors", "signers", "signatures"}),
    EntryKind.ROUND: frozenset({"record"}),
    EntryKind.SUM: frozenset({"number", "included", "digest"}),
    EntryKind.END: frozenset({"outcome", "model", "sent_model"}),
}

# The keys of the `record` in a "round" entry and in a checkpoint, in order. Each is also the name of a field.
ROUND_RECORD_KEYS = (
    "round",
    "number",
    "cohort",
    "included",
    "missing",
    "aborted",
    "seconds",
    "phase_seconds",
    "bytes_in",
    "bytes_out",
    "error_bound",
    "training_loss",
    "loss",
    "accuracy",
    "epsilon",
    "model_digest",
    "clip_norm",
    "metrics",
    "site_metrics",
    "evaluation_number",
)


def validate_entry_keys(kind: str, fields: Mapping[str, Any]) -> None:
    """Raise `ValueError` if `kind` or a key of `fields` is not in the schema. That is a bug in the caller."""
    unknown_keys = fields.keys() - ENTRY_KEYS[EntryKind(kind)]
    if kind == EntryKind.ROUND and "record" in fields:
        unknown_keys |= fields["record"].keys() - ROUND_RECORD_KEYS
    if unknown_keys:
        raise ValueError(f"the audit log schema has no keys {sorted(unknown_keys)} in an entry of kind '{kind}'")
