"""A hub and five sites on loopback, with raw connections for sending invalid traffic to either."""

import asyncio
import itertools
import os
import threading
from contextlib import AsyncExitStack, suppress

import numpy as np
import pytest
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from secagg import Client, FixedPoint, Identity, Layout, MemoryStore, Phase, Roster, Server, Update, wire
from secagg.transport import Deadlines, Hub, participate
from secagg.transport.frames import NO_ROUND_TOKEN, Frame, Kind
from secagg.transport.login import Challenge, Login, LoginRequest, compute_endpoint_digest
from secagg.transport.websocket.messages import SUBPROTOCOL

TIMEOUT_SECONDS = 30
LONG_DEADLINES = Deadlines.from_seconds(1000)  # a test that waits for one of these fails by TIMEOUT_SECONDS


def parametrize_scheme(scheme):
    """Run a test with only one of "ws" and "wss"."""
    return pytest.mark.parametrize("network", [scheme], indirect=True)


async def wait_until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def cancel_all_tasks():
    """pytest-asyncio runs a test and its fixtures in different tasks, so `asyncio.timeout` cannot reach the test."""
    for task in asyncio.all_tasks():
        task.cancel(f"the test exceeded {TIMEOUT_SECONDS} s")


class PlainServer:
    """A one-phase machine."""

    phase = Phase.UPLOAD
    reply_limit = 1 << 20

    def __init__(self, cohort):
        self.waiting = list(cohort)
        self.replies = {}

    def request(self, name):
        return b"plain"

    def receive(self, name, message):
        self.waiting.remove(name)
        self.replies[name] = bytes(message)

    def advance(self):
        return self.replies


class PlainClient:
    phase = Phase.UPLOAD

    def __init__(self, request, on_receive=lambda: None):
        self.on_receive = on_receive

    def receive(self, message, update):
        self.on_receive()
        self.phase = Phase.DONE
        return update.values


def echo_context(client, context):
    return Update(context)


PLAIN_SITE = {"new_client": PlainClient, "compute": echo_context}


