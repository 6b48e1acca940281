"""Receives the replies that span several frames: flow control, the minimum rate, and resuming after a disconnection."""

import asyncio

from secagg.errors import MalformedMessage, ProtocolViolation, StorageError
from secagg.transport.frames import Frame, Kind
from secagg.transport.hub.listener import HubConnection
from secagg.transport.hub.presence import PresenceTracker
from secagg.transport.hub.spool import Spool, UploadBuffer


class UploadReceiver:
    """The incomplete uploads of one round, by site.

    Attributes:
        storage_error: The first failure to store an upload. It ends the round.
    """

    def __init__(self, spool: Spool, presence: PresenceTracker) -> None:
        self.storage_error: StorageError | None = None
        self._spool = spool
        self._presence = presence
        self._uploads: dict[str, UploadBuffer] = {}
        self._monitors: dict[str, asyncio.Task[None]] = {}  # of the uploads that are not suspended

    def is_receiving(self, name: str) -> bool:
        return name in self._monitors

    def handle_frame(self, connection: HubConnection, frame: Frame) -> UploadBuffer | None:
        """Process an OFFER or a chunk of a REPLY, and return the upload if it is now complete."""
        if self.storage_error:
            return None
        try:
            if not self.is_receiving(connection.site_name):
                self._start_upload(connection, frame)
                if frame.kind == Kind.OFFER:
                    return None
            return self._write_chunk(connection.site_name, frame)
        except StorageError as error:
            self._record_storage_error(error)
            return None

    def suspend_upload(self, name: str) -> None:
        """Keep the bytes received so far, until the site offers the same reply on a new connection."""
        if monitor := self._monitors.pop(name, None):
            monitor.cancel()

    def discard_upload(self, name: str) -> None:
        self.suspend_upload(name)
        if upload := self._uploads.pop(name, None):
            upload.discard()

    def _start_upload(self, connection: HubConnection, frame: Frame) -> None:
        name = connection.site_name
        is_offer = frame.kind == Kind.OFFER
        if not is_offer and (frame.step or frame.offset):
            raise MalformedMessage(f"a reply of {frame.size} bytes needs more than one frame, but had no OFFER")
        upload = self._uploads.get(name)
        if not (is_offer and upload and upload.size == frame.size and upload.received_bytes):
            self.discard_upload(name)
            upload = self._uploads[name] = UploadBuffer(self._spool, frame.size)
        if not is_offer:
            self._spool.allocate_storage_now(upload)
        self._monitors[name] = asyncio.create_task(self._monitor_upload(connection, frame._replace(chunk=b""), upload))

    def _write_chunk(self, name: str, frame: Frame) -> UploadBuffer | None:
        upload = self._uploads[name]
        is_next_chunk = frame.kind == Kind.REPLY and frame.size == upload.size and frame.offset == upload.received_bytes
        if not (upload.has_storage and is_next_chunk):
            raise MalformedMessage(f"the upload chunk at offset {frame.offset} is out of order")
        upload.write(frame.chunk)
        if not frame.is_last:
            return None
        self._monitors.pop(name).cancel()
        return self._uploads.pop(name)

    async def _monitor_upload(self, connection: HubConnection, header: Frame, upload: UploadBuffer) -> None:
        """Answer an OFFER once `upload` has storage, and abort `connection` below `min_upload_rate`."""
        if header.kind == Kind.OFFER:
            try:
                if not upload.has_storage:
                    await self._spool.allocate_storage(upload)
            except StorageError as error:
                self._record_storage_error(error)
                return
            connection.send_frame(header._replace(kind=Kind.PROCEED, offset=upload.received_bytes))
        min_rate = connection.limits.min_upload_rate
        window_seconds = connection.limits.trickle_seconds
        while not connection.error:
            previous_bytes = connection.bytes_received
            await asyncio.sleep(window_seconds)
            received_bytes = connection.bytes_received - previous_bytes
            if received_bytes < min_rate * window_seconds:
                # A link that fails silently delivers nothing, and its site must be able to reconnect and resume.
                error_type = ProtocolViolation if received_bytes else TimeoutError
                connection.abort(error_type(f"the upload is slower than min_upload_rate={min_rate} bytes/s"))

    def _record_storage_error(self, error: StorageError) -> None:
        self.storage_error = self.storage_error or error
        self._presence.notify_waiters()
