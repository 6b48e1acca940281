"""`secagg leakage`: run the leakage audit on a task."""

import argparse
from pathlib import Path

from secagg.fl.cli.output import print_result
from secagg.fl.cli.settings import TASK_FLAGS, parse_task_arguments
from secagg.validation import validate_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--task", help=f"{TASK_FLAGS['--task'][1]} (the digits)")
    parser.add_argument("--task-arg", action="append", default=[], metavar="NAME=VALUE", help="its keyword argument")
    parser.add_argument("--weights", metavar="FILE", help="a model.safetensors to attack instead of the initial model")
    parser.add_argument("--sites", type=int, default=5, help="the number of sites in a sum (5)")
    parser.add_argument("--examples", type=int, default=1, help="the number of examples in a site's update (1)")
    parser.add_argument("--epsilon", type=float, default=3.0, help="the ε of the one DP sum, at δ = 1e-5 (3)")
    parser.add_argument("--steps", type=int, default=300, help="the number of optimizer steps in each attack (300)")
    parser.add_argument("--seed", type=int, default=0, help="for the examples and weights; never for masks or noise")
    parser.add_argument("--output", type=Path, default=Path(), metavar="DIR", help="the directory for leakage.png (.)")


def run_command(options: argparse.Namespace) -> None:
    import torch

    from secagg.fl.leakage import audit
    from secagg.fl.model_serialization import load_state_dict, read_tensors
    from secagg.fl.simulation import DEFAULT_TASK
    from secagg.fl.storage.files import write_result
    from secagg.fl.task import load_task

    torch.manual_seed(validate_int(options.seed, "seed", 0, 1 << 40))
    task = load_task(options.task or DEFAULT_TASK, parse_task_arguments(options.task_arg))
    if options.weights:
        load_state_dict(task.model, read_tensors(options.weights))
    result = audit(
        task,
        sites=options.sites,
        examples=options.examples,
        epsilon=options.epsilon,
        steps=options.steps,
        seed=options.seed,
    )
    picture_path = options.output / "leakage.png"
    write_result(picture_path, result.picture(), private=True)

    means = {name: view.compute_means() for name, view in result.views.items()}
    lines = [
        f"{'attack on':<14} error  correlation  rank",
        *("{:<14} {error:5.3f} {correlation:12.2f} {rank:5.0%}".format(name, **row) for name, row in means.items()),
        "\nRank is the share of unseen examples that match a reconstruction better than its original does:",
        f"0% at best, and 50% by chance (roughly: these are means of {len(result.originals)} examples).",
        f"DP sum: {result.privacy}",
        f"{picture_path} shows the reconstructions, and the real examples above them.",
    ]
    fields = {
        "views": means,
        "epsilon": result.privacy.epsilon,
        "delta": result.privacy.delta,
        "picture": str(picture_path),
    }
    print_result(options.json, fields, "\n".join(lines))
