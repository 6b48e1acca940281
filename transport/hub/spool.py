"""Storage for incomplete uploads: a few reused buffers, or else unlinked temporary files."""

import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedRandom
from pathlib import Path
from typing import cast

import numpy as np

from secagg.errors import InputError, StorageError
from secagg.protocol.messages import Buffer
from secagg.transport.limits import Limits
from secagg.transport.tls import File

_FILE_BUFFER_BYTES = 1 << 12  # the default is 128 KiB for each upload, and chunks are large anyway


class Spool:
    """Uploads share `upload_memory_bytes` until the server has added them. One that exceeds it is admitted alone."""

    def __init__(self, limits: Limits, directory: File | None) -> None:
        if directory is not None and not Path(directory).is_dir():
            raise InputError(f"the spool directory {directory} does not exist")
        self._limits = limits
        self.directory = directory
        self._reserved_bytes = 0
        self._holders: dict[UploadBuffer, None] = {}  # the uploads that have a reservation, oldest first
        self._queue: dict[UploadBuffer, asyncio.Future[None]] = {}
        self._idle_buffers: list[memoryview] = []

    async def allocate_storage(self, upload: UploadBuffer) -> None:
        """Reserve memory for `upload`, or open a file after `spill_seconds`, so that a slow site blocks no other."""
        admission = self._queue[upload] = asyncio.get_running_loop().create_future()
        try:
            self._admit_uploads()
            if not admission.done():
                await asyncio.wait([admission], timeout=self._limits.spill_seconds)
        finally:
            self._queue.pop(upload, None)
        if not admission.done():
            upload.move_to_file()

    def allocate_storage_now(self, upload: UploadBuffer) -> None:
        """Reserve memory for `upload` if it is free, and otherwise open a file."""
        if self._queue or not self._has_memory_for(upload):
            upload.move_to_file()
        else:
            self._reserve_memory(upload)

    def reclaim_memory(self, upload: UploadBuffer) -> None:
        """Reserve memory for a complete upload that is in a file, by moving the newest other uploads to files."""
        for holder in reversed(list(self._holders)):
            if self._has_memory_for(upload):
                break
            if holder.is_evictable:
                holder.move_to_file()
                self._release_memory(holder)
        self._reserve_memory(upload)

    def has_reservation(self, upload: UploadBuffer) -> bool:
        return upload in self._holders

    def remove_upload(self, upload: UploadBuffer) -> None:
        self._queue.pop(upload, None)  # or else it could be given a reservation that is never released
        self._release_memory(upload)
        self._admit_uploads()

    def acquire_buffer(self, size: int) -> memoryview:
        self._idle_buffers = [buffer for buffer in self._idle_buffers if len(buffer) == size]
        return self._idle_buffers.pop() if self._idle_buffers else np.empty(size, np.uint8).data

    def recycle_buffer(self, buffer: memoryview) -> None:
        self._idle_buffers.append(buffer)

    def free_idle_buffers(self) -> None:
        self._idle_buffers.clear()

    def _admit_uploads(self) -> None:
        while self._queue:
            upload = next(iter(self._queue))
            if not self._has_memory_for(upload):
                return
            self._reserve_memory(upload)
            self._queue.pop(upload).set_result(None)

    def _has_memory_for(self, upload: UploadBuffer) -> bool:
        return not self._holders or self._reserved_bytes + upload.size <= self._limits.upload_memory_bytes

    def _reserve_memory(self, upload: UploadBuffer) -> None:
        if upload not in self._holders:  # it keeps its reservation if `move_to_file` fails
            self._holders[upload] = None
            self._reserved_bytes += upload.size

    def _release_memory(self, upload: UploadBuffer) -> None:
        if upload in self._holders:
            del self._holders[upload]
            self._reserved_bytes -= upload.size


class UploadBuffer:
    """A reply that needs more than one frame. The server receives it only when it is complete."""

    def __init__(self, spool: Spool, size: int) -> None:
        self._spool = spool
        self.size = size
        self.received_bytes = 0
        self._is_being_read = False
        self._buffer: memoryview | None = None
        self._file: BufferedRandom | None = None

    @property
    def has_storage(self) -> bool:
        return self._file is not None or self._spool.has_reservation(self)

    @property
    def is_evictable(self) -> bool:
        """False if a concurrent round is reading the buffer, or if an earlier `move_to_file` failed."""
        return not self._is_being_read and self._file is None

    def move_to_file(self) -> None:
        """Open a file for this upload, and move the bytes that have arrived so far into it."""
        with self._translate_disk_errors():
            file = tempfile.TemporaryFile(buffering=_FILE_BUFFER_BYTES, dir=self._spool.directory)  # noqa: SIM115
            self._file = cast(BufferedRandom, file)
            if self._buffer is not None:
                self._file.write(self._buffer[: self.received_bytes])
                self._spool.recycle_buffer(self._buffer)
                self._buffer = None

    def write(self, chunk: Buffer) -> None:
        if self._file:
            with self._translate_disk_errors():
                self._file.write(chunk)
        else:
            self._get_buffer()[self.received_bytes : self.received_bytes + len(chunk)] = chunk
        self.received_bytes += len(chunk)

    async def read_all(self) -> memoryview:
        """Return the complete upload, which is valid until `discard`."""
        self._is_being_read = True
        if self._file:
            self._spool.reclaim_memory(self)
            with self._translate_disk_errors():
                await asyncio.to_thread(_read_file_into, self._file, self._get_buffer())
        return self._get_buffer()

    def discard(self, reuse: bool = True) -> None:
        """`reuse` must be false while a thread may still be using the buffer."""
        if self._buffer is not None and reuse:
            self._spool.recycle_buffer(self._buffer)
        if self._file:
            with suppress(OSError):  # closing flushes, and the bytes are no longer needed
                self._file.close()
        self._buffer = self._file = None
        self._spool.remove_upload(self)

    def _get_buffer(self) -> memoryview:
        if self._buffer is None:
            self._buffer = self._spool.acquire_buffer(self.size)
        return self._buffer

    @contextmanager
    def _translate_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            directory = self._spool.directory or "the temporary directory"
            raise StorageError(f"cannot store an upload of {self.size} bytes in {directory}: {error}") from None


def _read_file_into(file: BufferedRandom, buffer: memoryview) -> None:
    file.seek(0)
    if file.readinto(buffer) != len(buffer):
        raise OSError("the spool file is truncated")
