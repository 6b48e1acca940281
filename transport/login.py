"""The login: a site proves its roster key by signing a fresh challenge and the server that it is connected to."""

from collections.abc import Container
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

from secagg.crypto.primitives import Primitives, encode_with_domain, sha256
from secagg.errors import MalformedMessage
from secagg.protocol.identity import Identity, Roster
from secagg.transport.limits import MIN_MESSAGE_BYTES
from secagg.wire import Bytes32, Bytes64

_CRYPTO = Primitives()


class LoginCloseCode(IntEnum):
    """The WebSocket close codes of a refused login."""

    UNKNOWN_KEY = 4001
    OTHER_SERVER = 4002
    OTHER_ROSTER = 4003
    ALREADY_CONNECTED = 4004

    def __str__(self) -> str:
        return {
            LoginCloseCode.UNKNOWN_KEY: "the name and key are not on the hub's roster, or the login is not fresh",
            LoginCloseCode.OTHER_SERVER: "the login used a relay, proxy or port that is not a listed front (--front)",
            LoginCloseCode.OTHER_ROSTER: "the site and the hub have different rosters",
            LoginCloseCode.ALREADY_CONNECTED: "a site with this name is already connected",
        }[self]


@dataclass(frozen=True)
class Challenge:
    nonce: Bytes32
    max_message_bytes: int

    def __post_init__(self) -> None:
        _validate_message_limit(self.max_message_bytes)


@dataclass(frozen=True)
class LoginRequest:
    name: str
    endpoint: Bytes32
    roster_digest: Bytes32
    max_message_bytes: int
    round_token: Annotated[bytes, 16]  # the round that the site is in
    context_received: int  # the number of bytes of that round's context that it has

    def __post_init__(self) -> None:
        _validate_message_limit(self.max_message_bytes)
        if self.context_received < 0:
            raise MalformedMessage(f"context_received is {self.context_received}; it must not be negative")


@dataclass(frozen=True)
class Login:
    request: LoginRequest
    signature: Bytes64

    @classmethod
    def sign_challenge(cls, identity: Identity, challenge: Challenge, request: LoginRequest) -> Login:
        return cls(request, _CRYPTO.sign(identity.secret, encode_with_domain("login", challenge, request)))

    def find_close_code(
        self, challenge: Challenge, roster: Roster, endpoints: Container[bytes]
    ) -> LoginCloseCode | None:
        """Return the close code that rejects this login, or None if it is valid.

        Precondition: `challenge` was generated for this connection alone. Postcondition: None means that the holder of
        the named roster key signed `challenge` while connected to one of `endpoints` (specs/transport.md, "Login").
        """
        request = self.request
        is_member = self.request.name in roster
        # An unknown name costs one signature check too, so that the duration does not reveal the roster's names.
        key = roster.public_key(request.name) if is_member else roster.public_keys[0]
        if not (_CRYPTO.verify(key, encode_with_domain("login", challenge, request), self.signature) and is_member):
            return LoginCloseCode.UNKNOWN_KEY
        if request.endpoint not in endpoints:
            return LoginCloseCode.OTHER_SERVER
        return LoginCloseCode.OTHER_ROSTER if request.roster_digest != roster.digest else None


def compute_endpoint_digest(certificate_or_port: bytes | int) -> bytes:
    """Identify a server by its DER certificate, or without TLS by its loopback port."""
    return sha256(encode_with_domain("endpoint", certificate_or_port))


def _validate_message_limit(size: int) -> None:
    if size < MIN_MESSAGE_BYTES:
        raise MalformedMessage(f"max_message_bytes is {size}; the minimum is {MIN_MESSAGE_BYTES}")
