"""Mutates one library function in memory, and tests whether a check detects it. No file is written."""

import ast
import inspect
import io
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from types import CodeType, FunctionType, ModuleType

import pytest

from secagg.planning import plans
from secagg.protocol import rounds
from specs.checker.search import Check, Coverage, Inconclusive, Violation

_ROOT = Path(__file__).parents[2]
FAILING_TEST = "A test"


@dataclass(frozen=True)
class Mutant:
    name: str
    function: str  # as "module:Class.method"
    old: str
    new: str
    check: Check  # passes on the unmodified code
    invariant: str  # the invariant that the mutant must violate
    second_function: str | None = None  # gets the same replacement

    def __str__(self) -> str:
        return f"mutant: {self.name}"

    @contextmanager
    def install(self) -> Iterator[None]:
        with ExitStack() as stack:
            for path in filter(None, (self.function, self.second_function)):
                stack.enter_context(replace_source(path, self.old, self.new))
            yield

    def find_counterexample(self) -> Violation | None:
        """Run `check` under this mutant. Return the violation, or None if the mutant survives."""
        with self.install():
            try:
                self.check.run()
            except Violation as violation:
                if violation.invariant != self.invariant:
                    raise Inconclusive(f"expected {self.invariant} to break, not {violation}") from None
                return violation
        return None


@contextmanager
def replace_source(path: str, old: str, new: str) -> Iterator[None]:
    """Temporarily replace the single occurrence of `old` by `new` in the source of the function at `path`."""
    try:
        function = inspect.unwrap(resolve_name(path))
    except AttributeError:
        raise Inconclusive(f"{path} does not exist") from None
    source = textwrap.dedent(inspect.getsource(function))
    original_code = function.__code__
    if source.count(old) != 1:
        raise Inconclusive(f"{path} contains {old!r} {source.count(old)} times, not once")
    module = compile(source.replace(old, new), f"<mutant of {path}>", "exec")
    (mutated_code,) = [
        code for code in module.co_consts if isinstance(code, CodeType) and code.co_name == original_code.co_name
    ]
    try:
        _install_code(function, mutated_code)
        yield
    finally:
        _install_code(function, original_code)


def _install_code(function: FunctionType, code: CodeType) -> None:
    function.__code__ = code
    rounds.derive_round.cache_clear()
    plans._compute_sizes.cache_clear()


def generate_guard_mutants(module: ModuleType, check: Check) -> Iterator[Mutant]:
    """Yield one mutant for each `if …: raise` in `module`, so that a guard added later is covered too."""
    source = inspect.getsource(module)
    for definition in ast.parse(source).body:
        for function in definition.body if isinstance(definition, ast.ClassDef) else [definition]:
            if not isinstance(function, ast.FunctionDef):
                continue
            path = (
                f"{module.__name__}:"
                + (f"{definition.name}." if isinstance(definition, ast.ClassDef) else "")
                + function.name
            )
            for node in ast.walk(function):
                if not isinstance(node, ast.If) or not isinstance(node.body[0], ast.Raise):
                    continue
                text = str(ast.get_source_segment(source, node.body[0]))
                if "InputError" in text:  # validates the caller's own arguments, not a peer's message
                    continue
                old = text.replace("\n" + " " * function.col_offset, "\n")
                yield Mutant(f"{path}: if {ast.unparse(node.test)}", path, old, "pass", check, FAILING_TEST)


class _FailureRecorder(list[str]):
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self.append(report.nodeid)


def run_tests(paths: str) -> Coverage:
    """Run the test files in the space-separated `paths` in this process, where a mutant may be installed."""
    options = ["--exitfirst", "--tb=no", "--assert=plain", "--disable-plugin-autoload", "-pno:cacheprovider"]
    options.append("-pno:unraisableexception")  # it runs several full garbage collections after each session
    failures = _FailureRecorder()
    with redirect_stdout(io.StringIO()):
        status = pytest.main([*options, *(str(_ROOT / path) for path in paths.split())], [failures])
    if failures:
        raise Violation(FAILING_TEST, f"{failures[0]} fails")
    if status != pytest.ExitCode.OK:
        raise Inconclusive(f"pytest could not run {paths}: {status!r}")
    return Coverage()
