"""A roster in a form that loads without YAML and without the check of each public key."""

from functools import lru_cache

import msgpack

from secagg.crypto.primitives import SIGNATURE_BYTES, Primitives, encode_with_domain, sha256
from secagg.errors import InputError
from secagg.fl.adapters.host.interface import Envelope
from secagg.fl.keyfiles import MAX_ROSTER_BYTES, load_roster
from secagg.fl.storage.files import read_limited_file
from secagg.protocol.identity import Identity, Roster


def pack_roster(roster: Roster) -> bytes:
    """Return the input of `unpack_roster`."""
    # Not `wire`, whose limits are below those of a roster.
    return bytes(msgpack.packb(dict(zip(roster.names, roster.public_keys, strict=True))))


@lru_cache(maxsize=1)  # simulated sites share a process
def unpack_roster(packed_roster: bytes) -> Roster:
    """Return the roster that `pack_roster` encoded, or raise `InputError`."""
    try:
        public_keys = dict(msgpack.unpackb(packed_roster, max_array_len=0))
    except TypeError, ValueError:
        raise InputError("the packed roster is not a map from names to public keys") from None
    return Roster(public_keys)


def load_cached_roster(path: str, cache: Envelope, identity: Identity) -> Roster:
    """Return the roster at `path`. It is parsed, and `cache` is modified, only if `cache` is not that of the file.

    `identity` signs the cache, since a Flower app may copy the server's records into the state that holds it.
    """
    file_digest = sha256(read_limited_file(path, MAX_ROSTER_BYTES))

    def encode_statement() -> bytes:
        return encode_with_domain("roster-cache", file_digest, sha256(cache.get("roster", b"")))

    primitives = Primitives()
    signature = cache.get("signature", b"")
    if len(signature) != SIGNATURE_BYTES or not primitives.verify(identity.public_key, encode_statement(), signature):
        cache["roster"] = pack_roster(load_roster(path))
        cache["signature"] = primitives.sign(identity.secret, encode_statement())
    return unpack_roster(cache["roster"])
