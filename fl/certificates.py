"""A private certificate authority, and the TLS certificate that it issues to a coordinator."""

import ipaddress
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from secagg.errors import InputError
from secagg.fl.storage.files import FilePath, read_limited_file, write_atomically

AUTHORITY_LIFETIME = timedelta(days=3650)
SERVER_LIFETIME = timedelta(days=730)
_MAX_CLOCK_SKEW = timedelta(days=1)
_MAX_PEM_BYTES = 1 << 20
_MAX_HOST_NAME_LENGTH = 253
_HOST_NAME_PATTERN = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")

type _PrivateKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


class Credentials(NamedTuple):
    """A certificate and its private key."""

    certificate: x509.Certificate
    key: _PrivateKey

    @classmethod
    def load(cls, certificate_path: FilePath, key_path: FilePath) -> Self:
        """Read two PEM files. Raise `InputError` if one is invalid, or if the key is not the certificate's."""
        certificate_pem = read_limited_file(certificate_path, _MAX_PEM_BYTES)
        key_pem = read_limited_file(key_path, _MAX_PEM_BYTES)
        try:
            certificate = x509.load_pem_x509_certificate(certificate_pem)
            key = serialization.load_pem_private_key(key_pem, None)
            public_key = certificate.public_key()  # parsed only now
        except ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion:
            raise InputError(f"{certificate_path} and {key_path} must be unencrypted PEM files") from None
        is_supported = isinstance(key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey)
        if not is_supported or key.public_key() != public_key:
            raise InputError(f"{key_path} is not the ECDSA or RSA key of {certificate_path}")
        return cls(certificate, key)  # type: ignore[arg-type]

    def save(self, certificate_path: FilePath, key_path: FilePath) -> None:
        """Write two new PEM files. Only the owner can read the key. Raise `InputError` if a file exists."""
        pem = serialization.Encoding.PEM
        key_pem = self.key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        write_atomically(key_path, key_pem, private=True, overwrite=False)
        write_atomically(certificate_path, self.certificate.public_bytes(pem), overwrite=False)


def create_authority() -> Credentials:
    """Return a new self-signed authority, which can issue only end-entity certificates."""
    key_usage = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    extensions = [(x509.BasicConstraints(ca=True, path_length=0), True), (key_usage, True)]
    return _issue_certificate("secagg CA", AUTHORITY_LIFETIME, extensions, authority=None)


def create_server_credentials(authority: Credentials, hosts: Sequence[str]) -> Credentials:
    """Return a new key, and a certificate from `authority` for the host names and IP addresses in `hosts`."""
    extensions = [
        (x509.BasicConstraints(ca=False, path_length=None), True),
        (x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False),
        (x509.SubjectAlternativeName(map(_parse_host, hosts)), False),
    ]
    return _issue_certificate("secagg coordinator", SERVER_LIFETIME, extensions, authority)


def _issue_certificate(
    common_name: str,
    lifetime: timedelta,
    extensions: Sequence[tuple[x509.ExtensionType, bool]],
    authority: Credentials | None,
) -> Credentials:
    """Each extension comes with whether it is critical. Without an `authority`, the certificate is self-signed."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
    signing_key = authority.key if authority else key
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=authority.certificate.subject if authority else subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _MAX_CLOCK_SKEW,
        not_valid_after=now + lifetime,
    )
    key_identifiers = [  # Python's default verification requires both.
        (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
        (x509.AuthorityKeyIdentifier.from_issuer_public_key(signing_key.public_key()), False),
    ]
    for extension, is_critical in (*extensions, *key_identifiers):
        builder = builder.add_extension(extension, is_critical)
    return Credentials(builder.sign(signing_key, hashes.SHA256()), key)


def _parse_host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        pass
    try:
        name = host.encode("idna").decode().lower()
    except UnicodeError:
        name = ""
    if len(name) > _MAX_HOST_NAME_LENGTH or not _HOST_NAME_PATTERN.fullmatch(name):
        raise InputError(f"a host must be a DNS name or an IP address, without a scheme or a port, not {host!r:.80}")
    return x509.DNSName(name)
