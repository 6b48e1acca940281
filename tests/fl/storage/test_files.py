import errno
import fcntl
import os
import stat

import pytest

from secagg import InputError, StorageError
from secagg.fl.storage.files import replace_atomically, write_atomically, write_result
from secagg.fl.storage.yaml_parser import parse_yaml, read_yaml


def raise_disk_full(descriptor):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_failed_write_keeps_previous_file_and_leaves_no_temp_file(tmp_path, monkeypatch):
    path = tmp_path / "new" / "file"
    write_atomically(path, b"first")
    write_atomically(path, b"second")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(StorageError, match="No space left"):
        write_atomically(path, b"third")
    assert path.read_bytes() == b"second"
    assert list(path.parent.iterdir()) == [path]


def test_replace_atomically_applies_umask_and_keeps_previous_file_on_failure(tmp_path, monkeypatch):
    path = tmp_path / "new" / "file"
    with replace_atomically(path) as temp_path:
        temp_path.touch(0o600)
        temp_path.write_bytes(b"first")
        temp_path.with_name("scratch").touch()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(StorageError, match="No space left"), replace_atomically(path) as temp_path:
        temp_path.write_bytes(b"second")
    assert {file.name: file.read_bytes() for file in path.parent.iterdir()} == {"file": b"first"}
    assert stat.S_IMODE(path.stat().st_mode) == path.parent.stat().st_mode & 0o666


def test_files_are_flushed_through_a_writable_descriptor_before_the_rename(tmp_path, monkeypatch):
    path = tmp_path / "file"
    flushes = []

    def record_flush(descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            is_writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            flushes.append((status.st_size, is_writable, path.read_bytes()))

    path.write_bytes(b"a")
    monkeypatch.delattr(fcntl, "F_FULLFSYNC", raising=False)
    monkeypatch.setattr(os, "fsync", record_flush)
    write_atomically(path, b"bb")
    write_result(path, b"ccc")
    with replace_atomically(path) as temp_path:
        temp_path.write_bytes(b"dddd")
    assert flushes == [(2, True, b"a"), (3, True, b"bb"), (4, True, b"ccc")]


def test_write_atomically_preserves_symlink(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "file")
    with pytest.raises(InputError, match="already exists"):
        write_atomically(tmp_path / "link", b"data", overwrite=False)
    write_atomically(tmp_path / "link", b"data")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "file").read_bytes() == b"data"


def test_parse_yaml_keeps_scalars_as_strings():
    document = parse_yaml("no: 007\nrate: 1e-5\nempty:\nlist: [true, ~, {at: 1:30}]", "test")
    assert document == {"no": "007", "rate": "1e-5", "empty": "", "list": ["true", "~", {"at": "1:30"}]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a: 1\nb: 2\na: 3", "line 3: 'a' appears twice"),
        (b"a: &x [1]\nb: *x", "line 1: anchors, aliases"),
        (b"a: *x", "aliases"),
        (b"a: !!set {}", "tags"),
        (b"a: " + b"[" * 100_000, "nesting"),
        (b"[a]: 1", "key must be plain text"),
        (b"a: 1\n---\nb: 2", "2 YAML documents"),
        (b"a:\n\tb: 1", "line 2"),
        (b"a: caf\xe9\n", "UTF-8"),
        (b"", "key: value"),
        (b"- a", "key: value"),
        (b"#" * (2**20 + 1), "exceeds the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_yaml_rejects_invalid_file(tmp_path, content, cause):
    (tmp_path / "bad.yaml").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.yaml.*{cause}"):
        read_yaml(tmp_path / "bad.yaml")


def test_read_yaml_names_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"absent\.yaml: No such file"):
        read_yaml(tmp_path / "absent.yaml")


def test_write_result_keeps_previous_file_when_write_fails(tmp_path, monkeypatch):
    path = tmp_path / "model"
    write_result(path, b"first")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(StorageError, match="No space left"):
        write_result(path, b"second")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"model": b"first"}


def make_failing_call(error_number):
    def raise_os_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    return raise_os_error


def patch_directory_fsync(monkeypatch, error_number):
    fsync = os.fsync

    def fsync_files_only(descriptor):
        is_directory = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        (make_failing_call(error_number) if is_directory else fsync)(descriptor)

    monkeypatch.delattr(fcntl, "F_FULLFSYNC", raising=False)
    monkeypatch.setattr(os, "fsync", fsync_files_only)


@pytest.mark.parametrize("error_number", [errno.EPERM, errno.EINVAL, errno.ENOTSUP])
def test_files_are_saved_without_hard_links_or_directory_fsync(tmp_path, monkeypatch, error_number):
    monkeypatch.setattr(os, "link", make_failing_call(error_number))
    patch_directory_fsync(monkeypatch, error_number)
    write_atomically(tmp_path / "key", b"secret", private=True, overwrite=False)
    with pytest.raises(InputError, match="already exists"):
        write_atomically(tmp_path / "key", b"other", overwrite=False)
    for model in (b"first", b"second"):
        write_result(tmp_path / "model", model)
    assert sorted(path.read_bytes() for path in tmp_path.iterdir()) == [b"first", b"second", b"secret"]
    assert stat.S_IMODE((tmp_path / "key").stat().st_mode) == 0o600


def test_io_error_in_directory_fsync_is_reported(tmp_path, monkeypatch):
    patch_directory_fsync(monkeypatch, errno.EIO)
    with pytest.raises(StorageError, match="Input/output error"):
        write_atomically(tmp_path / "file", b"data")


def test_full_fsync_is_used_where_it_exists_and_is_supported(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: calls.append(command))
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    write_atomically(tmp_path / "file", b"data")
    monkeypatch.setattr(fcntl, "fcntl", make_failing_call(errno.ENOTSUP))
    write_atomically(tmp_path / "file", b"data")
    assert calls == [51, 51, "fsync", "fsync"]
