"""Runs a job in NVFlare's simulator on loopback, and searches the bytes that its sites sent for their markers."""

import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.support import nvflare_client
from tests.support.docs import ROOT

SITE_NAMES = [f"site-{number}" for number in range(1, 6)]
# Appended to the code that defines `recipe`. Recipes stream the script's metrics by default.
ENABLE_ALL_REPORTING = """
from nvflare.recipe.utils import add_cross_site_evaluation
add_cross_site_evaluation(recipe)
recipe.enable_log_streaming()
"""


def run_job(code, directory, timeout=600):
    """Run `code` in `directory` beside the marker script `client.py`, and return its output and the sites' traffic."""
    traffic_directory = directory / "traffic"
    traffic_directory.mkdir()
    shutil.copy(nvflare_client.__file__, directory / "client.py")
    (directory / "job.py").write_text(code)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).with_name("loopback")), str(ROOT)]),
        "SITE_TRAFFIC_DIRECTORY": str(traffic_directory),
    }
    process = subprocess.run(
        [sys.executable, "job.py"],
        cwd=directory,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    assert process.returncode == 0, process.stdout[-5000:]
    return process.stdout, b"".join(path.read_bytes() for path in traffic_directory.iterdir())


def find_markers(traffic, dtype=np.float32):
    """Return the kinds of marker that occur in `traffic`, in NVFlare's serialization."""
    kinds = set()
    for site_name in SITE_NAMES:
        markers = nvflare_client.create_markers(site_name)
        encoded_markers = {
            "update": markers["update"].astype(dtype).tobytes(),
            "count": b"\xce" + struct.pack(">I", markers["count"]),
            "metric": struct.pack(">d", markers["metric"]),
            "streamed metric": struct.pack(">d", markers["streamed metric"]),
            "log": markers["log"].encode(),
        }
        kinds |= {kind for kind, marker in encoded_markers.items() if marker in traffic}
    return kinds


def load_final_model(directory):
    [path] = directory.glob("**/server/simulate_job/models/server.npy")
    return np.load(path)


def compute_plain_fedavg(model, round_count):
    """Return the model after `round_count` rounds of the marker script, averaged in float64."""
    for round_index in range(round_count):
        site_names = [name for name in SITE_NAMES if (name, round_index) != nvflare_client.DROPOUT]
        weights = [nvflare_client.create_markers(name)["count"] for name in site_names]
        models = np.float64([nvflare_client.train(name, model) for name in site_names])
        model = np.float32(np.average(models, axis=0, weights=weights))
    return model
