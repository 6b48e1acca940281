"""docs/transport.md against the code."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from functools import partial
from pathlib import Path
from queue import Queue

import numpy as np
import pytest

from secagg import InputError, transport
from secagg.transport import Deadlines, Limits
from tests.support.certificates import make_certificates
from tests.support.network import Network

PAGE = (Path(__file__).parents[2] / "docs/transport.md").read_text(encoding="utf-8")


def test_first_example_runs_as_written(tmp_path, monkeypatch):
    network = Network()
    urls = Queue()
    coordinator, site = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[:2]
    make_certificates(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transport, "collect_sum", partial(transport.collect_sum, on_listening=urls.put, wait=30))
    scope = {"roster": network.roster, "host": "localhost", "port": 0}
    with ThreadPoolExecutor(6) as threads:
        runs = [threads.submit(exec, coordinator, scope)]
        shared = {"roster": network.roster, "url": urls.get(timeout=30)}
        runs += [
            threads.submit(exec, site, {**shared, "identity": identity}) for identity in network.identities.values()
        ]
    for run in runs:
        run.result()
    np.testing.assert_allclose(scope["result"].sum, [5, 10, 15], atol=1e-3)


def test_every_limit_is_documented_with_default():
    units = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
    rows = re.findall(r"^\| `(\w+)` \| ([\d,]+) ?(\w*)", PAGE, re.MULTILINE)
    listed = {name: int(number.replace(",", "")) * units[unit] for name, number, unit in rows}
    assert listed == {field.name: field.default for field in fields(Limits)}


@pytest.mark.parametrize(
    ("settings_type", "name", "value"),
    [(Limits, "max_message_bytes", 100), (Limits, "silence_seconds", 5), (Deadlines, "upload", float("nan"))],
)
def test_invalid_limit_is_named_in_error(settings_type, name, value):
    with pytest.raises(InputError, match=name):
        settings_type(**{name: value})


def test_login_timeout_grows_with_roster():
    assert Limits().scale_to_roster(1000).login_seconds == pytest.approx(40)
