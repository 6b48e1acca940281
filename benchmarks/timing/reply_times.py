"""Whether a coordinator can tell a site's record count from its reply times, and what the fixed reply time costs.

The site runs in another process, over a loopback WebSocket and on the real clock. Each trial starts a new site, and
the two record counts are tried in a random order. The control is the same site without the fixed reply time.
"""

import argparse
import asyncio
import logging
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import numpy as np
import torch
from scipy import stats
from torch import nn
from torch.utils.data import TensorDataset

import secagg
from benchmarks.common import print_table
from secagg import Phase, dp
from secagg.fl import Site, SitePolicy, Task
from secagg.fl.client.participation import NoFinalModel
from secagg.fl.config.sections import LocalTraining
from secagg.fl.model_serialization import serialize_model
from secagg.fl.model_state import ModelState
from secagg.fl.rounds.requests import pack_final_message
from secagg.fl.rounds.train import Context, RoundConfig
from secagg.fl.simulation import SimulatedSite
from secagg.fl.site_check.probes import SITE_NAME, RecordingServer

BUDGETS = {
    "record": {"unit": "record", "epsilon": 3, "max_records": 500},
    "client": {"unit": "client", "epsilon": 3, "step_seconds": 0.25},
}
TRAINING = LocalTraining(epochs=20, batch_size=184)  # 185 records take twice the batches of 184
PING_DELAY_SECONDS = 0.012
MODELS = {
    "64-128-10": lambda: nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)),
    "64-512-512-10": lambda: nn.Sequential(
        nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    ),
    "CNN": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.Flatten(),
        nn.Linear(1024, 10),
    ),
}


def run_site(url, identity, roster, unit, model_name, record_count, is_control):
    """Run a site in the worker process and return its overruns."""
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    inputs = torch.randn(record_count, 64)
    task = Task(MODELS[model_name](), TensorDataset(inputs, inputs[:, :10].argmax(1)))
    site_type = SimulatedSite if is_control else Site
    site = site_type(identity, roster, secagg.MemoryStore(), task, SitePolicy(privacy=BUDGETS[unit]))
    with suppress(NoFinalModel):
        asyncio.run(site.join(url, limits=secagg.transport.Limits(give_up_seconds=5)))
    return dp.read_overruns(site.store)


class Trial:
    """One new site, and the seconds that its coordinator measures."""

    def __init__(self, unit, model_name):
        self.unit = unit
        self.model_name = model_name
        self.identity, *self.peers = map(secagg.Identity.generate, (SITE_NAME, "b", "c"))
        self.roster = secagg.Roster.of([self.identity, *self.peers])
        model = MODELS[model_name]()
        self.context = Context(RoundConfig(round=1, training=TRAINING), serialize_model(model)).pack()
        layout = secagg.Layout.of({"update": ModelState.from_module(model).flatten_floats()})
        self.encoding = dp.ClientLevel(layout, 1.0, 10.0)
        if unit == "record":
            self.encoding = dp.RecordLevel(layout, 1.0, 4.0, 0.2, 110, 290, "run")
        self.round_number = 0
        self.reply_times = {}
        self.is_uploading = asyncio.Event()
        self.hub = secagg.transport.Hub(self.roster, on_event=self.observe_event)

    def observe_event(self, event):
        if isinstance(event, secagg.transport.PhaseBegan) and event.phase is Phase.UPLOAD:
            self.request_time = time.perf_counter()
            self.is_uploading.set()

    async def run_round(self, last_phase):
        self.round_number += 1
        server = secagg.Server(self.roster, self.encoding, self.round_number, context=self.context)
        policy = secagg.Policy(encodings=(type(self.encoding),))
        peers = {peer.name: secagg.Client(peer, self.roster, secagg.MemoryStore(), policy) for peer in self.peers}
        no_wait = threading.Event()
        no_wait.set()
        machine = RecordingServer(
            server, peers, last_phase, lambda phase, _: self.reply_times.update({phase: time.perf_counter()}), no_wait
        )
        with suppress(secagg.RoundAborted):
            await self.hub.run_round(machine, self.context)

    async def measure_upload(self):
        start_time = time.perf_counter()
        await self.run_round(Phase.UPLOAD)
        return self.reply_times[Phase.UPLOAD] - start_time

    async def measure_abandoned_round(self):
        """Ping during the work, abandon the round, and announce another."""
        start_time = time.perf_counter()
        self.is_uploading.clear()
        exchange = asyncio.create_task(self.run_round(Phase.UPLOAD))
        await self.is_uploading.wait()
        await asyncio.sleep(PING_DELAY_SECONDS)
        ping = asyncio.create_task(self.measure_ping())
        exchange.cancel()
        await asyncio.wait([exchange])
        await self.run_round(Phase.ADVERTISE)
        return self.reply_times[Phase.ADVERTISE] - start_time, await ping

    async def measure_ping(self):
        await self.hub.ping(SITE_NAME)
        return time.perf_counter() - self.request_time

    async def run(self, pool, record_count, is_control):
        async with self.hub as hub:
            site = asyncio.wrap_future(
                pool.submit(
                    run_site, hub.url, self.identity, self.roster, self.unit, self.model_name, record_count, is_control
                )
            )
            await hub.wait_for(1, 120)
            await self.measure_upload()  # fills the caches of the accountant and the sampler
            seconds = await self.measure_upload(), *await self.measure_abandoned_round()
            await hub.finish(pack_final_message("run", b""))
            return seconds, await site


def run_trials(pool, unit, model_name, record_counts, is_control):
    """Return the seconds by trial and measure, and the number of late steps."""

    async def run_trial(count):
        return await Trial(unit, model_name).run(pool, count, is_control)

    seconds, overruns = zip(*(asyncio.run(run_trial(int(count))) for count in record_counts), strict=True)
    return np.array(seconds), sum(overrun.late_count + overrun.uncovered_count for overrun in overruns)


def compare_counts(pool, trial_count):
    rng = np.random.default_rng(0)
    for unit in BUDGETS:
        for pair in ((184, 185), (0, 500)):
            for is_control in (False, True):
                counts = rng.permutation(np.repeat(pair, trial_count))
                seconds, late_count = run_trials(pool, unit, "64-128-10", counts, is_control)
                first, second = (seconds[counts == count] for count in pair)
                p_values = stats.mannwhitneyu(first, second).pvalue
                medians = " and ".join(f"{np.median(samples[:, 0]) * 1000:.1f}" for samples in (first, second))
                site = "control" if is_control else "secagg"
                yield unit, f"{pair[0]} and {pair[1]}", site, medians, *map(float, p_values), late_count


def measure_cost(pool):
    for unit, model_name in [*(("record", name) for name in MODELS), ("client", "64-128-10")]:
        fixed_ms, control_ms = (
            float(np.median(run_trials(pool, unit, model_name, [290] * 5, is_control)[0][:, 0])) * 1000
            for is_control in (False, True)
        )
        yield unit, model_name, fixed_ms, control_ms, fixed_ms / control_ms


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=40, help="for each record count")
    trial_count = parser.parse_args().trials
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        run_trials(pool, "client", "64-128-10", [1], True)  # imports torch in the worker before any measurement
        header = "unit", "records", "site", "median upload, ms", "p, upload", "p, after an abort", "p, pong", "late"
        print_table(header, compare_counts(pool, trial_count))
        print()
        print_table(("unit", "model", "fixed time, ms", "control, ms", "ratio"), measure_cost(pool))


if __name__ == "__main__":
    main()