class Network:
    """Use it with `async with` in a fixture, which adds a timeout and cleans up."""

    def __init__(self, hub_tls=None, site_tls=None):
        self.hub_tls = hub_tls
        self.site_tls = site_tls
        self.stack = AsyncExitStack()
        self.round_numbers = itertools.count(1)
        self.vector_length = 100
        self.events = []
        self.site_tasks = {}
        self.uploaders = []
        self.proxy_requests = []
        self.names = list("abcde")
        self.identities = {name: Identity.generate(name) for name in self.names}
        self.roster = Roster.of(self.identities.values())
        self.stores = {name: MemoryStore() for name in self.names}
        self.site_events = {name: [] for name in self.names}

    async def __aenter__(self):
        loop = asyncio.get_running_loop()
        self.unhandled_errors = []
        loop.set_exception_handler(lambda _, context: self.unhandled_errors.append(context))
        self.timeout_timer = loop.call_later(TIMEOUT_SECONDS, cancel_all_tasks)
        return self

    async def __aexit__(self, *_):
        self.timeout_timer.cancel()
        async with asyncio.timeout(TIMEOUT_SECONDS):
            await self.stack.aclose()
        assert not self.unhandled_errors
        assert self.timeout_timer.when() > asyncio.get_running_loop().time(), "the test exceeded TIMEOUT_SECONDS"

    def get_values(self, name):
        return np.random.default_rng(self.names.index(name)).integers(-1000, 1000, self.vector_length, np.int32)

    def compute_update(self, client, context):
        return Update(self.get_values(client.identity.name), context=context)

    def create_client(self, name, policy=None):
        return Client(self.identities[name], self.roster, self.stores[name], policy)

    def create_server(self, context=b"", **options):
        encoding = FixedPoint(Layout.of(self.get_values(self.names[0])))
        server = Server(self.roster, encoding, next(self.round_numbers), context=context, **options)

        def receive(name, message):
            Server.receive(server, name, message)
            if server.phase is Phase.UPLOAD:
                self.uploaders.append(name)

        server.receive = receive
        return server

    def create_gate(self):
        """Return an event whose `compute` attribute blocks until the event is set."""
        gate = threading.Event()
        gate.compute = lambda *arguments: gate.wait(60) and self.compute_update(*arguments)
        self.stack.callback(gate.set)
        return gate

    async def start_hub(self, **options):
        options = {"tls": self.hub_tls, "on_event": self.events.append, **options}
        self.hub = await self.stack.enter_async_context(Hub(self.roster, **options))
        return self.hub

    def start_site(self, name, compute=None, new_client=None, url=None, **options):
        options = {"tls": self.site_tls, "on_event": self.site_events[name].append, **options}
        new_client = new_client or (lambda _: self.create_client(name))
        url = url or self.hub.url
        identity = self.identities[name]
        task = self.spawn_task(
            participate(url, identity, self.roster, new_client, compute or self.compute_update, **options)
        )
        self.site_tasks[name] = task
        return task

    async def connect_sites(self, names="abcde", **options):
        """Start the sites in `names`, and wait until they have logged in."""
        for name in names:
            self.start_site(name, **options)
        await wait_until(lambda: set(names) <= set(self.hub.connected))

    def spawn_task(self, coroutine):
        async def cancel_task():
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

        task = asyncio.ensure_future(coroutine)
        self.stack.push_async_callback(cancel_task)
        return task

    async def run_round(self, included="abcde", context=b"", deadlines=LONG_DEADLINES, **options):
        """Run a round, and assert that its result is the exact sum over `included`."""
        result = await self.hub.run_round(self.create_server(context, **options), context, deadlines)
        assert result.included == list(included)
        np.testing.assert_array_equal(result.sum, sum(self.get_values(name) for name in included))

    def get_events(self, kind, site=None):
        return [event for event in (self.site_events[site] if site else self.events) if isinstance(event, kind)]

    async def open_socket(self):
        """Return a raw WebSocket connection to the hub, and its challenge."""
        socket = await connect(self.hub.url, ssl=self.site_tls, subprotocols=[SUBPROTOCOL], proxy=None, max_queue=None)
        self.stack.callback(socket.transport.abort)
        return socket, wire.unpack(Challenge, await socket.recv())

    def encode_login(self, socket, challenge, identity):
        tls = socket.transport.get_extra_info("ssl_object")
        endpoint_digest = compute_endpoint_digest(tls.getpeercert(True) if tls else self.hub.port)
        request = LoginRequest(identity.name, endpoint_digest, self.roster.digest, 1 << 20, NO_ROUND_TOKEN, 0)
        return wire.pack(Login.sign_challenge(identity, challenge, request))

    async def log_in(self, name):
        socket, challenge = await self.open_socket()
        await socket.send(self.encode_login(socket, challenge, self.identities[name]))
        await receive_frame(socket, Kind.WELCOME)
        return socket

    async def advance_to_upload(self, socket, name):
        """Reply in the first two phases, offer the upload, and return its frame once the hub sends PROCEED."""
        client = self.create_client(name)
        while True:
            request = await receive_frame(socket, Kind.REQUEST)
            reply = client.receive(request.chunk, self.compute_update(client, b""))
            frame = Frame(Kind.REPLY, request.round_token, request.step, len(reply), 0, reply)
            if request.step == 2:
                await socket.send(frame._replace(kind=Kind.OFFER, chunk=b"").encode())
                await receive_frame(socket, Kind.PROCEED)
                return frame
            await socket.send(frame.encode())

    async def connect_to_fake_hub(self, **options):
        """Start site a, and return its task and the hub's end of its connection after WELCOME."""

        async def handle_login(socket):
            await socket.send(wire.pack(Challenge(os.urandom(32), 1 << 20)))
            await socket.recv()
            await socket.send(Frame(Kind.WELCOME).encode())
            sockets.put_nowait(socket)
            await socket.wait_closed()

        sockets = asyncio.Queue()
        server_context = serve(
            handle_login, "127.0.0.1", 0, ssl=self.hub_tls, subprotocols=[SUBPROTOCOL], close_timeout=0.1
        )
        server = await self.stack.enter_async_context(server_context)
        site = self.start_site("a", url=self.format_url(server.sockets[0].getsockname()[1]), **options)
        return site, await sockets.get()

    def abort_at_exit(self, writer):
        # The callback must refer to `writer`, because a garbage-collected writer closes its connection.
        self.stack.callback(lambda: writer.transport.abort())

    async def start_tcp_server(self, handle_connection, tls=None):
        """Start a TCP server on a free loopback port, and return the port."""

        def accept_connection(reader, writer):
            self.abort_at_exit(writer)
            self.spawn_task(handle_connection(reader, writer))

        server = await asyncio.start_server(accept_connection, "127.0.0.1", 0, ssl=tls)
        self.stack.callback(server.close)
        return server.sockets[0].getsockname()[1]

    async def forward_to_hub(self, reader, writer, byte_limits=(None, None), tls=None):
        """Forward a connection to the hub, and close it after `byte_limits` bytes upstream or downstream."""
        hub_reader, hub_writer = await asyncio.open_connection("127.0.0.1", self.hub.port, ssl=tls)
        self.abort_at_exit(hub_writer)

        async def copy_stream(source, sink, byte_limit):
            with suppress(OSError):
                while (byte_limit is None or byte_limit > 0) and (data := await source.read(byte_limit or 1 << 16)):
                    sink.write(data)
                    await sink.drain()
                    byte_limit = byte_limit and byte_limit - len(data)
            writer.close()
            hub_writer.close()

        await asyncio.gather(
            copy_stream(reader, hub_writer, byte_limits[0]), copy_stream(hub_reader, writer, byte_limits[1])
        )

    async def run_http_tunnel(self, reader, writer):
        """Act as an HTTP proxy that connects every request to the hub."""
        self.proxy_requests.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await self.forward_to_hub(reader, writer)

    def format_url(self, port):
        return f"{'wss' if self.site_tls else 'ws'}://127.0.0.1:{port}"


async def receive_frame(socket, kind):
    while (frame := Frame.decode(await socket.recv())).kind != kind:
        pass
    return frame
