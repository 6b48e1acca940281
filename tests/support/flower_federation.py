"""Five Flower sites with key files and a trivial app, on a `LocalGrid`."""

from functools import partial

from tests.support.flower_grid import FIRST_NODE_ID, LocalGrid, create_sites, serialize_messages

# isort: split
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from secagg.dp import SqliteStore
from secagg.fl.adapters.flower import SecureGrid, SecureMod

WEIGHTS = [50, 50, 7_654_321, 50.0, 50_000]


def create_record(**arrays):
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})


def create_initial_model():
    return create_record(w=np.linspace(-1, 1, 6, dtype="float32").reshape(2, 3), steps=np.int64(10**9))


def create_reply(message, arrays, metrics):
    return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord(metrics)}), reply_to=message)


def train_model(message, context):
    site_index = context.node_config["partition-id"]
    model = message.content["arrays"]
    weights = (model["w"].numpy() / 2 + site_index).astype("float32")
    step_count = round(float(model["steps"].numpy())) + 30
    metrics = {"num-examples": WEIGHTS[site_index], "loss": site_index * 1e12, "recall": [site_index / 4, 1.0]}
    return create_reply(message, create_record(w=weights, steps=step_count), metrics)


def create_client_app(handler, *mods):
    app = ClientApp(mods=list(mods))
    for register in (app.train(), app.train("finetune"), app.evaluate(), app.query()):
        register(handler)
    return app


class Federation(LocalGrid):
    """Records every reply. `interceptor` has the signature of a mod, and runs between the server and the app."""

    def __init__(self, key_directory, handler=train_model, mod=None, interceptor=None, epsilon=None):
        app = create_client_app(handler, mod or SecureMod())
        if interceptor:
            app = partial(interceptor, call_next=app)
        super().__init__(app, create_sites(key_directory, epsilon), {"epochs": 1})
        self.roster_path = key_directory / "roster.yaml"
        self.replies = []

    def pull_messages(self, reply_to_message_ids):
        replies = super().pull_messages(reply_to_message_ids)
        self.replies += replies
        return replies

    def create_secure_grid(self, strategy=None, **options):
        return SecureGrid(self, self.context, strategy or FedAvg(), self.roster_path, **options)

    def create_messages(self, message_type="train", model=None):
        content = RecordDict({"arrays": model or create_initial_model(), "config": ConfigRecord({"lr": 0.1})})
        return [Message(content, node_id, message_type) for node_id in self.nodes]

    def run_training_round(self, **options):
        """Run one round on a new `SecureGrid` with `options`, and return that grid."""
        secure_grid = self.create_secure_grid(**options)
        secure_grid.send_and_receive(self.create_messages())
        return secure_grid

    def get_node_config(self, site_index):
        return self.nodes[FIRST_NODE_ID + site_index].node_config

    def open_store(self, site_index):
        return SqliteStore(self.get_node_config(site_index)["secagg-store"])

    def get_error_reasons(self):
        return [reply.error.reason for reply in self.replies if reply.has_error()]

    def serialize_replies(self):
        return b"".join(serialize_messages(self.replies).values())
