"""Time rounds over loopback WebSockets, with and without TLS, against in-memory rounds, and measure peak memory.

python -m benchmarks.timing.transport [small] [large] [crowd] [memory] [cohorts] [scaling]

`memory` and `cohorts` need Linux. Run it on an idle machine: uploads that wait for `spill_seconds` are written to disk.
"""

import asyncio
import gc
import multiprocessing
import socket
import ssl
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from secagg import Client, FixedPoint, Identity, Layout, MemoryStore, Roster, Server, Update, run_in_memory
from secagg.transport import Deadlines, Hub, Limits, client_tls, participate, server_tls
from tests.support.certificates import make_certificates
from tests.support.network import PLAIN_SITE, PlainServer

DEADLINES = Deadlines.from_seconds(1800)


class Federation:
    """Sites whose inputs are 0.5 at every index, so that the expected mean is known."""

    def __init__(self, site_count, value_count):
        self.identities = [Identity.generate(f"{index:04}") for index in range(site_count)]
        self.roster = Roster.of(self.identities)
        self.value_count = value_count
        self.encoding = FixedPoint(Layout.of(np.broadcast_to(np.float32(0), value_count)), 8.0)

    def create_update(self):
        return Update(np.full(self.value_count, 0.5, np.float32))

    def create_server(self):
        return Server(self.roster, self.encoding, 1)

    def create_client(self, identity):
        return Client(identity, self.roster, MemoryStore())

    def check_aggregate(self, aggregate):
        assert len(aggregate.included) == len(self.roster)
        assert max(aggregate.mean.max() - 0.5, 0.5 - aggregate.mean.min()) <= aggregate.error_bound + 2**-24

    def run_memory_round(self, update):
        clients = {identity.name: self.create_client(identity) for identity in self.identities}
        return run_in_memory(self.create_server(), clients, dict.fromkeys(clients, update))

    def create_hub(self, certificates, limits=None):
        tls = certificates and server_tls(certificates.certificate, certificates.key)
        return Hub(self.roster, tls=tls, limits=limits)

    async def run_sites(self, url, certificates, update, site_slice=slice(None)):
        tls = certificates and client_tls(certificates.ca)

        def run_site(identity):
            return participate(
                url, identity, self.roster, lambda _: self.create_client(identity), lambda *_: update, tls=tls
            )

        await asyncio.gather(*map(run_site, self.identities[site_slice]))


def format_label(federation, certificates):
    return f"{len(federation.roster):>4} × {federation.value_count:<11,} {'wss' if certificates else 'ws '}"


def measure_cipher_seconds(byte_count, certificates):
    """Return the CPU time to encrypt and decrypt `byte_count` bytes as TLS records, in memory."""
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_tls(certificates.ca).wrap_bio(to_client, to_server, server_hostname="localhost")
    server = server_tls(certificates.certificate, certificates.key).wrap_bio(to_server, to_client, server_side=True)
    for peer in (client, server) * 3:
        with suppress(ssl.SSLWantReadError):
            peer.do_handshake()
    record = bytearray(1 << 14)
    start_time = time.process_time()
    for _ in range(0, byte_count, len(record)):
        client.write(record)
        server.read(len(record), record)
    return time.process_time() - start_time


def measure_loopback_seconds(byte_count):
    """Return the CPU time to pass `byte_count` bytes through a bare loopback TCP connection."""
    chunk = bytearray(1 << 15)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as sender,
        listener.accept()[0] as receiver,
    ):
        sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        start_time = time.process_time()
        for _ in range(0, byte_count, len(chunk)):
            sender.sendall(chunk)
            receiver.recv_into(chunk, len(chunk), socket.MSG_WAITALL)
        return time.process_time() - start_time


async def compare_round_times(site_count, value_count, repeat_count, certificates):
    """Alternate in-memory and network rounds. The hub and all sites run in this process, so their times are summed."""
    federation = Federation(site_count, value_count)
    update = federation.create_update()
    samples = {"memory": [], "network": []}
    async with federation.create_hub(certificates) as hub:
        sites_task = asyncio.create_task(federation.run_sites(hub.url, certificates, update))
        await hub.wait_for(site_count, 600)
        for kind in list(samples) * repeat_count:
            start_times = np.array([time.process_time(), time.perf_counter()])
            if kind == "memory":
                aggregate = federation.run_memory_round(update)
            else:
                aggregate = await hub.run_round(federation.create_server(), deadlines=DEADLINES)
            samples[kind].append(np.array([time.process_time(), time.perf_counter()]) - start_times)
            federation.check_aggregate(aggregate)
        await hub.finish()
        await sites_task
    memory_medians = np.median(samples["memory"], axis=0)
    network_medians = np.median(samples["network"], axis=0)
    parts = (
        f"{clock} {seconds:.4g} s against {baseline:.4g} s in memory: {seconds / baseline:.2f}×"
        for clock, seconds, baseline in zip(("CPU", "wall"), network_medians, memory_medians, strict=True)
    )
    print(format_label(federation, certificates), "; ".join(parts), flush=True)
    if certificates:
        byte_count = site_count * federation.create_server().round.vector_bytes
        cipher_seconds = measure_cipher_seconds(byte_count, certificates)
        ratio = (network_medians[0] - cipher_seconds) / memory_medians[0]
        floor = 1 + measure_loopback_seconds(byte_count) / memory_medians[0]
        print(
            f"     without the {cipher_seconds:.3g} s of the TLS cipher, CPU is {ratio:.2f}×; "
            f"bare TCP alone would make it {floor:.2f}×",
            flush=True,
        )


