"""FedAvg in NVFlare's simulator, with and without our adapter: the time of a round, and what reaches the server.

Five sites run a script that takes no time, and one of them drops out of the second round. Cross-site evaluation,
metric streaming and log streaming are on. A simulated site does not wait for its fixed reply time.
"""

import re
import tempfile
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import numpy as np

from benchmarks.common import print_table
from secagg.dp import Ledger, SqliteStore
from tests.support import nvflare_simulator

# Plain FedAvg sums in the model's dtype, so only a float64 model shows our own error, without float32's rounding.
CASES = [(10**6, "float32", ["plain", "secure", "secure, with DP"]), (10**4, "float64", ["plain", "secure"])]
ROUND_COUNT = 7
RECIPE_CODE = """
from nvflare.app_common.np.recipes import NumpyFedAvgRecipe
recipe = NumpyFedAvgRecipe(initial_ckpt={path!r}, train_script="client.py", min_clients=5, num_rounds={round_count})
"""
SECURE_CODE = """
from secagg.fl.adapters.nvflare import SecureSimEnv, add_secure_aggregation
add_secure_aggregation(recipe, {})
recipe.execute(SecureSimEnv(num_clients=5, workspace_root="workspace", {}))
"""
RUNS = {
    "plain": 'from nvflare.recipe import SimEnv\nrecipe.execute(SimEnv(num_clients=5, workspace_root="workspace"))',
    "secure": SECURE_CODE.format('metrics={"accuracy": 1}', ""),
    "secure, with DP": SECURE_CODE.format("clip=1.0, noise_multiplier=2.0, constants=[]", "epsilon=8"),
}


def read_log(directory: Path, party: str) -> str:
    return next(directory.glob(f"workspace/*/{party}/log.txt")).read_text()


def read_round_seconds(directory: Path) -> float:
    """Return the median wall time between the starts of two rounds."""
    times = re.findall(r"^(\S+ \S+) - .*Sending task train", read_log(directory, "server"), re.MULTILINE)
    return float(np.median(np.diff([datetime.fromisoformat(time).timestamp() for time in times])))


def read_site_cpu_seconds(directory: Path) -> float:
    """Return the median CPU time of the first site's process between two tasks."""
    cpu_seconds = re.findall(r"cpu_seconds=(\S+)", read_log(directory, "site-1"))[:ROUND_COUNT]
    return float(np.median(np.diff(np.array(cpu_seconds, float))))


def read_epsilons(directory: Path) -> str:
    stores = [SqliteStore(path) for path in sorted(directory.glob("workspace/*/site-*/local/site.db"))]
    ledgers = [Ledger(store, unit="client", epsilon=8, delta=1e-5) for store in stores if Ledger.read(store)]
    return ", ".join(f"{ledger.spent.epsilon:.2f}" for ledger in ledgers) or "-"


def generate_rows(value_count: int, dtype: str, labels: list[str]) -> Iterator[tuple[object, ...]]:
    plain_model = None
    for label in labels:
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            np.save(directory / "initial.npy", np.random.default_rng(0).normal(0, 0.1, value_count).astype(dtype))
            recipe_code = RECIPE_CODE.format(path=str(directory / "initial.npy"), round_count=ROUND_COUNT)
            code = recipe_code + nvflare_simulator.ENABLE_ALL_REPORTING + RUNS[label]
            output, traffic = nvflare_simulator.run_job(code, directory)
            model = nvflare_simulator.load_final_model(directory)
            plain_model = model if plain_model is None else plain_model
            error_bounds = [float(bound) for bound in re.findall(r"an error of at most (\S+)", output)]
            yield (
                f"{value_count:,} × {dtype}",
                label,
                read_round_seconds(directory),
                read_site_cpu_seconds(directory),
                f"{np.abs(model - plain_model).max():.2g} / {sum(error_bounds):.2g}" if label == "secure" else "-",
                ", ".join(sorted(nvflare_simulator.find_markers(traffic, dtype))) or "none",
                read_epsilons(directory),
            )


def main() -> None:
    header = ["model", "run", "s per round", "a site's CPU s", "difference / bound", "markers sent", "ε of each site"]
    print_table(header, (row for case in CASES for row in generate_rows(*case)))


if __name__ == "__main__":
    main()
