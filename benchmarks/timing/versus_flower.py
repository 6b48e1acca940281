"""Our default settings against Flower's SecAgg+: bound 8, equal weights, dropouts at the upload, all CPU counted.

The one-message column is a round after the first of a session, with `dropouts=0` and so with every client's upload.
The ceiling is the ratio that each kind of round would reach if it cost only its AES and elliptic-curve operations.
"""

import argparse
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import secagg
from benchmarks.common import compute_max_error, generate_updates, measure_min_time, print_table
from benchmarks.timing import flower_secagg
from benchmarks.timing.scale import estimate_floor_seconds

# clients, values, dropouts, and Flower's shares and threshold
HEADLINE_CASES = [(10, 10**6, 1, 10, 7), (5, 11_700_000, 0, 5, 4), (100, 10**5, 5, 51, 26), (100, 10**6, 5, 51, 26)]
INTERMEDIATE_CASES = [
    (5, 1_000_003, 0, 5, 4),
    (7, 3_141_593, 1, 7, 5),
    (20, 250_007, 2, 20, 12),
    (50, 500_009, 3, 25, 13),
]
SMALL_CASES = [(5, 10**5, 0, 5, 4), (3, 10, 0, 3, 2)]


def measure_upload(inputs: list, dropouts: dict[int, str]) -> tuple[int, float]:
    """Return the size of the longest message that the server receives, and the round's error."""
    sizes = []
    receive = secagg.Server.receive

    def record_size(server: secagg.Server, name: str, message: bytes) -> None:
        sizes.append(len(message))
        receive(server, name, message)

    with mock.patch.object(secagg.Server, "receive", record_size):
        mean = secagg.simulate_round(inputs, dropouts=dropouts).mean
    return max(sizes), compute_max_error(mean, inputs[len(dropouts) :])


def time_secagg(client_count: int, value_count: int, dropout_count: int) -> dict[str, float]:
    inputs = generate_updates(client_count, value_count)
    dropouts = dict.fromkeys(range(dropout_count), "upload")
    size, error = measure_upload(inputs, dropouts)
    seconds = measure_min_time(
        lambda: secagg.simulate_round(inputs, dropouts=dropouts).mean, get_repeat_count(client_count)
    )
    return {"total_s": seconds, "upload_bytes_per_value": size / value_count, "max_error": error}


def time_one_message_round(client_count: int, value_count: int) -> float:
    inputs = generate_updates(client_count, value_count)
    session = secagg.Session()

    def run_round():
        return secagg.simulate_round(inputs, threat=secagg.ThreatModel(dropouts=0), session=session).mean

    if compute_max_error(run_round(), inputs) > 1e-5:
        raise SystemExit("the secure mean differs from the mean of the inputs")
    return measure_min_time(run_round, get_repeat_count(client_count))


def estimate_floors(client_count: int, value_count: int, dropout_count: int) -> list[float]:
    """Return the CPU seconds of the cryptography alone, for a default round and for a one-message round."""
    encoding = secagg.FixedPoint(secagg.Layout.of(generate_updates(1, value_count)[0]))
    plans = [secagg.plan(client_count, threat) for threat in (None, secagg.ThreatModel(dropouts=0))]
    codec = encoding.codec(plans[0])
    return [estimate_floor_seconds(plan, codec.length * codec.bits // 8, dropout_count) for plan in plans]


def get_repeat_count(client_count: int) -> int:
    return 3 if client_count <= 20 else 1


def compare_cases(cases: list[tuple[int, ...]]):
    for client_count, value_count, dropout_count, share_count, threshold in cases:
        runs = [
            flower_secagg.time_round(client_count, value_count, share_count, threshold, dropout_count)
            for _ in range(get_repeat_count(client_count))
        ]
        flower_result = min(runs, key=lambda run: run["total_s"])
        label = f"{client_count} × {value_count:,}, {dropout_count}"
        secagg_result = time_secagg(client_count, value_count, dropout_count)
        secagg_result["one_message_s"] = time_one_message_round(client_count, value_count)
        yield label, flower_result, secagg_result, estimate_floors(client_count, value_count, dropout_count)


def draw_chart(results: list, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    labels = [label.rpartition(",")[0] for label, _, _ in results]
    rows = range(len(results))
    flower_seconds = [flower_result["total_s"] for _, flower_result, _ in results]
    flower_bars = axes.barh(
        [row - 0.28 for row in rows], flower_seconds, 0.28, color="#aab2bd", label=f"Flower {version('flwr')} SecAgg+"
    )
    axes.bar_label(flower_bars, [f"{seconds:.3g} s" for seconds in flower_seconds], padding=3)
    for key, offset, color, name in [
        ("total_s", 0, "#1565c0", "secagg, defaults"),
        ("one_message_s", 0.28, "#2e9e6b", "secagg, no dropouts tolerated"),
    ]:
        secagg_seconds = [secagg_result[key] for _, _, secagg_result in results]
        bars = axes.barh([row + offset for row in rows], secagg_seconds, 0.28, color=color, label=name)
        pairs = zip(flower_seconds, secagg_seconds, strict=True)
        axes.bar_label(
            bars, [f"{seconds:.2g} s, {baseline / seconds:.0f}× less" for baseline, seconds in pairs], padding=3
        )
    axes.set(
        yticks=rows,
        yticklabels=labels,
        xscale="log",
        xlabel="CPU seconds a round (log scale)",
        ylabel="clients × values",
    )
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    options = parser.add_mutually_exclusive_group()
    options.add_argument("--chart", type=Path, help="draw the four headline rows into this image")
    options.add_argument("--max-clients", type=int, default=100, help="skip the rows with more clients")
    arguments = parser.parse_args()
    cases = [case for case in HEADLINE_CASES + INTERMEDIATE_CASES + SMALL_CASES if case[0] <= arguments.max_clients]
    results = []

    def generate_rows():
        for label, flower_result, secagg_result, floors in compare_cases(cases):
            results.append((label, flower_result, secagg_result))
            pairs = [
                f"{flower_result[key]:.3g} / {secagg_result[key]:.3g}"
                for key in ("upload_bytes_per_value", "max_error")
            ]
            timings = [
                f"{secagg_result[key]:.3g} ({flower_result['total_s'] / secagg_result[key]:.1f}×)"
                for key in ("total_s", "one_message_s")
            ]
            max_ratios = [flower_result["total_s"] / seconds for seconds in floors]
            ceilings = " / ".join(f"{ratio:.0f}×" if ratio < 1000 else "over 1,000×" for ratio in max_ratios)
            yield label, flower_result["total_s"], *timings, ceilings, *pairs

    header = [
        "clients × values, dropouts",
        "Flower, s",
        "secagg, s",
        "one message, s",
        "ceiling",
        "bytes a value",
        "error",
    ]
    print_table(header, generate_rows())
    if arguments.chart:
        draw_chart(results[: len(HEADLINE_CASES)], arguments.chart)


if __name__ == "__main__":
    main()
