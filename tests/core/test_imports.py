"""The package loads its modules on first use."""

import subprocess
import sys

SCRIPT = """
import sys
import secagg

assert set(secagg.__all__) <= set(dir(secagg)) and not hasattr(secagg, "Missing")
assert issubclass(secagg.InputError, secagg.SecAggError) and secagg.plan(5).dropouts == 1
assert not {"numpy", "cryptography", "nacl"} & sys.modules.keys()
assert all(getattr(secagg, name).__name__ == name for name in secagg.__all__)
assert secagg.simulate_round([1, 2, 3]).sum == 6
assert not {"concurrent.futures", "optree", "secagg.dp"} & sys.modules.keys()
"""


def test_import_loads_only_the_modules_in_use():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
