"""The file formats of an identity, a roster and a public key."""

import glob
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import yaml
from nacl.bindings import crypto_core_ed25519_is_valid_point

from secagg.crypto.primitives import KEY_BYTES, encode_with_domain, sha256
from secagg.errors import InputError, StorageError
from secagg.fl.storage.files import FilePath, get_backup_path, read_limited_file, write_atomically
from secagg.fl.storage.yaml_parser import MAX_YAML_BYTES, Document, read_yaml
from secagg.planning.plans import MAX_ROSTER
from secagg.protocol.identity import Identity, Roster
from secagg.validation import validate_format_version

__all__ = ["load_identity", "load_roster", "save_identity", "save_roster"]

FORMAT_VERSION = 1
MAX_ROSTER_BYTES = 160 * MAX_ROSTER

# The stored keys. Changing one of these strings changes the format.
_FORMAT_KEY = "format"
_VERSION_KEY = "version"
_NAME_KEY = "name"
_PUBLIC_KEY_KEY = "public_key"
_SECRET_KEY = "secret"
_SITES_KEY = "sites"


class _Schema(NamedTuple):
    """A YAML file: a comment line, `format: format_name`, `version: FORMAT_VERSION`, and then `keys` in order."""

    format_name: str
    comment: str
    keys: tuple[str, ...]


_IDENTITY_SCHEMA = _Schema(
    "secagg-identity", "Private: this file stays at its site.", (_NAME_KEY, _PUBLIC_KEY_KEY, _SECRET_KEY)
)
_ROSTER_SCHEMA = _Schema("secagg-roster", "Public: every site needs the same names and keys.", (_SITES_KEY,))
_PUBLIC_LINE_FORMAT = "secagg-public-key"
_PUBLIC_LINE_TEMPLATE = _PUBLIC_LINE_FORMAT + " {version} {key} {name}"
_log = logging.getLogger(__name__)


def save_identity(path: FilePath, identity: Identity) -> None:
    """Write an identity, with its secret key, to a new file that only its owner can read.

    Args:
        path: The file to create.
        identity: The site's name and key pair.

    Raises:
        InputError: `path` already exists. It is not replaced.
        StorageError: The file cannot be written.
    """
    fields = {_NAME_KEY: identity.name, _PUBLIC_KEY_KEY: identity.public_key.hex(), _SECRET_KEY: identity.secret.hex()}
    write_atomically(path, _serialize_document(_IDENTITY_SCHEMA, fields), private=True, overwrite=False)


def load_identity(path: FilePath) -> Identity:
    """Read an identity.

    Args:
        path: A file written by `save_identity` or `secagg keygen`.

    Returns:
        The site's name and key pair.

    Raises:
        InputError: The file is unreadable, damaged or of another format. The message never quotes the secret.
    """
    document = read_yaml(path)
    with _prefix_errors_with_path(path):
        _validate_document(_IDENTITY_SCHEMA, document)
        name = document[_NAME_KEY]
        if not isinstance(name, str):
            raise InputError("`name` must be plain text")
        identity = Identity(name, _parse_hex_key(document[_SECRET_KEY], "`secret`"))
        if identity.public_key != _parse_hex_key(document[_PUBLIC_KEY_KEY], "`public_key`"):
            raise InputError("`secret` does not match `public_key`, so the file is damaged")
        return identity


def save_roster(path: FilePath, roster: Roster) -> None:
    """Write a roster.

    Args:
        path: The file to create, or to replace atomically.
        roster: The sites' names and public keys.

    Raises:
        StorageError: The file cannot be written.
    """
    sites = {name: key.hex() for name, key in zip(roster.names, roster.public_keys, strict=True)}
    write_atomically(path, _serialize_document(_ROSTER_SCHEMA, {_SITES_KEY: sites}))


def load_roster(path: FilePath) -> Roster:
    """Read a roster.

    Args:
        path: A file written by `save_roster` or `secagg roster`.

    Returns:
        The sites' names and public keys.

    Raises:
        InputError: The file is unreadable or of another format, or a name or key is invalid or repeated.
    """
    document = read_yaml(path, MAX_ROSTER_BYTES)
    with _prefix_errors_with_path(path):
        _validate_document(_ROSTER_SCHEMA, document)
        sites = document[_SITES_KEY]
        if not isinstance(sites, dict):
            raise InputError("`sites` must hold one indented line `name: public key` for each site")
        return Roster({name: _parse_public_key(key, name) for name, key in sites.items()})


