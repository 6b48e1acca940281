"""`secagg sum`: coordinate one secure sum of the sites' array files."""

import argparse
from functools import partial
from pathlib import Path

from secagg.dp import Guarantee
from secagg.dp.budget.costs import format_upper_bound
from secagg.encoding.base import Aggregate, Encoding
from secagg.encoding.fixed_point import MAX_WEIGHT, FixedPoint
from secagg.encoding.tensors import Layout
from secagg.errors import InputError, PlanError
from secagg.fl.cli.coordinator_files import CoordinatorFiles
from secagg.fl.cli.hosting import host_round
from secagg.fl.cli.output import format_table, print_result
from secagg.fl.cli.settings import add_coordinator_settings
from secagg.fl.cli.sum_summary import NO_PRIVACY_SUM_SUMMARY
from secagg.fl.config.coordinator import Config
from secagg.fl.config.run_plan import RunPlan
from secagg.fl.config.sections import Aggregation
from secagg.fl.storage.arrays import read_arrays, validate_suffix
from secagg.fl.storage.files import validate_path_unused
from secagg.fl.storage.sum_result import compute_mean, compute_sum, save_result
from secagg.planning.plans import plan
from secagg.transport import collect_sum_async
from secagg.validation import validate_int

_CLIP_KEY = "security.differential_privacy.l2_norm_clip"
_FLAGS = {
    "--bound": ("security.secure_aggregation.bound", "without DP, the maximum magnitude of a float (8)"),
    "--clip": (_CLIP_KEY, "with DP, the L2 norm to which each site's entire input is clipped (required)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="CONFIG", help="gives the roster, the network and the security")
    parser.add_argument("result", type=Path, metavar="RESULT", help="a new .npy, .npz or .safetensors file")
    parser.add_argument("--like", type=Path, required=True, metavar="FILE", help="has the inputs' shapes and dtypes")
    parser.add_argument("--mean", action="store_true", help="write the mean, not the sum")
    parser.add_argument("--max-weight", type=int, default=1, help="the maximum --weight of a site (1)")
    add_coordinator_settings(parser, _FLAGS)


def run_command(options: argparse.Namespace) -> None:
    coordinator_files = CoordinatorFiles(options.config, options.overrides)
    config = coordinator_files.config
    result_path = options.result
    layout = Layout.of(read_arrays(options.like))
    encoding, privacy = _create_encoding(coordinator_files, layout, options)
    validate_suffix(result_path, layout)
    validate_path_unused(result_path)
    error_bound = 0.0

    def save_aggregate(aggregate: Aggregate) -> str:
        nonlocal result_path, error_bound
        values, error_bound = compute_mean(aggregate) if options.mean else compute_sum(aggregate)
        result_path, digest = save_result(result_path, values)
        return digest

    collect = partial(collect_sum_async, coordinator_files.roster, encoding)
    log_path = result_path.with_name(f"{result_path.name}.audit.jsonl")
    aggregate, audit_head = host_round(collect, save_aggregate, coordinator_files, log_path, options)
    statistic = "mean" if options.mean else "sum"
    clip = config.security.differential_privacy.l2_norm_clip if privacy else None
    fields = {
        "result": str(result_path),
        "included": aggregate.included,
        "weight": aggregate.total_weight,
        "error_bound": error_bound,
        "error_bound_relative_to": "clipped inputs" if clip else "inputs",
        "clip": clip,
        "epsilon": privacy and privacy.epsilon,
        "audit_head": audit_head,
    }
    reference = f"the {statistic} of the {'clipped inputs, noise included' if clip else 'inputs'}"
    accuracy = f"with each value within {format_upper_bound(error_bound)} of {reference}" if error_bound else "exact"
    clipping = ""
    if clip:
        clipping = (
            f"each input with an L2 norm above {clip!r} was scaled down to it. Only its site knows by how much, so "
            f"the distance from the {statistic} of the unclipped inputs is unknown"
        )
    rows = {
        statistic: f"{result_path}, {accuracy}",
        "clipping": clipping,
        "included": f"{', '.join(aggregate.included)} ({len(aggregate.included)} of {len(coordinator_files.roster)})",
        "privacy": f"this sum alone: {privacy}" if privacy else NO_PRIVACY_SUM_SUMMARY,
        "audit": f"head {audit_head}",
    }
    print_result(options.json, fields, format_table(rows))


def _create_encoding(
    coordinator_files: CoordinatorFiles, layout: Layout, options: argparse.Namespace
) -> tuple[Encoding, Guarantee | None]:
    """Return the encoding of the sum, and its privacy guarantee, which is None without DP."""
    config = coordinator_files.config
    site_count = len(coordinator_files.roster)
    secure = config.security.secure_aggregation
    privacy = config.security.differential_privacy
    if not config.is_secure or config.is_dp_sgd:
        raise InputError(
            "a sum needs secure_aggregation enabled, and differential_privacy off or with `unit: client`. To use the "
            "settings of a record-level study, add `--set security.differential_privacy=null`"
        )
    round_plan = plan(site_count, secure.threat)
    if not config.unit:
        if any(override.startswith(f"{_CLIP_KEY}=") for override in options.overrides):
            raise InputError("--clip has no effect without differential privacy: enable that, or use --bound")
        max_weight = validate_int(options.max_weight, "--max-weight", 1, MAX_WEIGHT)
        fixed_point = FixedPoint(layout, secure.bound, (1, max_weight))
        try:
            fixed_point.codec(round_plan)
        except PlanError:
            raise InputError(f"--max-weight {options.max_weight} is too large for {site_count} sites") from None
        return fixed_point, None
    if layout.integer_count or options.max_weight != 1:
        raise InputError(
            "a sum with differential privacy takes floats only, and no weights: save integer arrays with a "
            "floating-point dtype, here and at each site, and omit --max-weight"
        )
    _validate_clipping_norm(config, layout)
    single_round_config = Config(security=config.security, aggregation=Aggregation(num_rounds=1))
    encoding = RunPlan(single_round_config, site_count).create_noisy_encoding(layout, "sum", site_count)
    guarantee = encoding.guarantee(round_plan, rounds=1, delta=privacy.target_delta)
    if privacy.target_epsilon and guarantee.epsilon > privacy.target_epsilon:
        epsilon = format_upper_bound(guarantee.epsilon)
        raise InputError(
            f"a sum at noise_multiplier {encoding.noise_multiplier:g} costs ε = {epsilon}, "
            f"which exceeds target_epsilon {privacy.target_epsilon:g}: remove one of the two settings"
        )
    return encoding, guarantee


def _validate_clipping_norm(config: Config, layout: Layout) -> None:
    """Require an explicit norm. The default suits model updates, and would silently scale down most other inputs."""
    secure = config.security.secure_aggregation
    if "bound" in secure.model_fields_set:
        clip = format_upper_bound(secure.bound * layout.float_count**0.5)
        raise InputError(
            "--bound (secure_aggregation.bound) has no effect with differential privacy, which limits the L2 norm of "
            f"each input. Replace it with `--clip {clip}`, which clips no input within ±{secure.bound:g}, or with a "
            "smaller norm for less noise"
        )
    if "l2_norm_clip" not in config.security.differential_privacy.model_fields_set:
        raise InputError(
            "a sum with differential privacy scales each input down to an L2 norm that you must choose. Add "
            "`--clip NORM`, or `l2_norm_clip: NORM` under `differential_privacy:`. The noise grows in proportion to it"
        )
