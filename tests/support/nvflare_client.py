"""An NVFlare training script that puts a marker in each value that could leave the site.

The last site sends no model in round 1, so FedAvg skips it, and a secure round loses it at the upload.
"""

import logging
import time

import numpy as np
import nvflare.client as flare
from nvflare.client.tracking import SummaryWriter

DROPOUT = ("site-5", 1)


def create_markers(site_name):
    index = int(site_name.removeprefix("site-"))
    return {
        "update": np.float32(np.sin(np.arange(2) + index**2)),
        "count": 1_234_567 + 100_003 * index,
        "metric": 1 / (index + 0.123),
        "streamed metric": 1 / (index + 0.456),
        "log": f"patient-{index}-marker",
    }


def train(site_name, model):
    markers = create_markers(site_name)
    trained = model / 2 + markers["metric"]
    trained.flat[:2] = markers["update"]
    return trained


def main():
    flare.init()
    site_name = flare.get_site_name()
    markers = create_markers(site_name)
    params = None
    while flare.is_running():
        task = flare.receive()
        if flare.is_train():
            params = {name: train(site_name, array) for name, array in task.params.items()}
        SummaryWriter().add_scalar("loss", markers["streamed metric"], 0)
        logging.getLogger("client").error("%s, cpu_seconds=%f", markers["log"], time.process_time())
        sent_params = {} if (site_name, task.current_round) == DROPOUT else params
        meta = {"NUM_STEPS_CURRENT_ROUND": markers["count"]}
        flare.send(flare.FLModel(params=sent_params, metrics={"accuracy": markers["metric"]}, meta=meta))


if __name__ == "__main__":
    main()