def get_peak_rss():
    """Return this process's peak RSS in bytes. `ru_maxrss` is unsuitable: a new process inherits its parent's value."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def run_hub_process(federation, certificates, pipe):
    async def serve():
        async with federation.create_hub(certificates) as hub:
            pipe.send(hub.url)
            await hub.wait_for(len(federation.roster), 600)
            federation.check_aggregate(await hub.run_round(federation.create_server(), deadlines=DEADLINES))
            await hub.finish()

    baseline_rss = get_peak_rss()
    asyncio.run(serve())
    return get_peak_rss() - baseline_rss


def run_site_process(federation, certificates, url, site_slice):
    baseline_rss = get_peak_rss()
    asyncio.run(federation.run_sites(url, certificates, federation.create_update(), site_slice))
    return get_peak_rss() - baseline_rss


def measure_peak_memory(site_count, value_count, certificates):
    """Return the hub's peak RSS above its baseline, including the mean. The sites run in five other processes."""
    federation = Federation(site_count, value_count)
    parent_pipe, child_pipe = multiprocessing.Pipe()
    with ProcessPoolExecutor(6, multiprocessing.get_context("spawn")) as pool:
        hub_future = pool.submit(run_hub_process, federation, certificates, child_pipe)
        while not parent_pipe.poll(0.1):
            assert not hub_future.done(), hub_future.exception()
        url = parent_pipe.recv()
        site_futures = [
            pool.submit(run_site_process, federation, certificates, url, slice(offset, None, 5)) for offset in range(5)
        ]
    model_bytes = 4 * value_count
    site_summary = ""
    if site_count == 5:  # one site per process
        site_peak = max(future.result() for future in site_futures)
        site_summary = f", a site {site_peak / model_bytes:.2f}× (its input included)"
    print(
        format_label(federation, certificates),
        f"peak over the float32 size: hub {hub_future.result() / model_bytes:.2f}×{site_summary}",
        flush=True,
    )
    return hub_future.result()


def compare_cohort_memory(certificates):
    small_cohort_peak = measure_peak_memory(10, 10_000_000, certificates)
    large_cohort_peak = measure_peak_memory(100, 10_000_000, certificates)
    print(
        f"     from 10 to 100 sites the hub's peak changes by {large_cohort_peak / small_cohort_peak - 1:+.0%}",
        flush=True,
    )


async def measure_plain_rounds(site_count, round_count, certificates):
    """Return the CPU time and the live allocations of logins and empty rounds, which isolate the transport.

    The hub and the sites run in this process. The first fifth of the roster never connects.
    """
    federation = Federation(site_count, 1)
    identities = federation.identities[site_count // 5 :]
    tls = certificates and client_tls(certificates.ca)
    gc.collect()
    initial_block_count = sys.getallocatedblocks()
    start_time = time.process_time()
    async with federation.create_hub(certificates, Limits(reconnect_seconds=1e-9)) as hub:
        sites = asyncio.gather(
            *(participate(hub.url, identity, federation.roster, **PLAIN_SITE, tls=tls) for identity in identities)
        )
        await hub.wait_for(len(identities), 600)
        for _ in range(round_count):
            replies = await hub.run_round(PlainServer(federation.roster.names), b"context", DEADLINES)
            assert len(replies) == len(identities)
        seconds = time.process_time() - start_time
        gc.collect()
        block_count = sys.getallocatedblocks() - initial_block_count
        await hub.finish()
        await sites
    return np.array([seconds, block_count])


def compare_scaling(certificates):
    asyncio.run(measure_plain_rounds(5, 1, certificates))  # fills the caches
    for name, small, large in (("sites", (50, 3), (500, 3)), ("rounds", (5, 50), (5, 500))):
        small_cost, large_cost = (asyncio.run(measure_plain_rounds(*counts, certificates)) for counts in (small, large))
        time_ratio, memory_ratio = large_cost / small_cost
        scheme = "wss" if certificates else "ws "
        print(f"{scheme} ten times the {name}: CPU {time_ratio:.1f}×, allocations {memory_ratio:.1f}×", flush=True)


BENCHMARKS = {
    "small": lambda certificates: asyncio.run(compare_round_times(5, 10_000, 200, certificates)),
    "large": lambda certificates: asyncio.run(compare_round_times(10, 11_700_000, 5, certificates)),
    "crowd": lambda certificates: asyncio.run(compare_round_times(1000, 10_000, 1, certificates)),
    "memory": lambda certificates: measure_peak_memory(5, 100_000_000, certificates),
    "cohorts": compare_cohort_memory,
    "scaling": compare_scaling,
}


def main():
    with tempfile.TemporaryDirectory() as directory:
        for name in sys.argv[1:] or BENCHMARKS:
            for certificates in (None, make_certificates(directory)):
                BENCHMARKS[name](certificates)


if __name__ == "__main__":
    main()
