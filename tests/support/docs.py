"""Runs the code on a docs page, so that the page cannot go stale."""

import re
import sys
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parents[2]
_PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def read_python_blocks(page):
    """Return the Python blocks of `page`, a path relative to `ROOT`, padded to keep their line numbers."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in _PYTHON_BLOCK.finditer(text)]


def run_page(page, **initial_globals):
    """Run the blocks of `page` in order as one module with `initial_globals`, and return the module's globals."""
    blocks = read_python_blocks(page)
    assert blocks, f"{page} has no python block"
    module = ModuleType("docs_page")
    del module.__spec__  # `linecache` warns about a spec without a loader.
    vars(module).update(initial_globals)
    sys.modules[module.__name__] = module  # `dataclass` looks up the defining module in `sys.modules`.
    for block in blocks:
        exec(compile(block, ROOT / page, "exec"), vars(module))
    return vars(module)
