"""Small runs of the ResNet, LoRA and segmentation examples, as separate processes over TLS."""

import json
import subprocess
import sys

from tests.support.docs import ROOT, run_page


def test_examples_train_and_evaluate_at_the_sites():
    """It is one test, since the three share the start-up of the process from which their parties are forked."""
    command = [sys.executable, "-m", "benchmarks.studies.example_deployments", "--small"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    results = json.loads(process.stdout)
    resnet, lora, segmentation = (results[name]["rounds"] for name in ("resnet", "lora", "segmentation"))
    assert all(len(record["included"]) == 3 for record in (*resnet, *lora, *segmentation))
    assert resnet[-1]["site_metrics"].keys() == {"loss", "accuracy"}
    assert lora[-1]["training_loss"] < lora[0]["training_loss"]  # one round gains too little against dropout noise
    assert lora[-1]["site_metrics"].keys() == {"loss", "accuracy", "auroc"}
    assert 1 < lora[1]["bytes_out"] / 3 / results["lora"]["adapter_bytes"] <= 1.1
    assert segmentation[-1]["site_metrics"]["dice"] > 0.7


def test_tasks_page_trains_with_each_step():
    page = run_page("docs/tasks.md")
    assert all(summary.site_metrics["auroc"] > 0.9 for summary in page["summaries"])
