"""A SuperNode starts a process for each message, so torch is imported only where it is needed."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from secagg.fl.adapters.flower import SecureMod  # secagg

app = ClientApp(mods=[SecureMod()])  # secagg


@app.train()
def train(message: Message, context: Context) -> Message:
    from secure_fedavg import task

    model = task.create_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    learning_rate = message.content["config"]["learning-rate"]
    loss, example_count = task.train_model(model, context.node_config["partition-id"], learning_rate)
    metrics = MetricRecord({"loss": loss, "num-examples": example_count})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    from secure_fedavg import task

    model = task.create_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    accuracy, example_count = task.evaluate_model(model, context.node_config["partition-id"])
    metrics = MetricRecord({"accuracy": accuracy, "num-examples": example_count})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
