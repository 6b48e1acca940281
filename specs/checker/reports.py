"""Runs one check or mutant, and returns its output line and its counters."""

import time
import traceback
from collections import Counter

from specs.checker.mutation import Mutant
from specs.checker.search import Check, Violation

Report = tuple[str, Counter[str]]


def run_task(task: Check | Mutant, show_trace: bool = False) -> Report:
    """Run `task`, and count an unexpected exception as an error. `show_trace` includes a killed mutant's trace."""
    try:
        return _run_check(task) if isinstance(task, Check) else _run_mutant(task, show_trace)
    except Exception:
        return f"ERROR     {task}\n{traceback.format_exc()}", Counter(errors=1)


def _run_check(check: Check) -> Report:
    start_time = time.process_time()
    try:
        coverage = check.run()
    except Violation as violation:
        return f"VIOLATED  {check}\n  {violation}", Counter(checks=1, violations=1)
    counts = {name: count for name, count in vars(coverage).items() if count}
    statistics = [f"{count:,} {name}" for name, count in counts.items()]
    statistics.append(f"{time.process_time() - start_time:.1f} s")
    return f"holds     {check}  ({', '.join(statistics)})", Counter(counts | {"checks": 1})


def _run_mutant(mutant: Mutant, show_trace: bool) -> Report:
    start_time = time.process_time()
    violation = mutant.find_counterexample()
    if violation is None:
        return f"SURVIVED  {mutant}", Counter(mutants=1, mutants_survived=1)
    description = str(violation) if show_trace else str(violation).splitlines()[0]
    return f"killed    {mutant}  ({time.process_time() - start_time:.1f} s; {description})", Counter(mutants=1)
