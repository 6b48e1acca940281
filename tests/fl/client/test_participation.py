"""A site's stored upload count."""

import pytest

from secagg import MemoryStore, StorageError, wire
from secagg.fl.client.participation import FORMAT_VERSION, KEY_PREFIX, Participation
from secagg.fl.rounds.requests import RunSchedule, UploadCountRequest


@pytest.mark.parametrize("count", [-1, 2**64 - 1])
def test_site_rejects_stored_count_out_of_range(count):
    store = MemoryStore()
    store.values[KEY_PREFIX + "run"] = wire.pack((FORMAT_VERSION, count))
    request = UploadCountRequest("run", 0, RunSchedule("client", 1.0, 1.0, 1, 1e-5))
    with pytest.raises(StorageError, match="the upload count is damaged"):
        Participation(store, "a", has_budget=True).create_reply(request).receive(b"", None)
