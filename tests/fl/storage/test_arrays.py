import io
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from secagg import InputError, Layout
from secagg.fl.storage import arrays
from secagg.fl.storage.arrays import pack_arrays, read_arrays, validate_suffix
from secagg.fl.storage.sum_result import save_result

NAMED_ARRAYS = {
    "file": np.arange(6, dtype=np.float16).reshape(2, 3),
    "a/b": np.array([True]),
    "n": np.array(-3, np.int8),
}


def encode_npy(array, **options):
    stream = io.BytesIO()
    np.save(stream, array, **options)
    return stream.getvalue()


def encode_npz(method=zipfile.ZIP_DEFLATED, **members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(f"{name}.npy", data)
    return stream.getvalue()


def write_and_read(directory, name, data):
    (directory / name).write_bytes(data)
    return read_arrays(directory / name)


@pytest.mark.parametrize("name", ["x.npz", "X.SafeTensors"])
def test_named_arrays_round_trip_in_sorted_order(tmp_path, name):
    values = write_and_read(tmp_path, name, pack_arrays(tmp_path / name, NAMED_ARRAYS))
    assert list(values) == sorted(NAMED_ARRAYS)
    for key, array in NAMED_ARRAYS.items():
        np.testing.assert_array_equal(values[key], array, strict=True)


def test_read_arrays_normalizes_byte_order_axis_order_and_bfloat16(tmp_path):
    array = np.array([[1.5, -2], [0.25, 3]], np.float32)
    np.testing.assert_array_equal(
        write_and_read(tmp_path, "x.npy", encode_npy(array.astype(">f4", "F"))), array, strict=True
    )
    bfloat16_file = safetensors.torch.save({"w": torch.from_numpy(array).bfloat16()})
    np.testing.assert_array_equal(write_and_read(tmp_path, "x.safetensors", bfloat16_file)["w"], array, strict=True)


@pytest.mark.parametrize(("file_name", "tensor_name"), [("x.safetensors", "__metadata__"), ("x.npz", "a\0b")])
def test_result_format_must_hold_tensor_names(tmp_path, file_name, tensor_name):
    with pytest.raises(InputError, match="cannot hold"):
        validate_suffix(tmp_path / file_name, Layout.of({tensor_name: np.zeros(1)}))


def test_save_result_overwrites_no_file(tmp_path):
    path = tmp_path / "x.npy"
    path.write_text("earlier")
    paths = {save_result(path, np.arange(3))[0] for _ in range(2)}
    assert path.read_text() == "earlier"
    assert [np.load(saved_path).tolist() for saved_path in paths] == [[0, 1, 2]] * 2


INVALID_FILES = {
    "pickle.npy": (encode_npy(np.array([{}]), allow_pickle=True), "allow_pickle"),
    "pickle.npz": (encode_npz(a=encode_npy(np.array([{}]), allow_pickle=True)), "allow_pickle"),
    "text.npy": (encode_npy(np.array(["a"])), "dtype"),
    "short.npy": (encode_npy(np.zeros(9))[:-1], "cannot be read"),
    "oversized_header.npy": (
        encode_npy(np.zeros(9)).replace(b"(9,), }" + b" " * 14, b"(999999999999999,), }"),
        "cannot be read",
    ),
    "large.npy": (encode_npy(np.zeros(2000)), "size exceeds the limit"),
    "bomb.npz": (encode_npz(a=encode_npy(np.zeros(10**6))), "decompressed content exceeds the limit"),
    "lzma.npz": (encode_npz(zipfile.ZIP_LZMA, a=encode_npy(np.zeros(9))), "NumPy does not write"),
    "plain.npz": (encode_npy(np.zeros(9)), "not a zip"),
    "empty.safetensors": (b"", "cannot be read"),
    "model.pt": (b"", "must end in"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_read_arrays_names_invalid_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(arrays, "MAX_BYTES", 10_000)
    with pytest.raises(InputError, match=f"{name}.*{INVALID_FILES[name][1]}"):
        write_and_read(tmp_path, name, INVALID_FILES[name][0])


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors"])
def test_corrupted_file_raises_input_error_or_parses(tmp_path, name):
    rng = np.random.default_rng(0)
    rejected_count = 0
    files = {"x.npy": encode_npy(np.ones(1)), "x.npz": encode_npz(a=encode_npy(np.arange(9)))}
    data = files.get(name) or pack_arrays(tmp_path / name, NAMED_ARRAYS)
    for index in range(len(data)):
        try:
            write_and_read(tmp_path, name, data[:index] + rng.bytes(1) + data[index + 1 :])
        except InputError:
            rejected_count += 1
    assert rejected_count > len(data) / 3
