import re

from tests.support.docs import ROOT


def test_dp_source_uses_no_numpy_generator():
    """NumPy's generators are not cryptographic. The import contracts cannot see a submodule of NumPy."""
    sources = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "dp").rglob("*.py")}
    assert sources
    pattern = re.compile(r"\b(np|numpy)\.random\b|from numpy import .*\brandom\b")
    assert [name for name, source in sources.items() if pattern.search(source)] == []
