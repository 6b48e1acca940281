"""The encoding of secagg's fields in NVFlare's messages."""

from nvflare.apis.dxo import DXO, DataKind
from nvflare.apis.shareable import Shareable

from secagg.fl.adapters.host.interface import Envelope

SECURE_TASK_HEADER = "secagg"  # marks a training task that a secure round follows
_FIELDS_KEY = "secagg"
_REFUSAL_FIELD = "refusal"


def create_refusal(reason: str) -> Envelope:
    """Return a reply that holds only `reason`, which must not depend on the site's data."""
    return Envelope({_REFUSAL_FIELD: reason.encode()})


def pack_envelope(fields: Envelope) -> Shareable:
    """Return a request or a reply of one phase."""
    return Shareable({_FIELDS_KEY: dict(fields)})


def pack_task_reply(fields: Envelope) -> Shareable:
    """Return the reply to a training task. `fields` replace the model, since FedAvg skips a reply without one."""
    return DXO(DataKind.APP_DEFINED, {_FIELDS_KEY: dict(fields)}).to_shareable()


def unpack_envelope(container: object) -> Envelope:
    """Return the byte strings in a message or in a task reply's parameters, ignoring values of other types."""
    fields = container.get(_FIELDS_KEY) if isinstance(container, dict) else None
    items = fields.items() if isinstance(fields, dict) else ()
    return Envelope({name: bytes(data) for name, data in items if isinstance(data, bytes | bytearray | memoryview)})


def unpack_reply(container: object) -> Envelope | str:
    """Return the fields of a site's reply, or the reason for its refusal."""
    fields = unpack_envelope(container)
    return fields[_REFUSAL_FIELD].decode(errors="replace") if _REFUSAL_FIELD in fields else fields
