"""The hub's TLS over memory buffers, against the standard library's client."""

import random
import ssl
from contextlib import suppress

import pytest

from secagg.transport import client_tls, server_tls
from secagg.transport.websocket.tls_stream import MAX_RECORD_BYTES, SLICE_BYTES, TlsStream
from tests.support.certificates import make_certificates

PAYLOAD = random.Random(0).randbytes(2 * SLICE_BYTES + 5)


class TlsPair:
    """A `TlsStream` and its client, whose last handshake message has not been delivered in TLS 1.3."""

    def __init__(self, certificates, version):
        context = client_tls(certificates.ca)
        context.maximum_version = version
        self.stream = TlsStream(server_tls(certificates.certificate, certificates.key))
        self.to_client = ssl.MemoryBIO()
        self.to_server = ssl.MemoryBIO()
        self.client = context.wrap_bio(self.to_client, self.to_server, server_hostname="localhost")
        for _ in range(3):
            with suppress(ssl.SSLWantReadError):
                self.client.do_handshake()
                break
            assert not self.stream.decrypt(self.to_server.read())
            self.to_client.write(self.stream.read_control_records())

    def encrypt_at_client(self, data):
        self.client.write(data)
        return self.to_server.read()


@pytest.fixture(params=[ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=["TLS 1.2", "TLS 1.3"])
def pair(request, tmp_path):
    return TlsPair(make_certificates(tmp_path), request.param)


@pytest.mark.parametrize("chunk_bytes", [1, MAX_RECORD_BYTES + 1, 10**6])
def test_decrypts_records_that_are_split_anywhere(pair, chunk_bytes):
    records = pair.encrypt_at_client(PAYLOAD)
    chunks = [records[start : start + chunk_bytes] for start in range(0, len(records), chunk_bytes)]
    assert b"".join(bytes(pair.stream.decrypt(chunk)) for chunk in chunks) == PAYLOAD


def test_encrypts_more_than_one_slice(pair):
    pair.stream.decrypt(pair.to_server.read())
    pair.to_client.write(pair.stream.read_control_records() + pair.stream.encrypt(PAYLOAD))
    received = b""
    while pair.to_client.pending:
        received += pair.client.read(MAX_RECORD_BYTES)
    assert received == PAYLOAD


def test_truncated_record_yields_no_plaintext_and_is_no_closure(pair):
    assert not pair.stream.decrypt(pair.encrypt_at_client(b"upload")[:-1])
    assert not pair.stream.has_peer_closed


def test_rejects_modified_record(pair):
    records = pair.encrypt_at_client(b"upload")
    with pytest.raises(ssl.SSLError):
        pair.stream.decrypt(records[:-1] + bytes([records[-1] ^ 1]))


def test_delivers_data_before_close_notify_and_none_after(pair):
    records = pair.encrypt_at_client(b"upload")
    with suppress(ssl.SSLWantReadError):
        pair.client.unwrap()
    assert pair.stream.decrypt(records + pair.to_server.read() + PAYLOAD) == b"upload"
    assert pair.stream.has_peer_closed and not pair.stream.decrypt(records)
