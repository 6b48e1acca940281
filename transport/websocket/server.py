"""The server's end of a connection: TLS, the opening handshake, and plain HTTP pages."""

import ssl
from http import HTTPStatus

from websockets.http11 import Request, Response
from websockets.server import ServerProtocol

from secagg.errors import MalformedMessage
from secagg.transport.limits import Limits
from secagg.transport.options import Pages
from secagg.transport.websocket.connection import Connection
from secagg.transport.websocket.messages import LOGGER, PREVIOUS_SUBPROTOCOL, SUBPROTOCOL
from secagg.transport.websocket.tls_stream import TlsStream


class ServerConnection(Connection[ServerProtocol]):
    """`transport` is the TCP transport, also with TLS, so limits on connections apply during the TLS handshake."""

    def __init__(self, limits: Limits, tls: ssl.SSLContext | None, pages: Pages) -> None:
        protocol = ServerProtocol(subprotocols=[SUBPROTOCOL], max_size=limits.max_message_bytes, logger=LOGGER)
        super().__init__(protocol, limits)
        self._tls = TlsStream(tls) if tls else None
        self._pages = pages
        self._has_sent_eof = False
        self._offers_previous_version = False

    @property
    def handshake_failure(self) -> str | None:
        """Why the opening handshake failed, if it did. It contains no text from the peer."""
        if self._protocol.handshake_exc is None:
            return None
        if self._offers_previous_version:
            return "the site uses protocol version 1, and this hub uses version 2: upgrade secagg at the site"
        return "no valid WebSocket handshake"

    def data_received(self, data: bytes) -> None:
        if self._tls is None:
            self._receive_plaintext(data)
            return
        try:
            plaintext = self._tls.decrypt(data)
        except ssl.SSLError:
            self._write_records(self._tls.read_control_records())
            self.abort(ConnectionError("invalid TLS data" if self.bytes_received else "the TLS handshake failed"))
            return
        self._write_records(self._tls.read_control_records())
        if plaintext:
            self._receive_plaintext(plaintext)
        if self._tls.has_peer_closed:
            self._write_eof()
            self.eof_received()
            self.transport.close()

    def _write_plaintext(self, data: bytes) -> None:
        try:
            self._write_records(self._tls.encrypt(data) if self._tls else data)
        except ssl.SSLError:  # the peer has started a renegotiation
            self.abort(ConnectionError("invalid TLS data"))

    def _write_eof(self) -> None:
        if self._tls:
            self._write_records(self._tls.build_close_alert())
        self._has_sent_eof = True
        super()._write_eof()

    def _write_records(self, data: bytes) -> None:
        if data and not (self._has_sent_eof or self.transport.is_closing()):
            self.transport.write(data)
            self._check_backlog()  # TLS answers some records by itself

    def _handle_open(self) -> None:
        """Called once the WebSocket handshake has succeeded."""
        raise NotImplementedError

    def _handle_handshake(self, message: Request | Response) -> None:
        assert isinstance(message, Request)
        if self._protocol.close_expected():
            raise MalformedMessage("the HTTP request is followed by invalid data")
        self._offers_previous_version = PREVIOUS_SUBPROTOCOL in message.headers.get_all("Sec-WebSocket-Protocol")
        is_upgrade = "Upgrade" in message.headers
        self._protocol.send_response(self._protocol.accept(message) if is_upgrade else self._render_page(message))
        self._flush_output()
        if self.is_open:
            self._handle_open()

    def _render_page(self, request: Request) -> Response:
        path = request.path.partition("?")[0]
        if path not in self._pages:
            return self._protocol.reject(HTTPStatus.NOT_FOUND, "Not found\n")
        try:
            return self._protocol.reject(HTTPStatus.OK, self._pages[path]())  # `reject` builds any plain response
        except Exception:
            LOGGER.exception("the page %s failed", path)
            return self._protocol.reject(HTTPStatus.INTERNAL_SERVER_ERROR, "Internal server error\n")
