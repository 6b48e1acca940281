"""A site's reading of the model in a Flower message."""

import io

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, RecordDict

from secagg import InputError
from secagg.fl.adapters.flower.records import read_model

ARRAY = Array(np.ones(2))
ARCHIVE = io.BytesIO()
np.savez(ARCHIVE, w=np.ones(2))


@pytest.mark.parametrize("data", [ARRAY.data.replace(b"}", b"\0"), ARCHIVE.getvalue()], ids=["header", "archive"])
def test_read_model_rejects_bytes_that_are_not_one_array(data):
    record = ArrayRecord({"w": Array(ARRAY.dtype, ARRAY.shape, ARRAY.stype, data)})
    with pytest.raises(InputError, match="'w' is not a serialised NumPy array"):
        read_model(RecordDict({"arrays": record}), "arrays")
