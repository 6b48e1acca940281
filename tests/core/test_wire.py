"""The canonical wire format."""

import tracemalloc

import msgpack
import pytest

from secagg import MalformedMessage, wire
from secagg.protocol import messages

ROUND_ID = msgpack.packb(bytes(32))


@pytest.mark.parametrize(
    "record",
    [
        b"\x92" + ROUND_ID + b"\xc5\x00\x01a",  # a longer length than needed
        b"\xdc\x00\x02" + ROUND_ID + b"\xc4\x01a",
        b"\x92" + ROUND_ID + b"\xa1a",  # text for bytes
        b"\x92" + ROUND_ID + b"\xd4\x01a",  # an extension
        b"\x92" + ROUND_ID + b"\xc6\xff\xff\xff\xff",
        b"\x92\xc4\x01a\xc4\x01a",  # a short round_id
        b"\x93" + ROUND_ID + b"\xc4\x01a\x00",
        b"\x92" + ROUND_ID + b"\x91" * 1_000_000,
        b"\x92" + ROUND_ID + b"\xdd\x00\x10\x00\x00" + b"\x80" * 2**20,
        b"\x92" + ROUND_ID + msgpack.packb(bytes(wire.MAX_RECORD_BYTES)),
    ],
    ids=range(10),
)
def test_decode_rejects_non_canonical_encoding_with_bounded_memory(record):
    assert messages.decode(b"\x07\x92" + ROUND_ID + b"\xc4\x01a")[0] == messages.ConfirmRequest(bytes(32), b"a")
    data = b"\x07" + record
    tracemalloc.start()
    with pytest.raises(MalformedMessage):
        messages.decode(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 << 20
