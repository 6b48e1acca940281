"""The keys that one party keeps between one-message rounds (specs/protocol.md §11)."""

import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, Self

from secagg import wire
from secagg.crypto.primitives import KEY_BYTES, SIGNATURE_BYTES, Primitives, encode_with_domain
from secagg.errors import InputError, ProtocolViolation, StorageError
from secagg.lock import Lock
from secagg.protocol.rounds import PublicRound
from secagg.protocol.snapshots import append_checksum, strip_checksum
from secagg.validation import validate_type
from secagg.wire import Bytes32, Bytes64

SAVED_FORMAT_VERSION = 1
MAX_KEY_AGE = 4096  # in round numbers
MAX_KEY_SECONDS = 24 * 3600
RENEWAL_SECONDS = MAX_KEY_SECONDS // 2  # the server renews first, because a key that expires at a client aborts a round
_SIGNED_KEY = struct.Struct(f">{KEY_BYTES}sQQ{SIGNATURE_BYTES}s")
SIGNED_KEY_BYTES = _SIGNED_KEY.size
_MAX_SAVED_KEYS = 1 << 13  # keeps a saved session within the record limit; an omitted key is renewed


@dataclass(frozen=True, repr=False)
class SignedKey:
    """A session's public key. It serves `age` round numbers, starting at `drawn_round`."""

    public_key: Bytes32
    drawn_round: int
    age: int
    signature: Bytes64

    def __post_init__(self) -> None:
        if min(self.drawn_round, self.age) < 0:  # possible only in a saved session
            raise InputError(f"a session key has drawn_round={self.drawn_round} and age={self.age}")

    @classmethod
    def parse(cls, data: bytes) -> Self:
        return cls(*_SIGNED_KEY.unpack(data))

    def __bytes__(self) -> bytes:
        return _SIGNED_KEY.pack(self.public_key, self.drawn_round, self.age, self.signature)

    def build_statement(self, roster_digest: bytes, name: str) -> bytes:
        return encode_with_domain("session-key", roster_digest, name, self.public_key, self.drawn_round, self.age)

    def is_current(self, round_number: int) -> bool:
        return self.age <= MAX_KEY_AGE and self.drawn_round <= round_number < self.drawn_round + self.age

    def validate(self, public_round: PublicRound, owner_index: int, primitives: Primitives) -> None:
        """Raise `ProtocolViolation` unless the client `owner_index` signed this key, and it is current."""
        name = public_round.names[owner_index]
        statement = self.build_statement(public_round.roster.digest, name)
        if not primitives.verify(public_round.public_keys[owner_index], statement, self.signature):
            raise ProtocolViolation(f"the session key of {name!r} is not signed for this roster")
        if not self.is_current(public_round.number):
            raise ProtocolViolation(
                f"the session key of {name!r} is not current in round {public_round.number}: "
                f"it was drawn in round {self.drawn_round} with age {self.age} (maximum {MAX_KEY_AGE})"
            )


@dataclass(frozen=True, repr=False)
class OwnKey:
    """A client's session key under one roster. `drawn_time` is by the client's clock."""

    roster_digest: Bytes32
    signed_key: SignedKey
    secret: Bytes32
    drawn_time: float


@dataclass(frozen=True, repr=False)
class PeerKey:
    """A neighbour's verified session key, and the secret agreed with it."""

    signed_key: SignedKey
    shared_secret: Bytes32


