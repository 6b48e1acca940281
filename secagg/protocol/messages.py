"""The messages of a round, and their framing: a tag byte, a record, and for an upload its raw vector."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, ClassVar

import numpy as np

from secagg import wire
from secagg.crypto.masks import Lanes
from secagg.crypto.shamir import SHARE_BYTES
from secagg.errors import MalformedMessage
from secagg.pages import prefer_huge_pages
from secagg.planning.plans import Plan
from secagg.wire import Bytes32, Bytes64

PROTOCOL_VERSION = 2
SHARE_DIGEST_BYTES = 16
MISSING_SHARE = b"\xff" * SHARE_BYTES  # not a field element
Buffer = bytes | bytearray | memoryview


class Phase(StrEnum):
    """The phase that a state machine is in. The first five run in order; `DONE` and `FAILED` are final.

    A one-message round has only `UPLOAD`, after `ADVERTISE` for the clients whose session keys the server lacks.
    """

    ADVERTISE = "advertise"
    SHARE = "share"
    UPLOAD = "upload"
    CONFIRM = "confirm"
    UNMASK = "unmask"
    DONE = "done"
    FAILED = "failed"


PHASES = tuple(Phase)[:5]


@dataclass(frozen=True)
class Announcement:
    phase: ClassVar[Phase] = Phase.ADVERTISE
    version: int
    roster_digest: Bytes32
    round_number: int
    cohort: bytes  # a bitmap over the roster; every other bitmap is over the cohort
    plan: Plan
    encoding_kind: str
    encoding: bytes
    bits: int
    length: int
    context_digest: Bytes32


@dataclass(frozen=True, repr=False)
class InRound:
    """The base class of every message that names its round by its id."""

    phase: ClassVar[Phase]
    round_id: Bytes32


@dataclass(frozen=True, repr=False)
class Keys(InRound):
    phase = Phase.ADVERTISE
    keys: Bytes64  # the channel key, then the mask key
    signature: Bytes64


@dataclass(frozen=True, repr=False)
class ShareRequest(InRound):
    phase = Phase.SHARE
    advertisers: bytes  # U1
    signed_keys: bytes  # of each neighbour in U1


@dataclass(frozen=True, repr=False)
class KeyShares(InRound):
    phase = Phase.SHARE
    sealed: bytes  # for each neighbour in U1
    digests: bytes  # of those shares


@dataclass(frozen=True, repr=False)
class UploadRequest(InRound):
    phase = Phase.UPLOAD
    sharers: bytes  # U2
    sealed: bytes  # a mask-key share from each neighbour in U2


@dataclass(frozen=True, repr=False)
class Upload(InRound):
    phase = Phase.UPLOAD
    commitment: Bytes32
    sealed: bytes  # a self-seed share for each neighbour in U2
    digests: bytes  # of those shares, then of the client's own


@dataclass(frozen=True, repr=False)
class ConfirmRequest(InRound):
    phase = Phase.CONFIRM
    uploaders: bytes  # U3


@dataclass(frozen=True, repr=False)
class Confirmation(InRound):
    phase = Phase.CONFIRM
    signature: Bytes64


@dataclass(frozen=True, repr=False)
class UnmaskRequest(InRound):
    phase = Phase.UNMASK
    uploaders: bytes  # U3
    signers: bytes
    signatures: bytes  # of each signer
    sealed: bytes  # a self-seed share from each neighbour in U3


@dataclass(frozen=True, repr=False)
class Unmasking(InRound):
    phase = Phase.UNMASK
    shares: bytes  # one for each neighbour in U2, then that of the client's own self seed


@dataclass(frozen=True, repr=False)
class SessionRequest:
    phase: ClassVar[Phase] = Phase.UPLOAD
    announcement: bytes  # the encoded message
    keys_digest: Bytes32
    owners: bytes  # the neighbours whose keys the client has not used yet
    signed_keys: bytes  # of each owner


@dataclass(frozen=True, repr=False)
class SessionUpload(InRound):
    phase = Phase.UPLOAD
    keys_digest: Bytes32


@dataclass(frozen=True, repr=False)
class SessionKey(InRound):
    phase = Phase.ADVERTISE
    signed_key: Annotated[bytes, 112]


@dataclass(frozen=True, repr=False)
class KeyMissing(InRound):
    phase = Phase.UPLOAD


Message = Announcement | SessionRequest | InRound
MESSAGE_TYPES: dict[int, type[Message]] = {  # by tag: requests are odd and replies even
    1: Announcement,
    2: Keys,
    3: ShareRequest,
    4: KeyShares,
    5: UploadRequest,
    6: Upload,
    7: ConfirmRequest,
    8: Confirmation,
    9: UnmaskRequest,
    10: Unmasking,
    11: SessionRequest,
    12: SessionUpload,
    14: SessionKey,
    16: KeyMissing,
}
TAGS = {message_type: bytes([tag]) for tag, message_type in MESSAGE_TYPES.items()}
_UPLOAD_TYPES = (Upload, SessionUpload)
_UPLOAD_PREFIX_BYTES = 5  # the tag, and the length of the record
_ALIGNMENT = 8


def encode(message: Message) -> bytes:
    """Encode `message`. For an upload, return only the header that precedes the vector."""
    tag = TAGS[type(message)]
    record = wire.pack(message)
    if not isinstance(message, _UPLOAD_TYPES):
        return tag + record
    return tag + len(record).to_bytes(4) + record + bytes(-(_UPLOAD_PREFIX_BYTES + len(record)) % _ALIGNMENT)


def encode_upload(upload: Upload | SessionUpload, dtype: str, length: int, fill: Callable[[Lanes], None]) -> bytes:
    """Encode an upload whose vector `fill` writes in place, so that the largest object of a round is never copied."""
    header = encode(upload)
    stream = io.BytesIO(bytes(len(header) + length * np.dtype(dtype).itemsize))
    stream.write(header)
    vector = np.frombuffer(stream.getbuffer(), dtype, offset=len(header))
    prefer_huge_pages(vector)
    fill(vector)
    del vector
    return stream.getvalue()  # returns the stream's buffer without copying, since no view remains


def decode(data: Buffer) -> tuple[Message, memoryview]:
    """Return the message in `data` and its vector, which is empty except for an upload."""
    view = memoryview(data).cast("B")
    if not view or view[0] not in MESSAGE_TYPES:
        raise MalformedMessage("the message has no known tag")
    message_type = MESSAGE_TYPES[view[0]]
    if message_type not in _UPLOAD_TYPES:
        return wire.unpack(message_type, view[1:]), view[:0]
    record_bytes = int.from_bytes(view[1:_UPLOAD_PREFIX_BYTES])
    upload = wire.unpack(message_type, view[_UPLOAD_PREFIX_BYTES : _UPLOAD_PREFIX_BYTES + record_bytes])
    header = encode(upload)
    if view[: len(header)] != header:
        raise MalformedMessage("the upload's length or padding is wrong")
    return upload, view[len(header) :]


def read_announcement(request: Buffer) -> Announcement:
    """Return the announcement in a round's first request, which is an `Announcement` or a `SessionRequest`."""
    message = decode(request)[0]
    return decode_announcement(message.announcement if isinstance(message, SessionRequest) else request)


def decode_announcement(data: Buffer) -> Announcement:
    if data[:1] != TAGS[Announcement]:
        raise MalformedMessage("the message is not an announcement")
    return wire.unpack(Announcement, memoryview(data)[1:])
