"""Deployed sites and their tasks, for tests that act as the coordinator."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import secagg
from secagg import dp
from secagg.fl import Site, SitePolicy, Task
from secagg.fl.config.sections import LocalTraining
from secagg.fl.model_serialization import serialize_model
from secagg.fl.rounds.train import Context, RoundConfig

IDENTITIES = [secagg.Identity.generate(name) for name in "abc"]
ROSTER = secagg.Roster.of(IDENTITIES)
RECORD_BUDGET = {"unit": "record", "epsilon": 3, "max_records": 60}
CLIENT_BUDGET = {"unit": "client", "epsilon": 3, "step_seconds": 20}
VALUE_COUNT = 51


class ListDataset(Dataset):
    """Runs Python for each record, unlike a TensorDataset. A record that is an exception is raised."""

    def __init__(self, records):
        self.records = list(records)
        self.read_count = 0

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        self.read_count += 1
        if isinstance(self.records[index], Exception):
            raise self.records[index]
        return self.records[index]


def make_data(count):
    inputs = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))[:count]
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def make_task(data=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    return Task(model, make_data(40) if data is None else data, **options)


def make_site(task, privacy, store=None, **options):
    return Site(IDENTITIES[0], ROSTER, store or secagg.MemoryStore(), task, SitePolicy(privacy=privacy), **options)


def make_encoding(unit, value_count=VALUE_COUNT, noise_multiplier=10.0, sampling_rate=1.0):
    layout = secagg.Layout.of({"update": np.empty(value_count, np.float32)})
    if unit == "client":
        return dp.ClientLevel(layout, 1.0, noise_multiplier)
    return dp.RecordLevel(layout, 1.0, noise_multiplier, sampling_rate, steps=4, batch_size=10, run_id="run")


def make_context(model, upload_seconds=None, **training):
    round_config = RoundConfig(round=1, training=LocalTraining(**training), upload_seconds=upload_seconds)
    return Context(round_config, serialize_model(model)).pack()


def advance_to_upload(site, encoding, context, round_number=1):
    """Return the site's client and its upload request. The other clients run in memory."""
    server = secagg.Server(ROSTER, encoding, round_number, context=context)
    policy = secagg.Policy(encodings=(type(encoding),))
    clients = {peer.name: secagg.Client(peer, ROSTER, secagg.MemoryStore(), policy) for peer in IDENTITIES[1:]}
    clients["a"] = site.create_client(server.request("a"))
    while server.phase != "upload":
        for name, client in clients.items():
            server.receive(name, client.receive(server.request(name)))
        server.advance()
    return clients["a"], server.request("a")