def archive_roster(path: Path) -> Path:
    """Copy the roster file at `path` to its `get_backup_path`, and return that. Old audit logs need old rosters."""
    data = read_limited_file(path, MAX_ROSTER_BYTES)
    archive_path = get_backup_path(path, data)
    if not archive_path.exists():
        write_atomically(archive_path, data)
    return archive_path


def load_and_archive_roster(path: Path) -> Roster:
    """Read the roster of a run, and archive it if the directory is writable, in case the file is replaced by hand."""
    roster = load_roster(path)
    try:
        archive_roster(path)
    except StorageError as error:
        _log.info("the roster was not archived: %s", error)
    return roster


def load_roster_history(path: Path) -> list[Roster]:
    """Return the roster at `path`, followed by those that `archive_roster` kept in its directory."""
    pattern = f"{glob.escape(path.stem)}-{'[0-9a-f]' * 16}{glob.escape(path.suffix)}"
    return [load_roster(file) for file in (path, *sorted(path.parent.glob(pattern)))]


def compute_fingerprint(public_key: bytes) -> str:
    """Return 128 bits of the hash of `public_key`, in groups of four digits for comparison out of band."""
    return sha256(encode_with_domain("fingerprint", public_key))[:16].hex("-", 2)


def format_public_line(name: str, public_key: bytes) -> str:
    """Return the line in which a site sends its public key to the coordinator. It contains no secret."""
    return _PUBLIC_LINE_TEMPLATE.format(version=FORMAT_VERSION, key=public_key.hex(), name=name)


def load_public_key(path: FilePath) -> tuple[str, bytes]:
    """Return the name and the public key in a file that holds one line from `format_public_line`."""
    data = read_limited_file(path, MAX_YAML_BYTES)
    with _prefix_errors_with_path(path):
        try:
            return parse_public_line(data.decode())
        except UnicodeError:
            raise InputError("the file is not plain text in UTF-8") from None


def parse_public_line(line: str) -> tuple[str, bytes]:
    """Return the name and the public key in `line`. An email client may have wrapped it anywhere before the name."""
    words = line.removeprefix("\ufeff").strip().split(maxsplit=3)
    if len(words) != 4 or words[0].lower() != _PUBLIC_LINE_FORMAT:
        expected = _PUBLIC_LINE_TEMPLATE.format(version=FORMAT_VERSION, key="KEY", name="NAME")
        raise InputError(f"a site's public key is one line of the form `{expected}`")
    _, version, key, name = words
    _validate_version(version)
    roster = Roster({name: _parse_public_key(key, name)})  # Validates the name.
    return name, roster.public_key(name)


def _serialize_document(schema: _Schema, fields: Mapping[str, object]) -> bytes:
    header = {_FORMAT_KEY: schema.format_name, _VERSION_KEY: FORMAT_VERSION}
    document = header | {key: fields[key] for key in schema.keys}
    return f"# {schema.comment}\n{yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=1000)}".encode()


@contextmanager
def _prefix_errors_with_path(path: FilePath) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _validate_document(schema: _Schema, document: dict[str, Document]) -> None:
    format_name = document.get(_FORMAT_KEY)
    if format_name != schema.format_name:
        if format_name in (_IDENTITY_SCHEMA.format_name, _ROSTER_SCHEMA.format_name):
            raise InputError(f"this is a {format_name} file, not a {schema.format_name} file")
        raise InputError(f"the line `format: {schema.format_name}` is missing")
    _validate_version(document.get(_VERSION_KEY))
    for key in schema.keys:
        if key not in document:
            raise InputError(f"`{key}` is missing")
    allowed_keys = (_FORMAT_KEY, _VERSION_KEY, *schema.keys)
    if len(document) > len(allowed_keys):
        # Do not quote the unexpected key: a typo can turn the secret into a YAML key.
        raise InputError(f"the only valid top-level keys are {', '.join(allowed_keys)}; check the indentation")


def _validate_version(version: Document | None) -> None:
    if not (isinstance(version, str) and re.fullmatch("[0-9]{1,9}", version)):
        raise InputError("the format version is missing or is not an integer")
    validate_format_version(int(version), FORMAT_VERSION, "the file", InputError)


def _parse_hex_key(text: Document, description: str) -> bytes:
    if not (isinstance(text, str) and re.fullmatch(f"[0-9a-fA-F]{{{2 * KEY_BYTES}}}", text)):
        raise InputError(f"{description} must be {2 * KEY_BYTES} hexadecimal digits")
    return bytes.fromhex(text)


def _parse_public_key(text: Document, name: str) -> bytes:
    description = f"the key of {name!r:.80}"
    key = _parse_hex_key(text, description)
    if not crypto_core_ed25519_is_valid_point(key):
        raise InputError(f"{description} is not an Ed25519 public key; check it for typos")
    return key
