import json

import pytest
import torch

from secagg.fl.cli import main
from tests.support.in_process import InProcessDeployment


@pytest.fixture(autouse=True)
def seed_torch():
    """Initial weights would otherwise depend on the tests that the same worker ran earlier."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def in_process():
    return InProcessDeployment


@pytest.fixture
def secagg(capsys):
    """Return a function that runs a command, and returns its JSON result or, if `status` is not 0, its stderr."""

    def run_command(*arguments, status=0):
        assert main([*map(str, arguments), "--json"]) == status, capsys.readouterr()
        captured = capsys.readouterr()
        return captured.err if status else json.loads(captured.out.splitlines()[-1])

    return run_command
