"""The manual's code runs, its links and source paths resolve, and it covers every setting and command."""

import re

import pytest

from secagg.fl import Config, load_config, simulate
from secagg.fl.cli import COMMANDS
from secagg.fl.config.loader import iterate_key_paths
from tests.support.docs import ROOT, run_page

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("specs/*.md"), *ROOT.glob("examples/*/*.md")])

# A settings file in the format that users already have. The simulation ignores its address.
FIFTEEN_SITE_CONFIG = """
coordinator:
  network: {ip: "192.0.2.1", port: 8088, max_message_size_bytes: 67108864}
  aggregation: {algorithm: "FedAvg", min_fit_clients: 10, min_available_clients: 15, fraction_fit: 0.8, num_rounds: 50}
  local_training: {epochs: 5, batch_size: 64, optimizer: "SGD", learning_rate: 0.05}
  security:
    differential_privacy: {enabled: true, noise_multiplier: 1.2, l2_norm_clip: 1.0, target_delta: 1e-5}
    secure_aggregation: {enabled: false}
"""


def test_readme_example_computes_mean():
    assert run_page("README.md")["result"].mean.tolist() == [2, 2, 2]


def test_first_sum_tutorial_computes_documented_sums():
    page = run_page("docs/first-sum.md")
    assert page["result"].included == [0, 1, 2, 4]
    assert page["result"].sum.tolist() == [40, 132, 47]
    assert page["aggregate"].sum.tolist() == [60, 150, 50]


def test_first_training_tutorial_trains_within_budget():
    summary = run_page("docs/first-training.md")["summary"]
    assert 7 < summary.epsilon <= 8
    assert summary.accuracy > 0.5


def test_training_page_example_learns():
    assert run_page("docs/training.md")["summary"].accuracy > 0.8


def test_central_dp_config_reports_epsilon_without_sampling_amplification(tmp_path):
    (tmp_path / "coordinator.yaml").write_text(FIFTEEN_SITE_CONFIG)
    summary = simulate(load_config(tmp_path / "coordinator.yaml", ["aggregation.num_rounds=2"]))
    assert len(summary.site_epsilons) == 15
    assert {len(record.included) for record in summary.history} == {12}
    assert summary.epsilon == pytest.approx(5.3, abs=0.1)
    assert summary.privacy.server == "trusted"


def test_configuration_page_lists_every_setting():
    page = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    assert [
        path for path in iterate_key_paths(Config) if not re.search(rf"[`.]{path.rpartition('.')[2]}[`.]", page)
    ] == []


def test_commands_page_lists_every_command():
    page = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^<!-- help: (\w+) -->$", page, re.MULTILINE)) == sorted(COMMANDS)


def test_navigation_lists_every_page():
    navigation = (ROOT / "mkdocs.yml").read_text(encoding="utf-8")
    pages = [*ROOT.glob("docs/*.md"), *ROOT.glob("specs/*.md")]
    assert [page for page in pages if f": {page.relative_to(ROOT).as_posix()}\n" not in navigation] == []


def test_cited_source_paths_exist():
    # A digit after the first slash marks a domain label such as `secagg/1/p`, not a path.
    path_pattern = re.compile(r"`((?:secagg|dp|transport|fl|specs|tests|benchmarks|examples|docs)/(?!\d)[\w./-]*)`")
    citations = [(page.name, path) for page in PAGES for path in path_pattern.findall(page.read_text(encoding="utf-8"))]
    assert citations
    assert [(page_name, path) for page_name, path in citations if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
