"""Coverage of the 95% intervals of a query at ε = 1 over five sites, and its error against a trusted curator's.

python -m benchmarks.studies.private_statistics [--runs 1000] [--rows 20000]

Each run adds five sites' real noise shares with the round's codec. Masks cancel exactly, so they are left out.
"""

import argparse
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from secagg import ThreatModel
from secagg.dp import calibrate
from secagg.dp.mechanisms.statistic import SCALE, Statistic
from secagg.fl.analytics import QueryPrivacy, TableSettings, compute_statistics, load_query
from secagg.fl.analytics.encodings import create_encoding
from secagg.fl.analytics.estimates import NoiseModel
from secagg.fl.analytics.figures import compute_figures
from secagg.fl.analytics.site import create_update
from secagg.fl.analytics.table import Table
from secagg.planning.plans import plan
from tests.support.tables import QUERY, create_cohort, split_table


def iterate_figures(figures: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield a label, the object that holds a figure, and the figure's key."""
    yield "rows", figures, "rows"
    for name, column in figures["columns"].items():
        keys = ("count", "histogram") + (("mean", "std", "quantiles") if "edges" in column else ())
        yield from ((f"{name}: {key}", column, key) for key in keys)
    yield "correlation", figures["correlations"][0], "correlation"
    yield "survival: curve", figures["survival"], "curve"
    yield from ((f"survival {label}: curve", curve, "curve") for label, curve in figures["survival"]["groups"].items())
    yield "survival: excess events", figures["survival"]["log_rank"], "excess_events"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--survival-bins", type=int, default=10)
    options = parser.parse_args()
    survival = QUERY["survival"] | {"bins": options.survival_bins}
    query = load_query(QUERY | {"survival": survival, "correlations": ["age", "tumour_size"]})
    tables = split_table(create_cohort(options.rows))
    truths = {
        label: np.array(part[key]) for label, part, key in iterate_figures(compute_statistics(query, tables).figures)
    }
    encoding = create_encoding(query, QueryPrivacy(1))
    assert isinstance(encoding, Statistic)
    updates = []
    for frame in tables:
        with Table(frame, TableSettings(columns=query.column_types)) as table:
            updates.append(create_update(encoding, query, table))
    round_plan = plan(len(tables), ThreatModel(dropouts=0))
    codec = encoding.codec(round_plan)
    noise = NoiseModel(encoding.get_noise_deviation(round_plan, len(tables)))
    true_sums = sum(update.values.steps for update in updates) / SCALE
    curator_deviation = query.squared_sensitivity**0.5 * calibrate(epsilon=1, delta=1e-5, sampling_rate=1, steps=1)
    rng = np.random.default_rng(0)
    coverage, errors, curator_errors = defaultdict(list), defaultdict(list), defaultdict(list)
    for _ in range(options.runs):
        uploads = np.zeros((len(updates), codec.length), np.uint64)
        for update, upload in zip(updates, uploads, strict=True):
            codec.encode(update, upload, os.urandom)
        sums = codec.decode(uploads.sum(axis=0), []).sum
        for label, part, key in iterate_figures(compute_figures(query, sums, noise)):
            low, high = np.moveaxis(part["intervals"][key], -1, 0)
            coverage[label].append((low <= truths[label]) & (truths[label] <= high))
            errors[label].append(part[key] - truths[label])
        # The curator's noise has the same direction, so that the ratio of the errors has no sampling error of its own.
        curator_sums = true_sums + (sums - true_sums) * curator_deviation / noise.deviation
        for label, part, key in iterate_figures(compute_figures(query, curator_sums, NoiseModel(curator_deviation, 2))):
            curator_errors[label].append(part[key] - truths[label])
        errors["all sums"].append(sums - true_sums)
        curator_errors["all sums"].append(rng.normal(0, curator_deviation, len(sums)))
    print("| Figure | Coverage | RMS error | Over the curator's |\n|---|---|---|---|")
    for label in errors:
        error, curator_error = (np.sqrt(np.mean(np.square(items[label]))) for items in (errors, curator_errors))
        covered = f"{np.mean(coverage[label]):.1%}" if label in coverage else ""
        print(f"| {label} | {covered} | {error:.3g} | {error / curator_error:.3f}× |")


if __name__ == "__main__":
    main()
