"""The server's side of TLS over memory buffers. asyncio's own TLS layer keeps about 0.7 MB for each connection."""

import ssl
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

MAX_RECORD_BYTES = 1 << 14
SLICE_BYTES = 2 * MAX_RECORD_BYTES  # a `MemoryBIO` never shrinks, so it is filled and drained in slices


class TlsStream:
    """Converts between plaintext and TLS records, and does no I/O. The handshake runs within `decrypt`.

    Attributes:
        has_peer_closed: Whether the peer has sent its `close_notify` alert.
    """

    def __init__(self, context: ssl.SSLContext) -> None:
        self.has_peer_closed = False
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def decrypt(self, data: bytes) -> memoryview:
        """Return the plaintext of the records that `data` completes, or raise `ssl.SSLError`."""
        plaintext = np.empty(len(data) + MAX_RECORD_BYTES, np.uint8).data  # a record may have started earlier
        size = 0
        for piece in _split_into_slices(data):
            if self.has_peer_closed:
                break
            self._incoming.write(piece)
            try:
                while self._incoming.pending and not self.has_peer_closed:
                    count: int = self._tls.read(MAX_RECORD_BYTES, plaintext[size:])  # type: ignore[assignment]
                    size += count
                    self.has_peer_closed = not count
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLZeroReturnError:
                self.has_peer_closed = True
        return plaintext[:size]

    def encrypt(self, data: bytes) -> bytes:
        records = []
        for piece in _split_into_slices(data):
            self._tls.write(piece)
            records.append(self._outgoing.read())
        return b"".join(records)

    def read_control_records(self) -> bytes:
        """Return the handshake messages and alerts that `decrypt` has produced."""
        return self._outgoing.read()

    def build_close_alert(self) -> bytes:
        with suppress(ssl.SSLError):  # it would wait for the peer's alert
            self._tls.unwrap()
        return self._outgoing.read()


def _split_into_slices(data: bytes) -> Iterator[memoryview]:
    view = memoryview(data)
    return (view[start : start + SLICE_BYTES] for start in range(0, len(view), SLICE_BYTES))
