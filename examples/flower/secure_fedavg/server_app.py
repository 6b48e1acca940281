"""Flower's built-in FedAvg, over a secure grid."""

from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from secagg.fl.adapters.flower import SecureGrid  # secagg
from secure_fedavg import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    noise_multiplier = config["noise-multiplier"]
    fraction_evaluate = 0.0 if noise_multiplier else config["fraction-evaluate"]
    strategy = FedAvg(fraction_evaluate=fraction_evaluate, min_train_nodes=len(task.SITE_SIZES))

    dp_options = {"clip": 1.0, "noise_multiplier": noise_multiplier, "constants": []}  # secagg
    metric_options = {"train_metrics": {"loss": 1000}, "evaluate_metrics": {"accuracy": 1}}  # secagg
    options = dp_options if noise_multiplier else metric_options  # secagg
    grid = SecureGrid(grid, context, strategy, config["roster"], **options)  # secagg

    arrays = ArrayRecord(task.create_model().state_dict())
    strategy.start(grid, arrays, config["rounds"], train_config=ConfigRecord({"learning-rate": 0.1}))
