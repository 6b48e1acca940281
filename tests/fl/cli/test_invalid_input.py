"""Input that parses, and whose content is impossible, causes a typed error."""

import ssl

import numpy as np
import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from secagg import InputError, ProtocolViolation, plan
from secagg.fl.analytics import Statistics, load_query
from secagg.fl.analytics.encodings import create_encoding
from secagg.fl.certificates import Credentials, create_authority
from secagg.transport.hub.listener import _read_certificate


def test_coordinator_rejects_exact_sums_that_no_tables_have():
    query = load_query({"columns": {"age": {"min": 0, "max": 1}}})
    encoding = create_encoding(query, None)
    codec = encoding.codec(plan(3))
    aggregate = codec.decode(np.full(codec.length, 1 << 62, np.uint64), ["a", "b", "c"])
    with pytest.raises(ProtocolViolation, match="a sum exceeds"):
        Statistics._from_aggregate(query, encoding, plan(3), aggregate)


def test_certificate_with_invalid_public_key_is_rejected(tmp_path):
    paths = tmp_path / "certificate.pem", tmp_path / "key.pem"
    authority = create_authority()
    authority.save(*paths)
    point = authority.key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
    certificate = authority.certificate.public_bytes(Encoding.DER).replace(point, point[:1] + bytes(len(point) - 1))
    paths[0].write_text(ssl.DER_cert_to_PEM_cert(certificate))
    with pytest.raises(InputError, match="PEM files"):
        Credentials.load(*paths)


def test_certificate_with_unknown_version_is_rejected(tmp_path):
    paths = tmp_path / "certificate.pem", tmp_path / "key.pem"
    authority = create_authority()
    authority.save(*paths)
    version_prefix = bytes.fromhex("a0030201")
    certificate = authority.certificate.public_bytes(Encoding.DER)
    paths[0].write_text(
        ssl.DER_cert_to_PEM_cert(certificate.replace(version_prefix + b"\2", version_prefix + b"\7", 1))
    )
    with pytest.raises(InputError, match="PEM files"):
        Credentials.load(*paths)
    with pytest.raises(InputError, match="cannot load the certificate"):
        _read_certificate(paths[0])
