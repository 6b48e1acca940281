"""The client's end of a connection: TCP, an optional proxy, TLS, and the opening handshake."""

import asyncio
import ssl

from websockets.client import ClientProtocol
from websockets.exceptions import InvalidMessage, InvalidStatus, InvalidURI
from websockets.http11 import Request, Response
from websockets.uri import parse_uri

from secagg.errors import InputError
from secagg.transport.errors import TransportError, UntrustedCertificate
from secagg.transport.limits import Limits
from secagg.transport.websocket.connection import Connection
from secagg.transport.websocket.messages import LOGGER, PREVIOUS_SUBPROTOCOL, SUBPROTOCOL
from secagg.transport.websocket.proxy import HttpStatusError, ProxyClient

_CLOSED_IN_HANDSHAKE = "the server closed the connection in the handshake, as it does if only one side uses TLS"


class ClientConnection(Connection[ClientProtocol]):
    def __init__(self, protocol: ClientProtocol, limits: Limits) -> None:
        super().__init__(protocol, limits)
        self._handshake_ended = asyncio.Event()
        self.subprotocol = ""

    async def run_handshake(self) -> None:
        """Run the opening handshake. A redirect is not followed: it raises `HttpStatusError`, like any other status."""
        self._protocol.send_request(self._protocol.connect())
        self._flush_output()
        await self._handshake_ended.wait()
        error = self._protocol.handshake_exc
        if isinstance(error, InvalidStatus):
            raise HttpStatusError("server", error.response.status_code)
        if isinstance(error, InvalidMessage):
            raise ConnectionResetError
        if error:
            raise ConnectionError(str(error))

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._protocol.handshake_exc:
            self._handshake_ended.set()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._handshake_ended.set()

    def _handle_handshake(self, message: Request | Response) -> None:
        self.subprotocol = ", ".join(message.headers.get_all("Sec-WebSocket-Protocol"))
        self._handshake_ended.set()


class WebSocketClient:
    """Opens connections to one URL.

    Raises:
        InputError: `url` or `proxy` is malformed. The message omits it, since it may contain a password.
    """

    def __init__(self, url: str, proxy: str | None, limits: Limits) -> None:
        try:
            self._uri = parse_uri(url)
        except InvalidURI, ValueError:
            raise InputError("the hub's URL must have the form wss://host:port") from None
        self._proxy = None if proxy is None else ProxyClient(proxy)
        self._limits = limits
        self.host = self._uri.host
        self.port = self._uri.port
        self.is_secure = self._uri.secure
        self.address = f"{self.host}:{self.port}"

    async def connect(self, tls: ssl.SSLContext | None) -> ClientConnection:
        """Open a connection within `login_seconds`.

        Raises:
            InputError: The proxy needs a package that is not installed.
            OSError: The attempt failed, and a later one may succeed.
            TransportError: The server is not trusted or is not a hub, so a later attempt would fail too.
        """
        try:
            async with asyncio.timeout(self._limits.login_seconds):
                return await self._open_connection(tls)
        except TimeoutError:
            raise TimeoutError(f"no WebSocket handshake within {self._limits.login_seconds:g} s") from None
        except ConnectionResetError:
            raise ConnectionError(_CLOSED_IN_HANDSHAKE) from None
        except ssl.SSLCertVerificationError as error:
            message = f"the certificate of {self.address} is not trusted: {error.verify_message}"
            raise UntrustedCertificate(message, error.verify_code) from None
        except ssl.SSLError as error:
            if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
                raise TransportError(f"{self.address} does not support TLS") from None
            raise
        except HttpStatusError as error:
            if error.is_transient:
                raise
            raise TransportError(f"no hub that supports {SUBPROTOCOL} at {self.address}: {error}") from None

    async def _open_connection(self, tls: ssl.SSLContext | None) -> ClientConnection:
        max_size = self._limits.max_message_bytes
        subprotocols = [SUBPROTOCOL, PREVIOUS_SUBPROTOCOL]
        protocol = ClientProtocol(self._uri, subprotocols=subprotocols, max_size=max_size, logger=LOGGER)
        connection = ClientConnection(protocol, self._limits)
        if self._proxy:
            assert tls is not None
            await self._proxy.open_tunnel(self.host, self.port, tls, connection)
        else:
            # Without TLS, "localhost" must be loopback whatever the resolver returns.
            host = "127.0.0.1" if tls is None and self.host == "localhost" else self.host
            await connection.loop.create_connection(lambda: connection, host, self.port, ssl=tls)
        try:
            await connection.run_handshake()
            if connection.subprotocol == PREVIOUS_SUBPROTOCOL:
                raise TransportError(
                    f"the hub at {self.address} uses protocol version 1, and this site uses version 2: "
                    "upgrade secagg at the coordinator"
                )
            if connection.subprotocol != SUBPROTOCOL:
                raise TransportError(f"the server at {self.address} does not support {SUBPROTOCOL}")
        except BaseException:
            connection.transport.abort()
            raise
        return connection
