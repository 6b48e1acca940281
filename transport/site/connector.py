"""Connects a site to the hub over a connection that meets the TLS rules, and logs in."""

import asyncio
import ssl
from collections.abc import Callable

from secagg import wire
from secagg.errors import InputError
from secagg.protocol.identity import Identity, Roster
from secagg.transport.frames import Frame
from secagg.transport.limits import Limits
from secagg.transport.login import Challenge, Login, LoginRequest, compute_endpoint_digest
from secagg.transport.tls import client_tls, is_loopback
from secagg.transport.websocket.client import ClientConnection, WebSocketClient
from secagg.validation import validate_type


class Connector:
    """Validates the arguments of `participate` that define the connection, and raises `InputError` for invalid ones."""

    def __init__(
        self,
        url: str,
        identity: Identity,
        roster: Roster,
        tls: ssl.SSLContext | None,
        proxy: str | None,
        limits: Limits,
    ) -> None:
        if roster.public_key(identity.name) != identity.public_key:
            raise InputError(f"the roster has another key for {identity.name!r}")
        validate_type(tls, "tls", ssl.SSLContext | None, "a context from client_tls(ca)")
        self._client = WebSocketClient(url, proxy, limits)
        if self._client.is_secure:
            tls = tls or client_tls()
            if tls.verify_mode != ssl.CERT_REQUIRED or not tls.check_hostname:
                raise InputError("tls must verify the hub's certificate and name, as a context from client_tls does")
        elif tls or proxy or not is_loopback(self._client.host):
            raise InputError("plain ws:// is only for loopback, with no proxy and no TLS settings: use wss://")
        self.address = self._client.address
        self._identity = identity
        self._roster = roster
        self._tls = tls
        self._limits = limits

    async def connect(self) -> ClientConnection:
        """Open a connection. An `OSError` may be transient; any other error is permanent."""
        return await self._client.connect(self._tls)

    async def log_in(
        self, connection: ClientConnection, round_token: bytes, context_received: int, on_frame: Callable[[Frame], None]
    ) -> None:
        """Sign the hub's challenge. The hub then sends WELCOME, or closes with a `LoginCloseCode`.

        Raises:
            TimeoutError: No challenge arrived within `login_seconds`.
        """
        async with asyncio.timeout(self._limits.login_seconds):
            message = await connection.receive_first_message()
        if message is None:
            return
        challenge = wire.unpack(Challenge, message)
        if not connection.is_open:
            return
        connection.apply_peer_limit(challenge.max_message_bytes)
        endpoint: bytes | int = self._client.port
        if self._tls:
            endpoint = connection.transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
        request = LoginRequest(
            name=self._identity.name,
            endpoint=compute_endpoint_digest(endpoint),
            roster_digest=self._roster.digest,
            max_message_bytes=self._limits.max_message_bytes,
            round_token=round_token,
            context_received=context_received,
        )
        connection.on_frame = on_frame
        connection.send_message(wire.pack(Login.sign_challenge(self._identity, challenge, request)))
