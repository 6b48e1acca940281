"""A small convolutional network on the digits, in the shape of Flower's PyTorch quickstart."""

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from sklearn.datasets import load_digits
from torch import nn

from secagg.fl.adapters.flower import SecureGrid, SecureMod  # secagg

NODE_COUNT = 5
client_app = ClientApp(mods=[SecureMod()])  # secagg, was: client_app = ClientApp()
server_app = ServerApp()
results = {}


def create_model(arrays=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(144, 10))
    if arrays:
        model.load_state_dict(arrays.to_torch_state_dict())
    return model


def load_partition(context):
    digits = load_digits()
    rows = slice(context.node_config["partition-id"], None, 10 + context.node_config["partition-id"])
    return torch.tensor(digits.images[rows, None] / 16, dtype=torch.float32), torch.tensor(digits.target[rows])


@client_app.train()
def train(message, context):
    model = create_model(message.content["arrays"])
    images, labels = load_partition(context)
    optimizer = torch.optim.SGD(model.parameters(), message.content["config"]["lr"], momentum=0.9)
    for batch_images, batch_labels in zip(images.split(32), labels.split(32), strict=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch_images), batch_labels)
        loss.backward()
        optimizer.step()
    metrics = MetricRecord({"train_loss": loss.item(), "num-examples": len(labels)})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


@client_app.evaluate()
def evaluate(message, context):
    images, labels = load_partition(context)
    predictions = create_model(message.content["arrays"]).eval()(images).argmax(1)
    metrics = MetricRecord({"eval_acc": (predictions == labels).double().mean().item(), "num-examples": len(labels)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server_app.main()
def main(grid, context):
    strategy = FedAvg(min_available_nodes=NODE_COUNT, min_train_nodes=NODE_COUNT)
    metrics = {"train_metrics": {"train_loss": 100}, "evaluate_metrics": {"eval_acc": 1}}  # secagg
    grid = SecureGrid(grid, context, strategy, simulation=True, **metrics)  # secagg
    result = strategy.start(grid, ArrayRecord(create_model().state_dict()), 2, train_config=ConfigRecord({"lr": 0.05}))
    results.update({name: array.numpy() for name, array in result.arrays.items()})
    results.update({**result.train_metrics_clientapp[2], **result.evaluate_metrics_clientapp[2]})
