"""Run the checks and the mutants, and print their coverage."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from specs.checker import checks
from specs.checker.mutants import list_mutants
from specs.checker.mutation import Mutant
from specs.checker.reports import run_task
from specs.checker.search import Check

_COVERAGE_COUNTERS = ("checks", "states", "calls", "replays", "mutants")
_FAILURE_COUNTERS = ("violations", "mutants_survived", "errors")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m specs", description=__doc__)
    parser.add_argument(
        "--large", action="store_true", help="run the checks with five clients and larger rings instead"
    )
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="run the checks and mutants whose name contains TEXT"
    )
    parser.add_argument("--traces", action="store_true", help="print each mutant's counterexample")
    parser.add_argument("--json", action="store_true", help="print the totals as one final line of JSON")
    options = parser.parse_args(arguments)

    all_tasks: Sequence[Check | Mutant] = (
        checks.list_large_checks() if options.large else [*checks.list_standard_checks(), *list_mutants()]
    )
    selected_tasks = [task for task in all_tasks if options.only in str(task)]
    if not selected_tasks:
        parser.error(f"no check or mutant has {options.only!r} in its name")
    # A mutant's check must also pass on the unmodified code, or its failure would not be due to the mutant.
    required_checks = dict.fromkeys(task if isinstance(task, Check) else task.check for task in selected_tasks)
    tasks = [*required_checks, *(task for task in selected_tasks if isinstance(task, Mutant))]
    totals = Counter(dict.fromkeys(_COVERAGE_COUNTERS + _FAILURE_COUNTERS, 0))
    with ProcessPoolExecutor() as pool:
        for line, counts in pool.map(partial(run_task, show_trace=options.traces), tasks):
            print(line, flush=True)
            totals.update(counts)
    print(json.dumps(totals) if options.json else ", ".join(f"{name} {count:,}" for name, count in totals.items()))
    return int(any(totals[name] for name in _FAILURE_COUNTERS))


if __name__ == "__main__":
    sys.exit(main())
