"""The encoding of secagg fields in Flower's records, and of the Flower data that both sides hash or sign."""

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict

from secagg.crypto.primitives import encode_with_domain, sha256
from secagg.fl.adapters.host.interface import Envelope

RECORD_KEY = "secagg"
IDENTIFY_STEP = "introduce"  # the only step that is not a phase of a round
_MAX_CONFIG_RECORD_BYTES = 1 << 16


def pack_envelope(**fields: bytes) -> ArrayRecord | ConfigRecord:
    """Return `fields` as the kind of record that Flower transfers fastest at their size.

    Flower sends a ConfigRecord as one object, but copies it repeatedly. Each array takes two additional objects.
    """
    if sum(map(len, fields.values())) <= _MAX_CONFIG_RECORD_BYTES:
        return ConfigRecord({**fields})
    return ArrayRecord({name: Array("uint8", (len(data),), RECORD_KEY, data) for name, data in fields.items()})


def unpack_envelope(records: RecordDict, key: str = RECORD_KEY) -> Envelope:
    """Return the byte strings under `key`, ignoring values of other types."""
    record = records.get(key)
    if isinstance(record, ArrayRecord):
        return Envelope({name: array.data for name, array in record.items()})
    return Envelope({name: data for name, data in (record or {}).items() if isinstance(data, bytes)})


def get_category(message: Message) -> str:
    """Return the message type without its action: `train` for both `train` and `train.finetune`."""
    return message.metadata.message_type.partition(".")[0]


def encode_node_binding(context: Context, node_id: int) -> bytes:
    """Return the bytes that a site signs to bind its name to `node_id`, so that no other node can impersonate it."""
    return encode_with_domain("flower-node", context.run_id, node_id)


def encode_round_context(message: Message, context: Context) -> bytes:
    """Return an encoding of every input that the server gives the app. With the spec, it is the round's context.

    A site whose context differs from the announced one uploads nothing, so the server cannot isolate one site's
    update by sending it another model or config.
    """
    records = [
        (name, type(record).__name__, [(key, _summarize_value(value)) for key, value in record.items()])
        for name, record in message.content.items()
        if name != RECORD_KEY
    ]
    run_config = sorted(context.run_config.items())
    routing = (message.metadata.message_type, message.metadata.group_id)
    return encode_with_domain("flower-context", context.run_id, run_config, routing, records)


def _summarize_value(value: object) -> object:
    if isinstance(value, Array):
        return (value.dtype, value.shape, value.stype, sha256(value.data))
    return value
