"""`secagg simulate`: train among simulated sites in one process."""

import argparse

from secagg.fl.cli.output import print_result
from secagg.fl.cli.settings import TASK_FLAGS, add_overrides

_PRIVACY = "security.differential_privacy"
_FLAGS = TASK_FLAGS | {
    "--sites": ("simulation.sites", "how many sites (5)"),
    "--alpha": ("simulation.alpha", "of the Dirichlet split: the smaller, the more the sites differ (0.5)"),
    "--rounds": ("aggregation.num_rounds", "how many rounds (30)"),
    "--epochs": ("local_training.epochs", "local epochs in each round (3)"),
    "--fraction": ("aggregation.fraction_fit", "the share of sites in each round (1)"),
    "--epsilon": (f"{_PRIVACY}.target_epsilon", "train with differential privacy, at this ε"),
    "--noise-multiplier": (f"{_PRIVACY}.noise_multiplier", "train with differential privacy, with this noise"),
    "--unit": (f"{_PRIVACY}.unit", "what it protects: record (the default without CONFIG) or client"),
    "--seed": ("simulation.seed", "for the split, the first weights and the dropouts; never for masks or noise"),
    "--output": ("output", "a directory for the final model, the report and a chart of the split"),
}
# DP-SGD that suits the digits. Each site's batch is about a fifth of its 290 records.
_RECORD_LEVEL_DEMO = [
    f"{_PRIVACY}.unit=record",
    f"{_PRIVACY}.sampling_rate=0.2",
    "aggregation.num_rounds=100",
    "local_training.batch_size=58",
    "local_training.learning_rate=1",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG", help="a coordinator's file; its address is not used")
    add_overrides(parser, _FLAGS)
    parser.add_argument("--gap", action="store_true", help="also find the heterogeneity gap Γ, by a fit for each site")


def run_command(options: argparse.Namespace) -> None:
    from secagg.fl.config.coordinator import load_config

    config = load_config(options.config, [*_list_implied_overrides(options), *options.overrides])

    import torch

    from secagg.fl.cli.progress import ProgressReporter
    from secagg.fl.heterogeneity import heterogeneity_gap
    from secagg.fl.simulation import Federation, load_configured_task, run_federation, write_simulation_report

    torch.set_num_threads(1)  # the sites are threads already
    task = load_configured_task(config)
    with ProgressReporter(options.json, config.aggregation.num_rounds) as reporter:
        federation = Federation(config, task, reporter)
        summary = run_federation(federation)
    shards = [site.data for site in federation.sites.values()]
    fields = summary.as_json()
    lines = [str(summary)]
    gap = heterogeneity_gap(task, shards) if options.gap else None
    if gap:
        fields["gap"] = {"gamma": gap.gamma, **vars(gap)}
        lines.append(f"gap       {gap}")
    if config.output:
        lines.append(f"report    {write_simulation_report(config.output, federation, summary, gap)}")
    print_result(options.json, fields, "\n".join(lines))


def _list_implied_overrides(options: argparse.Namespace) -> list[str]:
    overrides = dict(override.partition("=")[::2] for override in options.overrides)
    if not overrides.keys() & {f"{_PRIVACY}.target_epsilon", f"{_PRIVACY}.noise_multiplier"}:
        return []
    is_demo = options.config is None and overrides.get(f"{_PRIVACY}.unit", "record").lower() == "record"
    return [f"{_PRIVACY}.enabled=true", *(_RECORD_LEVEL_DEMO if is_demo else [])]
