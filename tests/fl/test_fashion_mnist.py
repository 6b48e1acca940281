import gzip

import pytest

from secagg import InputError
from secagg.fl.tasks import fashion_mnist


def test_damaged_deflate_stream_raises_input_error(tmp_path):
    header = gzip.compress(b"")[:10]
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(header + b"\xff" * 16)
    with pytest.raises(InputError, match="does not hold Fashion-MNIST"):
        fashion_mnist(str(tmp_path))
