import json
import math
import subprocess
import sys
from base64 import b64decode
from dataclasses import replace
from hashlib import sha256
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from secagg import InputError
from secagg.dp import Guarantee
from secagg.fl.cli import main
from secagg.fl.config.coordinator import load_config
from secagg.fl.report import charts, write_report
from secagg.fl.rounds.results import RoundRecord, Summary
from tests.support.docs import run_page

EMPTY_SUMMARY = Summary(0, "finished", None, None, None, {}, "the server learns one sum", "ab" * 32, [])


class ReportPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.charts = {}
        self.text = ""
        self.size = path.stat().st_size
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        assert "href" not in attributes
        if "src" in attributes:
            svg = b64decode(attributes["src"].removeprefix("data:image/svg+xml;base64,"), validate=True)
            self.charts[attributes["alt"].removeprefix("Chart: ")] = list(ElementTree.fromstring(svg).itertext())

    def handle_data(self, data):
        self.text += data + "|"


@pytest.fixture
def render_report(tmp_path):
    def write_and_parse(summary, *settings, **options):
        write_report(tmp_path / "report.html", summary, load_config(None, settings), **options)
        return ReportPage(tmp_path / "report.html")

    return write_and_parse


def test_write_report_rejects_swapped_arguments(tmp_path):
    with pytest.raises(InputError, match="not a Config and a Summary"):
        write_report(tmp_path / "report.html", load_config(), EMPTY_SUMMARY)


def test_simulate_writes_report_to_output_directory(tmp_path, capsys):
    assert main(["simulate", "--rounds=2", "--epochs=1", "--gap", "--json", f"--output={tmp_path}"]) == 0
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    page = ReportPage(tmp_path / "report.html")
    assert sha256((tmp_path / "model.safetensors").read_bytes()).hexdigest() in page.text
    assert f"{result['accuracy']:.1%}" in page.text and f"Γ = {result['gap']['gamma']:.4g}" in page.text
    assert {"Test accuracy", "Bytes", "Examples at each site, by class"} <= page.charts.keys()
    assert {"advertise", "upload", "unmask"} <= set(page.charts["Time per phase"])
    assert "examples" in ElementTree.parse(tmp_path / "partition.svg").getroot().itertext()


def test_report_states_missing_rounds_test_set_and_dp(render_report):
    page = render_report(replace(EMPTY_SUMMARY, rounds=3))
    assert "no test set" in page.text and "No differential privacy" in page.text and "resumed" in page.text
    assert not page.charts


def test_report_escapes_user_text_and_omits_task_arguments(render_report):
    name = "<script>alert('{{ 7*7 }}')</script> $\\frac$ 病院"
    aborted = RoundRecord(1, 1, [name], missing={name: "share"}, aborted=f"refused by {name}")
    page = render_report(
        replace(EMPTY_SUMMARY, history=[aborted]), f"task.function={name}", "task.arguments.token=hunter2"
    )
    assert page.text.count(name) == 3 and "script" not in page.tags and "hunter2" not in page.text


def test_report_counts_aborted_attempts_and_rounds_epsilon_up(render_report):
    history = [
        RoundRecord(1, 1, ["a", "b"], missing={"b": "upload"}, aborted="too few", bytes_in=1000, epsilon=1.0),
        RoundRecord(1, 2, ["a", "b"], ["a", "b"], bytes_in=2000, epsilon=2.0, loss=math.nan),
        RoundRecord(2, 3, ["a"], ["a"], bytes_in=4000, epsilon=math.inf),
    ]
    privacy = Guarantee(math.inf, 1e-5, "record", "malicious", 1)
    page = render_report(Summary(2, "budget", None, math.nan, privacy, {"b": 2.000001}, "", "", history))
    for text in ("1 aborted", "too few", "7.0 kB", "b|2|1|1|2.0", str(privacy), "stopped at the privacy budget"):
        assert text in page.text
    assert "|2|1|1|2|" not in page.text and "resumed" not in page.text
    assert "ε spent, by the site that spent most (not finite in 1 rounds)" in page.charts


def test_report_size_is_bounded_for_many_rounds_and_sites(render_report):
    rng = np.random.default_rng(0)
    names = [f"site-{index}" for index in range(1000)]
    history = [
        RoundRecord(
            number,
            number,
            [names[number % 1000]],
            missing={"site-999": "share"},
            aborted="no" if number % 2 else None,
            accuracy=accuracy,
        )
        for number, accuracy in enumerate(rng.random(10_000).tolist(), 1)
    ]
    page = render_report(replace(EMPTY_SUMMARY, history=history), partition=rng.integers(50, size=(1000, 100)))
    assert page.size < 500_000
    assert "site-999|10|0|10000|" in page.text and "of 1,000" in page.text and "of 5,000" in page.text


def test_report_shows_study_and_metrics_of_both_test_sets(render_report):
    name = "<script>f1</script>"
    metrics = {"metrics": {"loss": 0.5}, "site_metrics": {"loss": 0.75, name: 0.25}}
    history = [RoundRecord(1, 1, loss=0.5, **metrics)]
    page = render_report(replace(EMPTY_SUMMARY, history=history, best_round=1, **metrics), f"study={name}")
    assert "loss|0.5|0.75|" in page.text and f"{name}|–|0.25|" in page.text and "script" not in page.tags
    assert f"Training report: |{name}|" in page.text and "that of round 1" in page.text
    assert {"Test loss", "loss on the sites' test sets", f"{name} on the sites' test sets"} <= page.charts.keys()
    assert "loss on the test set" not in page.charts


def test_report_lists_only_settings_that_applied(render_report):
    privacy = "security.differential_privacy={enabled: true, unit: record, target_epsilon: 3, sampling_rate: 0.1}"
    text = render_report(EMPTY_SUMMARY, privacy).text
    assert "sampling_rate|" in text and "batch_size|" in text
    for key in "proximal_mu", "group_size", "poisoned", "epochs", "optimizer", ".bound", "max_examples", "compression":
        assert key not in text
    text = render_report(EMPTY_SUMMARY, "aggregation.algorithm=FedProx", "compression.keep=0.5").text
    assert all(f"{key}|" in text for key in ("proximal_mu", "epochs", "bound", "compression.keep"))
    assert "prune" not in text


def test_line_chart_shows_outlier_in_long_run():
    values = [0.9] * 10_000
    values[5001] = 0.1
    assert "20%" in ElementTree.fromstring(charts.plot_line(range(10_000), values, "%")).itertext()


def test_report_docs_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("docs/report.md")
    assert "Test accuracy" in ReportPage(tmp_path / "report.html").charts


def test_write_report_signature_resolves_without_torch():
    script = """
import inspect, sys
sys.modules["torch"] = None
from secagg.fl.report import write_report
assert "HeterogeneityGap" in str(inspect.signature(write_report))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
