"""The guide's job in NVFlare's real simulator. `benchmarks.timing.nvflare_adapter` also runs it without the adapter."""

import re

import numpy as np
import pytest

pytest.importorskip("nvflare")

from tests.support import nvflare_simulator
from tests.support.docs import read_python_blocks


def test_guide_job_matches_fedavg_with_dropout_and_sends_no_marker(tmp_path):
    recipe_code, *other_blocks = read_python_blocks("docs/nvflare.md")
    code = "\n".join([recipe_code, nvflare_simulator.ENABLE_ALL_REPORTING, *other_blocks])
    output, traffic = nvflare_simulator.run_job(code, tmp_path)

    rounds = re.findall(r"averaged (\d) of 5 sites, with an error of at most (\S+)", output)
    assert [site_count for site_count, _ in rounds] == ["5", "4", "5"]
    tolerance = sum(float(error_bound) for _, error_bound in rounds) + np.finfo(np.float32).eps
    expected = nvflare_simulator.compute_plain_fedavg(np.zeros(4, np.float32), 3)
    assert np.abs(nvflare_simulator.load_final_model(tmp_path) - expected).max() <= tolerance < 1e-5

    assert b"step_seconds" in traffic  # the recording has the sites' replies
    assert nvflare_simulator.find_markers(traffic) == set()
    for refusal in ("task 'submit_model'", "task 'validate'", "topic 'fed.event'", "topic 'ObjectStreamer.Request'"):
        assert refusal in output
