"""TLS contexts for both sides, and the loopback test that permits a connection without TLS."""

import ssl
from contextlib import suppress
from ipaddress import ip_address
from os import PathLike

from secagg.errors import InputError

File = str | PathLike[str]


def server_tls(certificate: File, key: File, password: str = "") -> ssl.SSLContext:
    """Create the hub's TLS context, for TLS 1.2 or later.

    Args:
        certificate: A PEM file with the hub's certificate first, then any intermediate certificates.
        key: A PEM file with the private key.
        password: The password of `key`, if it is encrypted.

    Returns:
        A context for the `tls` argument of `Hub`.

    Raises:
        InputError: A file cannot be loaded, or the key does not match the certificate.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(certificate, key, password)
    except OSError as error:
        raise InputError(f"cannot load the TLS certificate {certificate} with the key {key}: {error}") from None
    return context


def client_tls(ca: File | None = None) -> ssl.SSLContext:
    """Create a site's TLS context, which verifies the hub's certificate and name.

    Args:
        ca: A PEM file with the only authorities to trust. By default the system's authorities are trusted.

    Returns:
        A context for the `tls` argument of `participate`.

    Raises:
        InputError: `ca` is the empty string, or cannot be loaded.
    """
    if ca == "":
        raise InputError("the path of the CA certificate is empty")  # ssl would trust the system's authorities
    try:
        return ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise InputError(f"cannot load the CA certificate {ca}: {error}") from None


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def get_server_certificate(context: ssl.SSLContext) -> bytes:
    """Return the DER certificate of `context`. `ssl` reveals it only to a peer, so run a handshake in memory."""
    client_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client_context.check_hostname = False
    client_context.verify_mode = ssl.CERT_NONE
    to_server = ssl.MemoryBIO()
    to_client = ssl.MemoryBIO()
    try:
        client = client_context.wrap_bio(to_client, to_server)
        server = context.wrap_bio(to_server, to_client, server_side=True)
        for peer in (client, server, client, server):
            with suppress(ssl.SSLWantReadError):
                peer.do_handshake()
            with suppress(ValueError):  # the handshake is not done yet
                return client.getpeercert(binary_form=True) or b""
        client.do_handshake()
    except ssl.SSLError as error:
        raise InputError(f"tls must be a server context with a certificate, as from server_tls: {error}") from None
    return client.getpeercert(binary_form=True) or b""