class Keyring:
    """A client's side of a session."""

    def __init__(self) -> None:
        self.name = ""
        # One attribute, so that the peers' secrets are replaced atomically with the key that they were agreed with.
        self.keys: tuple[OwnKey, dict[str, PeerKey]] | None = None
        self.last_upload_rounds: dict[bytes, int] = {}  # by roster digest
        self.is_restored = False
        self._lock = Lock()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, is_restored=True)  # a copy made by `copy` or `pickle` can be stale too

    def bind(self, name: str) -> None:
        if self.name not in ("", name):
            raise InputError(f"the session belongs to {self.name!r}, not {name!r}: each client needs its own")
        self.name = name

    def validate_journal(self, roster_digest: bytes, journal_round: int) -> None:
        """Raise `StorageError` if this keyring is ahead of the journal, which then cannot detect a stale copy."""
        last_round = self.last_upload_rounds.get(roster_digest, 0)
        if self.keys and self.keys[0].roster_digest == roster_digest:
            last_round = max(last_round, self.keys[0].signed_key.drawn_round)
        if journal_round < last_round:
            raise StorageError(
                f"the restored session is at round {last_round}, but the journal is at round {journal_round}: "
                "restore a session only with the durable store that it was used with"
            )

    def validate_upload(self, public_round: PublicRound) -> None:
        last_round = self.last_upload_rounds.get(public_round.roster.digest, 0)
        if public_round.number <= last_round:
            raise ProtocolViolation(
                f"round {public_round.number} is not after round {last_round}, this session's last upload: a replay"
            )

    def record_upload(self, public_round: PublicRound) -> None:
        """Record the round number. A second upload would reuse the masks, and reveal the difference of two inputs."""
        with self._lock:
            self.validate_upload(public_round)
            self.last_upload_rounds[public_round.roster.digest] = public_round.number


@dataclass(repr=False)
class DirectoryEntry:
    """A client's key at the server. `delivered_keys` are the neighbours' keys that the client holds, by name."""

    roster_digest: bytes
    signed_key: SignedKey
    received_time: float
    delivered_keys: dict[str, SignedKey] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class _SavedSession:
    version: int
    name: str
    own_keys: tuple[OwnKey, ...]  # at most one
    peer_keys: tuple[tuple[str, PeerKey], ...]
    last_upload_rounds: tuple[tuple[bytes, int], ...]
    directory: tuple[tuple[str, bytes, SignedKey, float], ...]


class Session:
    """The keys that one party keeps between rounds with `ThreatModel(dropouts=0)`, which then take one message.

    Pass the same session to each `Server`, or to each `Client` of one identity. Other rounds ignore it. A client's
    session opens every upload made under its key, so protect it like the inputs.

    Args:
        clock: Returns the time in seconds, on a scale that every process that restores the session shares. A key is
            renewed after 12 hours, and never used after 24.
    """

    def __init__(self, *, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        self.keyring = Keyring()
        self.directory: dict[str, DirectoryEntry] = {}

    def forget(self, name: str) -> None:
        """At the server, discard a client's key, so that it advertises in its next round.

        Call it when a client may have restarted. Otherwise that client reports its missing key, and one round aborts.

        Args:
            name: The client's name. An unknown name is ignored.
        """
        self.directory.pop(name, None)

    def save(self) -> bytes:
        """Serialize the session, for a host that starts a process for each message.

        Returns:
            The state, for `restore`. A client's contains its secret key.
        """
        keyring = self.keyring
        keys = keyring.keys
        entries = list(self.directory.items())[-_MAX_SAVED_KEYS:]
        saved = _SavedSession(
            SAVED_FORMAT_VERSION,
            keyring.name,
            (keys[0],) if keys else (),
            tuple(keys[1].items())[-_MAX_SAVED_KEYS:] if keys else (),
            tuple(keyring.last_upload_rounds.items()),
            tuple((name, entry.roster_digest, entry.signed_key, entry.received_time) for name, entry in entries),
        )
        return append_checksum(wire.pack(saved))

    def restore(self, saved: bytes) -> Self:
        """Load a saved session. A client must use it with the same durable store, whose journal detects a stale copy.

        Args:
            saved: The result of `save`.

        Returns:
            This session.

        Raises:
            StorageError: `saved` is damaged or has another format.
        """
        description = "the saved session"
        session = wire.unpack_stored(
            _SavedSession, strip_checksum(saved, description), SAVED_FORMAT_VERSION, description
        )
        keyring = Keyring()
        keyring.name = session.name
        keyring.keys = (session.own_keys[0], dict(session.peer_keys)) if session.own_keys else None
        keyring.last_upload_rounds = dict(session.last_upload_rounds)
        keyring.is_restored = True
        self.keyring = keyring
        self.directory = {entry[0]: DirectoryEntry(*entry[1:]) for entry in session.directory}
        return self


def validate_session(session: object) -> None:
    validate_type(session, "session", (Session, NoneType), "a secagg.Session")
