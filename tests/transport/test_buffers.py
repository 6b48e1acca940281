"""The memory that holds uploads at the hub and downloads at a site."""

import asyncio
import os
import tracemalloc

import pytest

from secagg.transport import Limits
from secagg.transport.frames import DownloadBuffer, Frame, Kind
from secagg.transport.hub.spool import Spool, UploadBuffer

UPLOAD_BYTES = 1000


def start_upload(spool, data):
    upload = UploadBuffer(spool, UPLOAD_BYTES)
    spool.allocate_storage_now(upload)
    upload.write(data)
    return upload


@pytest.mark.parametrize(("memory_bytes", "max_buffer_count"), [(0, 1), (3 * UPLOAD_BYTES, 3)])
@pytest.mark.parametrize("spill_seconds", [0.02, 1000])
async def test_uploads_share_buffers_within_memory_limit(memory_bytes, max_buffer_count, spill_seconds):
    async def run_upload(index):
        upload = UploadBuffer(spool, UPLOAD_BYTES)
        data = os.urandom(UPLOAD_BYTES)
        await spool.allocate_storage(upload)
        upload.write(data[:500])
        await asyncio.sleep(0.05 if index % 20 == 0 else 0.002)
        upload.write(data[500:])
        async with server_lock:
            content = await upload.read_all()
            await asyncio.sleep(0.002)
            assert content == data
            buffers.append(content)
            upload.discard()

    spool = Spool(Limits(upload_memory_bytes=memory_bytes, spill_seconds=spill_seconds), None)
    server_lock = asyncio.Lock()
    buffers = []
    await asyncio.gather(*map(run_upload, range(40)))
    assert len(set(map(id, buffers))) <= max_buffer_count


async def test_complete_upload_moves_stalled_one_to_file():
    spool = Spool(Limits(upload_memory_bytes=0), None)
    stalled_data, complete_data = os.urandom(UPLOAD_BYTES), os.urandom(UPLOAD_BYTES)
    stalled = start_upload(spool, stalled_data[:300])
    complete = start_upload(spool, complete_data)
    assert await complete.read_all() == complete_data
    assert not spool.has_reservation(stalled)
    stalled.write(stalled_data[300:])
    complete.discard()
    assert await stalled.read_all() == stalled_data
    stalled.discard()


async def test_buffer_that_concurrent_round_reads_is_not_reused():
    spool = Spool(Limits(upload_memory_bytes=0), None)
    inputs = [os.urandom(UPLOAD_BYTES) for _ in range(3)]
    uploads = [start_upload(spool, data) for data in inputs]
    assert [await upload.read_all() for upload in uploads] == inputs
    for upload in uploads:
        upload.discard()


async def test_upload_discarded_in_queue_leaks_no_reservation():
    spool = Spool(Limits(upload_memory_bytes=0, spill_seconds=5), None)
    admitted, queued, later = (UploadBuffer(spool, UPLOAD_BYTES) for _ in range(3))
    await spool.allocate_storage(admitted)
    allocation = asyncio.create_task(spool.allocate_storage(queued))
    await asyncio.sleep(0)
    allocation.cancel()
    queued.discard()
    admitted.discard()
    await spool.allocate_storage(later)
    assert spool.has_reservation(later)


@pytest.mark.parametrize("size", [0, 1024, 1025, 32 * 1024, 32 * 1024 + 1, 100_003])
def test_download_is_reassembled_after_restart(size):
    body = os.urandom(size)
    download = DownloadBuffer("the limit", 1 << 20)
    download.add(Frame(Kind.CONTEXT, size=50_000, chunk=os.urandom(40_000)))
    offsets = range(0, size or 1, 1024)
    frames = [Frame(Kind.CONTEXT, size=size, offset=offset, chunk=body[offset : offset + 1024]) for offset in offsets]
    assert list(map(download.add, frames)) == [None] * (len(frames) - 1) + [body]


def test_download_does_not_allocate_declared_size_for_first_chunk():
    download = DownloadBuffer("the limit", 1 << 30)
    tracemalloc.start()
    try:
        download.add(Frame(Kind.CONTEXT, size=1 << 26, chunk=bytes(1 << 16)))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
