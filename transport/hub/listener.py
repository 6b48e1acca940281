"""Accepts the hub's connections, limits those that have not logged in, and verifies logins."""

import asyncio
import os
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path

from secagg import wire
from secagg.errors import InputError, ProtocolViolation
from secagg.protocol.identity import Roster
from secagg.transport.descriptors import reserve_file_descriptors
from secagg.transport.errors import TransportError
from secagg.transport.events import OnEvent, Rejected
from secagg.transport.limits import Limits
from secagg.transport.login import Challenge, Login, LoginCloseCode, LoginRequest, compute_endpoint_digest
from secagg.transport.options import Pages
from secagg.transport.tls import File, get_server_certificate, is_loopback
from secagg.transport.websocket.messages import LOGGER
from secagg.transport.websocket.server import ServerConnection
from secagg.validation import validate_int

MAX_ANONYMOUS_BYTES = 1 << 14
ACCEPT_RETRY_SECONDS = 0.5
# Each connection buffers up to a frame, so a hub with a large roster asks for shorter ones.
LARGE_ROSTER_SIZE = 32
LARGE_ROSTER_FRAME_BYTES = 62 << 10


class HubConnection(ServerConnection):
    """Reports each change of its state to `listener`."""

    login_request: LoginRequest  # set by a valid login

    def __init__(self, listener: Listener, tls: ssl.SSLContext | None, pages: Pages) -> None:
        super().__init__(listener.limits, tls, pages)
        self._listener = listener

    @property
    def site_name(self) -> str:
        return self.login_request.name

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._listener.add_anonymous(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._listener.remove_anonymous(self)

    def _receive_plaintext(self, data: bytes | memoryview) -> None:
        if not self.on_frame and self.bytes_received + len(data) > MAX_ANONYMOUS_BYTES:
            self.abort(ProtocolViolation(f"more than {MAX_ANONYMOUS_BYTES} bytes before logging in"))
        super()._receive_plaintext(data)

    def abort(self, error: Exception) -> None:
        super().abort(error)
        self._listener.remove_anonymous(self)

    def _handle_open(self) -> None:
        self._listener.start_login(self)


class Listener:
    """`serve_site` is awaited for each connection that logs in, and returns when that connection has closed.

    Attributes:
        connections: The connection of each site that is logged in. `serve_site` maintains it.
    """

    def __init__(
        self,
        roster: Roster,
        limits: Limits,
        pages: Pages,
        serve_site: Callable[[HubConnection], Awaitable[None]],
        emit_event: OnEvent,
    ) -> None:
        self.limits = limits
        self.connections: dict[str, HubConnection] = {}
        self._roster = roster
        self._pages = pages
        self._serve_site = serve_site
        self._emit_event = emit_event
        self._max_anonymous = limits.max_anonymous + len(roster)
        self._max_frame_bytes = limits.max_message_bytes
        if len(roster) >= LARGE_ROSTER_SIZE:
            self._max_frame_bytes = min(self._max_frame_bytes, LARGE_ROSTER_FRAME_BYTES)
        self._accept_tasks: dict[socket.socket, asyncio.Task[None]] = {}
        self._anonymous: dict[HubConnection, tuple[str, asyncio.TimerHandle]] = {}  # to the address and login timer
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False

    async def open(self, host: str, port: int, tls: ssl.SSLContext | None, fronts: Iterable[int | File]) -> int:
        """Start listening, and return the port."""
        if tls is None and not is_loopback(host):
            raise InputError(f"without TLS the hub listens on loopback only, not on {host!r}: configure a certificate")
        self._endpoints = {
            compute_endpoint_digest(front if isinstance(front, int) else _read_certificate(front)) for front in fronts
        }
        certificate = get_server_certificate(tls) if tls else None
        site_count = len(self._roster)
        self._descriptor_count = reserve_file_descriptors(  # a site has a second one while its upload is in a file
            site_count, f"a hub for {site_count} sites", 2 * site_count + self._max_anonymous
        )
        self._is_closed = False
        try:
            server = await asyncio.get_running_loop().create_server(
                asyncio.Protocol,
                "127.0.0.1" if host == "localhost" else host,  # two addresses would get two different free ports
                validate_int(port, "port", maximum=65535),
                start_serving=False,  # it only resolves `host` and binds
            )
            with closing(server):
                for bound_socket in server.sockets:
                    server_socket = bound_socket.dup()
                    self._accept_tasks[server_socket] = asyncio.create_task(
                        self._accept_connections(server_socket, tls)
                    )
                    server_socket.setblocking(False)
                    server_socket.listen(self._max_anonymous)
                port = int(server.sockets[0].getsockname()[1])
        except OSError as error:
            await self.close()
            raise TransportError(f"cannot listen on {host} port {port}: {error}") from None
        self._endpoints.add(compute_endpoint_digest(certificate or port))
        return port

    async def close(self) -> None:
        self._is_closed = True
        for task in self._accept_tasks.values():
            task.cancel()
        for connection in [*self._anonymous, *self.connections.values()]:
            connection.abort(ConnectionError("the hub is closing"))
        try:
            if tasks := [*self._accept_tasks.values(), *self._tasks]:
                await asyncio.wait(tasks)
        finally:
            while self._accept_tasks:
                self._accept_tasks.popitem()[0].close()

    def add_anonymous(self, connection: HubConnection) -> None:
        if self._is_closed:  # it was accepted just before `close`
            connection.abort(ConnectionError("the hub is closing"))
            return
        error = TimeoutError(f"no login within {self.limits.login_seconds:g} s")
        timer = connection.loop.call_later(self.limits.login_seconds, connection.abort, error)
        peer = connection.transport.get_extra_info("peername")
        self._anonymous[connection] = (peer[0] if peer else "unknown", timer)
        # Abort the oldest connection, not the newest, or else idle connections could block every login.
        max_count = min(self._max_anonymous, max(self._descriptor_count - len(self.connections), 1))
        if len(self._anonymous) > max_count:
            oldest = next(iter(self._anonymous))
            oldest.abort(ConnectionError(f"more than {max_count} connections have not logged in"))

    def remove_anonymous(self, connection: HubConnection) -> None:
        """Stop tracking `connection`, and report it as rejected if it failed."""
        if connection not in self._anonymous:
            return
        address, timer = self._anonymous.pop(connection)
        timer.cancel()
        if connection.error:
            self._emit_event(Rejected(address, connection.close_cause))
        elif connection.handshake_failure:
            self._emit_event(Rejected(address, connection.handshake_failure))

    def start_login(self, connection: HubConnection) -> None:
        task = connection.loop.create_task(self._serve_connection(connection))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)

    async def _accept_connections(self, server_socket: socket.socket, tls: ssl.SSLContext | None) -> None:
        """asyncio's own server would log a traceback and start a timer for each backlog slot on EMFILE."""
        loop = asyncio.get_running_loop()
        previous_errno = None
        while True:
            try:
                peer_socket, _ = await loop.sock_accept(server_socket)
            except ConnectionError:  # the peer has left already
                continue
            except OSError as error:
                if error.errno != previous_errno:
                    LOGGER.warning("the hub cannot accept a connection, and keeps retrying: %s", error)
                previous_errno = error.errno
                await asyncio.sleep(ACCEPT_RETRY_SECONDS)
                continue
            previous_errno = None
            try:
                await loop.connect_accepted_socket(lambda: HubConnection(self, tls, self._pages), peer_socket)
            except OSError:
                peer_socket.close()

    async def _serve_connection(self, connection: HubConnection) -> None:
        try:
            challenge = Challenge(os.urandom(32), self._max_frame_bytes)
            connection.send_message(wire.pack(challenge))
            message = await connection.receive_first_message()
            if message is None:
                return
            login = wire.unpack(Login, message)
            close_code = await self._verify_login(connection, challenge, login)
            if close_code:
                is_authenticated = close_code is not LoginCloseCode.UNKNOWN_KEY  # otherwise anyone chose the name
                prefix = f"login of {login.request.name!r}: " if is_authenticated else ""
                connection.error = ProtocolViolation(f"{prefix}{close_code!s}")
                await connection.close(close_code)
            elif connection in self._anonymous:  # it has not been aborted
                self.remove_anonymous(connection)
                await self._serve_site(connection)
        except ProtocolViolation as error:
            connection.abort(error)
        finally:
            if not connection.transport.is_closing():
                connection.transport.abort()

    async def _verify_login(
        self, connection: HubConnection, challenge: Challenge, login: Login
    ) -> LoginCloseCode | None:
        """Return the close code that rejects `login`, or None. An unresponsive connection of the site is aborted."""
        if close_code := login.find_close_code(challenge, self._roster, self._endpoints):
            return close_code
        connection.login_request = login.request
        connection.apply_peer_limit(min(login.request.max_message_bytes, self._max_frame_bytes))
        previous = self.connections.get(connection.site_name)
        if previous is None:
            return None
        # Another login of the site may have completed during the probe.
        if await self._is_responsive(previous) or self.connections.get(connection.site_name, previous) is not previous:
            return LoginCloseCode.ALREADY_CONNECTED
        previous.abort(ConnectionError("the site logged in again, and this connection sent no pong"))
        return None

    async def _is_responsive(self, connection: HubConnection) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(self.limits.probe_seconds):
                pong = await connection.ping()
                return await pong
        return False


def _read_certificate(path: File) -> bytes:
    from cryptography import x509  # slow to import, and only a hub with fronts needs it
    from cryptography.hazmat.primitives.serialization import Encoding

    try:
        return x509.load_pem_x509_certificate(Path(path).read_bytes()).public_bytes(Encoding.DER)
    except (OSError, ValueError, x509.InvalidVersion) as error:
        raise InputError(f"cannot load the certificate {path}: {error}") from None
