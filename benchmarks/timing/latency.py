"""Time rounds of five sites over TLS on a loopback link that delays each direction, relative to its round-trip delay.

python -m benchmarks.timing.latency
"""

import asyncio
import itertools
import os
import statistics
import tempfile
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from benchmarks.timing.transport import Federation, format_label
from secagg import Client, MemoryStore, Server, Session, ThreatModel, Update
from secagg.dp import SqliteStore
from secagg.transport import client_tls, participate
from tests.support.certificates import make_certificates

ROUND_TRIP_SECONDS = 0.05
REPEAT_COUNT = 20


async def forward_with_delay(reader, writer):
    """Deliver each read half a round trip later, without limiting the bandwidth."""

    def deliver_next():
        data = in_transit.popleft()
        if data and not writer.is_closing():
            writer.write(data)
        else:
            writer.close()

    def send_later(data):
        in_transit.append(data)
        asyncio.get_running_loop().call_later(ROUND_TRIP_SECONDS / 2, deliver_next)

    in_transit = deque()
    with suppress(OSError):
        while data := await reader.read(1 << 20):
            send_later(data)
    send_later(b"")


async def time_rounds(value_count, certificates, create_store):
    """Each round sends a new context of the model's size, and its time includes creating the server."""

    async def link_to_hub(site_reader, site_writer):
        hub_reader, hub_writer = await asyncio.open_connection("127.0.0.1", hub.port)
        await asyncio.gather(forward_with_delay(site_reader, hub_writer), forward_with_delay(hub_reader, site_writer))

    def run_site(identity):
        store = create_store(identity.name)
        session = Session()
        return participate(
            f"wss://127.0.0.1:{link.sockets[0].getsockname()[1]}",
            identity,
            federation.roster,
            lambda _: Client(identity, federation.roster, store, session=session),
            lambda _, context: Update(values, context=context),
            tls=client_tls(certificates.ca),
        )

    async def time_round(threat):
        context = os.urandom(values.nbytes)
        start_time = time.perf_counter()
        server = Server(
            federation.roster, federation.encoding, next(numbers), threat=threat, context=context, session=hub_session
        )
        federation.check_aggregate(await hub.run_round(server, context))
        return time.perf_counter() - start_time

    federation = Federation(5, value_count)
    values = federation.create_update().values
    numbers = itertools.count(1)
    hub_session = Session()
    one_message = ThreatModel(dropouts=0)
    async with (
        federation.create_hub(certificates) as hub,
        await asyncio.start_server(link_to_hub, "127.0.0.1", 0) as link,
    ):
        sites = asyncio.gather(*map(run_site, federation.identities))
        await hub.wait_for(5, 60)
        samples = {
            "first one-message round": [await time_round(one_message)],
            "later ones": [await time_round(one_message) for _ in range(REPEAT_COUNT)],
            "with recovery": [await time_round(None) for _ in range(3)],
        }
        await hub.finish()
        await sites
    medians = {kind: statistics.median(seconds) for kind, seconds in samples.items()}
    return f"{format_label(federation, certificates)} " + "; ".join(
        f"{kind} {seconds * 1000:.1f} ms: {seconds / ROUND_TRIP_SECONDS:.2f}×" for kind, seconds in medians.items()
    )


def main():
    with tempfile.TemporaryDirectory() as directory:
        certificates = make_certificates(directory)
        for store_kind, value_count, create_store in (
            ("memory", 10_000, lambda _: MemoryStore()),
            ("SQLite", 10_000, lambda name: SqliteStore(Path(directory) / f"{name}.db")),
            ("memory", 100_000, lambda _: MemoryStore()),
        ):
            print(f"{store_kind} store", asyncio.run(time_rounds(value_count, certificates, create_store)), flush=True)


if __name__ == "__main__":
    main()
