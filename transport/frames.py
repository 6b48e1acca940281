"""The frames of specs/transport.md. Each is one WebSocket message that holds one chunk of a body."""

import io
import math
import struct
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from secagg.errors import MalformedMessage, PolicyViolation
from secagg.pages import prefer_huge_pages
from secagg.protocol.messages import Buffer

HEADER = struct.Struct(">B16sBQQ")
NO_ROUND_TOKEN = bytes(16)
MIN_CHUNK_BYTES = 1 << 10
_MILLISECONDS = struct.Struct(">I")
_MAX_SECONDS = 4_000_000
_MAX_ALLOCATION_FACTOR = 32


class Kind(IntEnum):
    # From the hub
    WELCOME = 1
    REQUEST = 2
    CONTEXT = 3
    PROCEED = 4
    END = 5
    FINISH = 6
    DEADLINE = 11
    PROBE = 12
    # From a site
    REPLY = 7
    OFFER = 8
    REFUSAL = 9
    BUSY = 10
    READY = 13


class Frame(NamedTuple):
    kind: int
    round_token: bytes = NO_ROUND_TOKEN  # identifies one run of one round
    step: int = 0  # the number of earlier requests to this site in the round
    size: int = 0  # of the whole body
    offset: int = 0
    chunk: Buffer = b""

    def __repr__(self) -> str:
        return f"Frame(kind={self.kind}, step={self.step}, size={self.size}, offset={self.offset})"

    @property
    def is_last(self) -> bool:
        return self.offset + len(self.chunk) == self.size

    def encode(self) -> bytes:
        return HEADER.pack(*self[:-1]) + self.chunk

    @classmethod
    def decode(cls, message: Buffer) -> Frame:
        if len(message) < HEADER.size:
            raise MalformedMessage(f"a frame of {len(message)} bytes is shorter than its header")
        kind, round_token, step, size, offset = HEADER.unpack_from(message)
        frame = cls(kind, round_token, step, size, offset, memoryview(message)[HEADER.size :])
        if offset + len(frame.chunk) > size:
            raise MalformedMessage(f"the chunk at offset {offset} exceeds the body size of {size} bytes")
        if len(frame.chunk) < MIN_CHUNK_BYTES and not frame.is_last and kind not in (Kind.OFFER, Kind.PROCEED):
            raise MalformedMessage(f"a non-final chunk has {len(frame.chunk)} bytes; the minimum is {MIN_CHUNK_BYTES}")
        return frame


def pack_milliseconds(seconds: float) -> bytes:
    """Return the body of a BUSY or DEADLINE frame."""
    return _MILLISECONDS.pack(math.ceil(min(max(seconds, 0), _MAX_SECONDS) * 1000))


def unpack_milliseconds(body: Buffer) -> float:
    """Return the seconds in the body of a BUSY or DEADLINE frame, or raise `MalformedMessage`."""
    if len(body) != _MILLISECONDS.size:
        raise MalformedMessage(f"a duration has {len(body)} bytes; expected {_MILLISECONDS.size}")
    return float(_MILLISECONDS.unpack(body)[0] / 1000)


class DownloadBuffer:
    """A body from the hub. It never allocates more than `_MAX_ALLOCATION_FACTOR` times the bytes that arrived."""

    def __init__(self, limit_name: str, limit: int) -> None:
        self._limit_name = limit_name
        self._limit = limit
        self._stream = io.BytesIO()
        self._size = 0
        self.received_bytes = 0

    def add(self, frame: Frame) -> bytes | None:
        """Append the chunk of `frame`, and return the body if it is now complete."""
        if frame.size > self._limit:
            raise PolicyViolation(f"the hub sends {frame.size} bytes; {self._limit_name} is {self._limit}")
        if frame.offset == 0:
            self._stream = io.BytesIO()
            self._size = frame.size
            self.received_bytes = 0
        if (frame.size, frame.offset) != (self._size, self.received_bytes):
            raise MalformedMessage(f"the chunk at offset {frame.offset} is out of order")
        end = frame.offset + len(frame.chunk)
        if frame.offset < self._size / _MAX_ALLOCATION_FACTOR <= end < self._size:
            self._allocate_body()
        self.received_bytes += self._stream.write(frame.chunk)
        if not frame.is_last:
            return None
        stream = self._stream
        self._stream = io.BytesIO()
        return stream.getvalue()  # returns the stream's buffer without a copy

    def _allocate_body(self) -> None:
        """Replace the growing buffer by one of the final size, which costs far fewer page faults."""
        stream = io.BytesIO(bytes(self._size))
        prefer_huge_pages(np.frombuffer(stream.getbuffer(), np.uint8))
        stream.write(self._stream.getbuffer())
        self._stream = stream
