"""Typed keyword arguments, for functions that pass them on with `**options: Unpack[...]`."""

import ssl
from collections.abc import Callable, Iterable, Mapping
from typing import TypedDict

from secagg.transport.events import OnEvent
from secagg.transport.limits import Limits
from secagg.transport.tls import File

Pages = Mapping[str, Callable[[], str]]


class HubOptions(TypedDict, total=False):
    """The keyword arguments of `Hub`, which documents each in full.

    Attributes:
        tls: The server's TLS context.
        limits: The hub's size, rate and time limits.
        on_event: The callback for each event.
        pages: The text for plain HTTP requests, by path.
        fronts: The certificate files or loopback ports of proxies in front of the hub.
        spool_directory: The directory for uploads that do not fit in memory.
    """

    tls: ssl.SSLContext | None
    limits: Limits | None
    on_event: OnEvent | None
    pages: Pages | None
    fronts: Iterable[int | File]
    spool_directory: File | None


class ConnectionOptions(TypedDict, total=False):
    """The keyword arguments of `participate` that configure the connection to the hub.

    Attributes:
        tls: The client's TLS context.
        proxy: The URL of the proxy to connect through.
        limits: The site's size, rate and time limits.
    """

    tls: ssl.SSLContext | None
    proxy: str | None
    limits: Limits | None
