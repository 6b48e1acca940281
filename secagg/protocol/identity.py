"""A client's long-term signing key, and the roster of all clients' public keys."""

import os
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from nacl.signing import SigningKey

from secagg.crypto.primitives import KEY_BYTES, Entropy, encode_with_domain, sha256
from secagg.errors import InputError
from secagg.planning.plans import MAX_ROSTER
from secagg.validation import validate_type

MAX_NAME_LENGTH = 64


def _validate_entry(name: str, key: bytes) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        raise InputError(
            f"a name must be 1 to {MAX_NAME_LENGTH} printable characters with no outer space, not {name!r:.80}"
        )
    if not isinstance(key, bytes) or len(key) != KEY_BYTES:
        raise InputError(f"the key of {name!r} is not {KEY_BYTES} bytes")


@dataclass(frozen=True)
class Identity:
    """A client's name and long-term signing key.

    Attributes:
        name: 1 to 64 printable characters, without leading or trailing whitespace.
        secret: The 32-byte seed of the Ed25519 key.
    """

    name: str
    secret: bytes = field(repr=False)

    def __post_init__(self) -> None:
        _validate_entry(self.name, self.secret)

    @classmethod
    def generate(cls, name: str, entropy: Entropy = os.urandom) -> Self:
        """Create an identity with a new key.

        Args:
            name: The client's name.
            entropy: The source of random bytes.

        Returns:
            The identity.
        """
        return cls(name, entropy(KEY_BYTES))

    @cached_property
    def public_key(self) -> bytes:
        """The 32-byte Ed25519 public key."""
        return bytes(SigningKey(self.secret).verify_key)


class Roster:
    """The clients that may participate. Clients obtain it out of band, never from the server.

    Args:
        public_keys: Maps each name to its Ed25519 public key.

    Attributes:
        names: The names, sorted.
        public_keys: The keys, in the order of `names`.
        digest: The SHA-256 digest that identifies this roster.

    Raises:
        InputError: A name or key is invalid, two names share a key, or there are too many clients.
    """

    def __init__(self, public_keys: Mapping[str, bytes]) -> None:
        validate_type(public_keys, "public_keys", Mapping, "a mapping of names to keys (see also Roster.of)")
        if len(public_keys) > MAX_ROSTER:
            raise InputError(f"a roster holds at most {MAX_ROSTER} clients, not {len(public_keys)}")
        names_by_key: dict[bytes, str] = {}
        for name, key in public_keys.items():
            _validate_entry(name, key)
            if names_by_key.setdefault(key, name) != name:
                raise InputError(f"{names_by_key[key]!r} and {name!r} have the same key")
        self.names = tuple(sorted(public_keys))
        self.public_keys = tuple(public_keys[name] for name in self.names)
        self.digest = sha256(encode_with_domain("roster", self.names, self.public_keys))

    @classmethod
    def of(cls, identities: Iterable[Identity]) -> Self:
        """Create a roster from identities that are all available locally, as in a simulation.

        Args:
            identities: The clients.

        Returns:
            The roster.

        Raises:
            InputError: An item is not an `Identity`, or a name or key occurs twice.
        """
        public_keys: dict[str, bytes] = {}
        for identity in identities:
            validate_type(identity, "each identity", Identity, "a secagg.Identity")
            if identity.name in public_keys:
                raise InputError(f"the name {identity.name!r} is used twice")
            public_keys[identity.name] = identity.public_key
        return cls(public_keys)

    def index(self, name: str) -> int:
        """Look up a client's index.

        Args:
            name: The client's name.

        Returns:
            The index of `name` in `names`.

        Raises:
            InputError: `name` is not on the roster.
        """
        if name not in self:
            raise InputError(f"{name!r:.80} is not on the roster")
        return bisect_left(self.names, name)

    def public_key(self, name: str) -> bytes:
        """Look up a client's public key.

        Args:
            name: The client's name.

        Returns:
            The 32-byte Ed25519 public key.

        Raises:
            InputError: `name` is not on the roster.
        """
        return self.public_keys[self.index(name)]

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str):
            return False
        index = bisect_left(self.names, name)
        return self.names[index : index + 1] == (name,)

    def __len__(self) -> int:
        return len(self.names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Roster) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Roster({len(self)} clients, digest {self.digest.hex()[:16]})"
