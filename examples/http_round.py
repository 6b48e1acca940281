"""Rounds over plain HTTP on loopback, with clients that keep only serialized state between messages.

Each site serves one endpoint. The server posts a request to it, and the response is the site's reply. Both carry a MAC
under a shared key, which authenticates the site to the server. Beyond loopback, add TLS.

    python examples/http_round.py
"""

import hmac
import os
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer

import numpy as np

import secagg

HOST = "127.0.0.1"
TIMEOUT_SECONDS = 30
MAX_REQUEST_BYTES = 16 << 20
RequestHandler = Callable[[bytes], bytes | None]


@dataclass
class SerializedClient:
    """Creates a new `Client` for each message, as a host that starts a process per message must.

    `saved_state` contains the round's secrets, so such a host must protect it like the identity's private key.
    """

    identity: secagg.Identity
    roster: secagg.Roster
    store: secagg.Store
    policy: secagg.Policy | None = None
    saved_state: bytes | None = field(default=None, repr=False)

    def receive(self, message: bytes, update: secagg.Update | None = None) -> bytes:
        client = secagg.Client(self.identity, self.roster, self.store, self.policy)
        if self.saved_state:
            client.restore(self.saved_state)
        try:
            return client.receive(message, update)
        finally:
            self.saved_state = client.save()


@dataclass(frozen=True)
class Endpoint:
    """A site's port, and the MAC key that it shares with the server."""

    port: int
    key: bytes = field(repr=False)


def compute_mac(key: bytes, purpose: str, body: bytes) -> str:
    return hmac.digest(key, purpose.encode() + b"\0" + body, "sha256").hex()


def is_valid_mac(received_mac: str | None, expected_mac: str) -> bool:
    return hmac.compare_digest((received_mac or "").encode(), expected_mac.encode())


@contextmanager
def serve_site(handle_request: RequestHandler) -> Iterator[Endpoint]:
    """Run a site's HTTP server, which passes each authenticated request to `handle_request`, one at a time."""
    key = os.urandom(32)

    class Handler(BaseHTTPRequestHandler):
        timeout = TIMEOUT_SECONDS

        def do_POST(self) -> None:
            length = self.headers.get("Content-Length", "")
            if not (length.isdecimal() and len(length) < 10 and int(length) <= MAX_REQUEST_BYTES):
                self.send_error(HTTPStatus.BAD_REQUEST)
                return
            request = self.rfile.read(int(length))
            request_mac = compute_mac(key, "request", request)
            if not is_valid_mac(self.headers["MAC"], request_mac):
                self.send_error(HTTPStatus.FORBIDDEN)
                return
            reply = None
            with suppress(secagg.ProtocolViolation):
                reply = handle_request(request)
            if reply is None:
                self.send_error(HTTPStatus.CONFLICT)
                return
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Length", str(len(reply)))
            self.send_header("MAC", compute_mac(key, request_mac, reply))  # Binds the reply to its request.
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, format: str, *args: object) -> None:
            pass

    with TCPServer((HOST, 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.05,)).start()
        try:
            yield Endpoint(listener.server_address[1], key)
        finally:
            with suppress(OSError):
                listener.socket.shutdown(socket.SHUT_RDWR)  # Interrupts the poll, on platforms that support it.
            listener.shutdown()


def post_request(endpoint: Endpoint, request: bytes, max_reply_bytes: int) -> bytes | None:
    """Return the site's reply, or None if it is missing, has an invalid MAC or exceeds `max_reply_bytes`."""
    request_mac = compute_mac(endpoint.key, "request", request)
    connection = HTTPConnection(HOST, endpoint.port, timeout=TIMEOUT_SECONDS)
    try:
        connection.request("POST", "/", request, {"MAC": request_mac})
        with connection.getresponse() as response:
            reply = response.read(max_reply_bytes)
            expected_mac = compute_mac(endpoint.key, request_mac, reply)
            return reply if is_valid_mac(response.headers["MAC"], expected_mac) else None
    except OSError, HTTPException:
        return None
    finally:
        connection.close()


def run_round(server: secagg.Server, endpoints: Mapping[str, Endpoint]) -> secagg.Aggregate:
    """Run the server's side of a round. A site that fails, or whose reply is rejected, counts as a dropout."""
    with ThreadPoolExecutor(8) as pool:
        while True:
            names = server.waiting
            requests = [server.request(name) for name in names]
            send_request = partial(post_request, max_reply_bytes=server.reply_limit)
            replies = pool.map(send_request, [endpoints[name] for name in names], requests)
            for name, reply in zip(names, replies, strict=True):
                if reply is not None:
                    with suppress(secagg.ProtocolViolation):
                        server.receive(name, reply)
            if aggregate := server.advance():
                return aggregate


def run_local_round(server: secagg.Server, sites: Mapping[str, RequestHandler]) -> secagg.Aggregate:
    """Run the server and all `sites` in this process."""
    with ExitStack() as stack:
        endpoints = {name: stack.enter_context(serve_site(handler)) for name, handler in sites.items()}
        return run_round(server, endpoints)


def main() -> None:
    identities = [secagg.Identity.generate(f"site{site_index}") for site_index in range(5)]
    roster = secagg.Roster.of(identities)
    # These identities exist only in this process. A persistent identity needs a durable store.
    stores = {identity.name: secagg.MemoryStore() for identity in identities}
    encoding = secagg.FixedPoint(secagg.Layout.of(np.zeros(3)), bound=8.0)
    for round_number in (1, 2):
        sites: dict[str, RequestHandler] = {}
        for site_index, identity in enumerate(identities):
            update = secagg.Update(np.full(3, float(site_index * round_number)))
            client = SerializedClient(identity, roster, stores[identity.name])
            sites[identity.name] = partial(client.receive, update=update)
        aggregate = run_local_round(secagg.Server(roster, encoding, round_number), sites)
        print(f"round {round_number}: the mean of {len(aggregate.included)} sites is {aggregate.mean}")


if __name__ == "__main__":
    main()
