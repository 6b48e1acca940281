"""A TLS tunnel through an HTTP, HTTPS or SOCKS proxy."""

import asyncio
import re
import socket
import ssl
from base64 import b64encode
from http import HTTPStatus
from importlib import import_module
from typing import cast

from websockets.exceptions import InvalidProxy
from websockets.proxy import parse_proxy

from secagg.errors import InputError

MAX_RESPONSE_BYTES = 1 << 16
_STATUS_LINE = re.compile(rb"HTTP/1\.[01] (\d{3})\b")


class HttpStatusError(ConnectionError):
    """A server or a proxy rejected the connection with an HTTP status."""

    def __init__(self, peer: str, status: int) -> None:
        super().__init__(f"the {peer} rejected the connection with HTTP status {status}")
        self.is_transient = status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class _ResponseReader(asyncio.Protocol):
    """Reads a proxy's response to CONNECT."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._finished_event = asyncio.Event()

    async def read_status(self) -> int:
        await self._finished_event.wait()
        match = _STATUS_LINE.match(self._data)
        if not (match and self._is_complete()):
            raise ConnectionError("the proxy sent no valid HTTP response")
        return int(match[1])

    def data_received(self, data: bytes) -> None:
        if not self._finished_event.is_set():
            self._data += data
            if self._is_complete() or len(self._data) > MAX_RESPONSE_BYTES:
                self._finished_event.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._finished_event.set()

    def _is_complete(self) -> bool:
        return b"\r\n\r\n" in self._data


class ProxyClient:
    """Opens tunnels through one proxy.

    Raises:
        InputError: `url` is malformed. The message omits it, since it may contain a password.
    """

    def __init__(self, url: str) -> None:
        try:
            self._proxy = parse_proxy(url)
        except InvalidProxy, ValueError:
            raise InputError("the proxy URL must have the form http://host:port") from None

    async def open_tunnel(self, host: str, port: int, tls: ssl.SSLContext, protocol: asyncio.Protocol) -> None:
        """Connect `protocol` to `host` and `port` through the proxy, with end-to-end TLS."""
        loop = asyncio.get_running_loop()
        if self._proxy.scheme.startswith("socks"):
            tunnel = await self._connect_socks(host, port)
            await loop.create_connection(lambda: protocol, sock=tunnel, ssl=tls, server_hostname=host)
            return
        uses_tls = self._proxy.scheme == "https"
        transport, reader = await loop.create_connection(
            _ResponseReader, self._proxy.host, self._proxy.port, ssl=uses_tls or None
        )
        try:
            transport.write(self._build_connect_request(host, port))
            status = await reader.read_status()
            if not 200 <= status < 300:
                raise HttpStatusError("proxy", status)
            tls_transport = None
            if not transport.is_closing():
                tls_transport = await loop.start_tls(transport, reader, tls, server_hostname=host)
            if tls_transport is None or transport.is_closing():
                raise ConnectionError("the proxy closed the tunnel")
        except BaseException:
            transport.abort()
            raise
        tls_transport.set_protocol(protocol)
        protocol.connection_made(tls_transport)

    def _build_connect_request(self, host: str, port: int) -> bytes:
        authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        lines = [f"CONNECT {authority} HTTP/1.1", f"Host: {authority}"]
        if self._proxy.username is not None:
            credentials = b64encode(f"{self._proxy.username}:{self._proxy.password}".encode()).decode()
            lines.append(f"Proxy-Authorization: Basic {credentials}")
        return "\r\n".join([*lines, "", ""]).encode()

    async def _connect_socks(self, host: str, port: int) -> socket.socket:
        try:
            proxy_types = import_module("python_socks").ProxyType
            socks_asyncio = import_module("python_socks.async_.asyncio")
        except ImportError:
            raise InputError("a SOCKS proxy requires the package python-socks") from None
        proxy = self._proxy
        proxy_type = proxy_types.SOCKS5 if proxy.scheme.startswith("socks5") else proxy_types.SOCKS4
        uses_remote_dns = proxy.scheme in ("socks5h", "socks4a")
        client = socks_asyncio.Proxy(
            proxy_type, proxy.host, proxy.port, proxy.username, proxy.password, uses_remote_dns
        )
        try:
            return cast(socket.socket, await client.connect(host, port))
        except OSError:
            raise
        except Exception as error:
            raise ConnectionError("cannot connect through the SOCKS proxy") from error
