"""Time and memory of a site's answer to a query, against DuckDB alone computing the same aggregates.

python -m benchmarks.timing.table_statistics [--rows 1000000 10000000]
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from secagg.fl.analytics import TableSettings, load_query
from secagg.fl.analytics.sums import compute_bounded_sums, compute_exact_sums
from secagg.fl.analytics.table import Table

QUERY = {
    "columns": {
        "age": {"min": 0, "max": 110, "bins": 22},
        "size": {"min": 0, "max": 150, "bins": 30},
        "grade": {"categories": ["I", "II", "III"]},
    },
    "survival": {"time": "days", "event": "died", "max": 3000, "bins": 100, "by": "grade"},
}
_ROWS_SQL = """SELECT range AS id, (random() * 100)::INT AS age, round(random() * 160, 1) AS size,
    ['I', 'II', 'III'][1 + range % 3] AS grade, (random() * 3500)::INT AS days, (random() < 0.4)::INT AS died
    FROM range(?)"""
_COLUMN_SQL = """count({0}), avg(least(greatest({0}, 0), {1})), stddev(least(greatest({0}, 0), {1})),
    histogram(least(greatest(floor({0} / 5), -1), {1} / 5)::INT)"""
_AGGREGATES_SQL = f"""SELECT count(*), {_COLUMN_SQL.format("age", 110)}, {_COLUMN_SQL.format("size", 150)},
    histogram(grade), histogram(least(ceil(days / 30), 101)::INT * 8 + died * 4
        + CASE grade WHEN 'I' THEN 0 WHEN 'II' THEN 1 WHEN 'III' THEN 2 ELSE 3 END) FROM source"""
duckdb.execute("SET enable_progress_bar = false")


def write_table(path: Path, row_count: int) -> None:
    relation = duckdb.sql(_ROWS_SQL.replace("?", str(row_count)))
    (relation.write_csv if path.suffix == ".csv" else relation.write_parquet)(str(path))


def measure_method(method: str, path: Path) -> tuple[float, float, float]:
    """Return the elapsed seconds, the CPU seconds and the peak resident megabytes."""
    query = load_query(QUERY)
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    if method == "DuckDB":
        source = (duckdb.read_csv if path.suffix == ".csv" else duckdb.read_parquet)(str(path))
        source.query("source", _AGGREGATES_SQL).fetchall()
    else:
        with Table(path, TableSettings(columns=query.column_types)) as table:
            if method == "exact":
                table.compute_digests()
                compute_exact_sums(query, table)
            else:
                compute_bounded_sums(query, table, table.row_count)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return time.perf_counter() - start_time, time.process_time() - start_cpu_time, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--formats", nargs="+", default=["csv", "parquet"])
    options = parser.parse_args()
    print("| Rows | File | Method | Seconds | Ratio | CPU ratio | Peak MB |\n|---|---|---|---|---|---|---|")
    context = multiprocessing.get_context("spawn")
    with TemporaryDirectory() as directory, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for row_count in options.rows:
            for suffix in options.formats:
                path = Path(directory, f"table.{suffix}")
                pool.submit(write_table, path, row_count).result()
                results = {name: pool.submit(measure_method, name, path).result() for name in ("DuckDB", "exact", "DP")}
                base_seconds, base_cpu_seconds, _ = results["DuckDB"]
                for name, (seconds, cpu_seconds, megabytes) in results.items():
                    ratios = f"{seconds / base_seconds:.2f}× | {cpu_seconds / base_cpu_seconds:.2f}×"
                    print(f"| {row_count:,} | {suffix} | {name} | {seconds:.2f} | {ratios} | {megabytes:.0f} |")


if __name__ == "__main__":
    main()
