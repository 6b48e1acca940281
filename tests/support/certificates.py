"""A private CA and a loopback certificate, as PEM files."""

from pathlib import Path
from typing import NamedTuple

from secagg.fl.certificates import create_authority, create_server_credentials


class Certificates(NamedTuple):
    ca: Path
    certificate: Path
    key: Path


def make_certificates(directory, hosts=("localhost", "127.0.0.1")):
    """Write ca.pem, server.pem and server.key. Each call creates a new CA."""
    files = Certificates(*(Path(directory, name) for name in ("ca.pem", "server.pem", "server.key")))
    authority_key_path = files.ca.with_suffix(".key")
    for path in (*files, authority_key_path):
        path.unlink(missing_ok=True)
    authority = create_authority()
    authority.save(files.ca, authority_key_path)
    create_server_credentials(authority, hosts).save(files.certificate, files.key)
    return files
