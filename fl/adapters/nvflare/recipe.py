"""Adds secure aggregation to one of NVFlare's FedAvg recipes."""

from collections.abc import Collection
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from nvflare.apis.filter import Filter
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.recipe.spec import Recipe

from secagg.errors import InputError
from secagg.fl.adapters.host.aggregation_spec import MetricBounds
from secagg.fl.adapters.host.aggregator import DEFAULT_BOUND, DEFAULT_WEIGHT_RANGE
from secagg.fl.adapters.host.constants import Constants, create_missing_constants_error
from secagg.fl.adapters.host.ties import TiedNames, Ties
from secagg.fl.adapters.nvflare.aggregator import SecureModelAggregator, create_aggregator
from secagg.fl.adapters.nvflare.internals import HOST, find_guard, get_job, list_controllers
from secagg.planning.plans import ThreatModel
from secagg.protocol.identity import Identity, Roster
from secagg.validation import validate_float

if TYPE_CHECKING:
    from torch import nn

ROSTER_FILE_NAME = "roster.yaml"
_MODEL_TASKS = [AppConstants.TASK_TRAIN, AppConstants.TASK_VALIDATION, AppConstants.TASK_SUBMIT_MODEL]


def add_secure_aggregation(
    recipe: Recipe,
    *,
    roster: str = ROSTER_FILE_NAME,
    metrics: MetricBounds | None = None,
    bound: float = DEFAULT_BOUND,
    weight_range: tuple[int, int] = DEFAULT_WEIGHT_RANGE,
    precision: float | None = None,
    constants: Collection[str] | nn.Module | None = None,
    tied: TiedNames | nn.Module | None = None,
    threat: ThreatModel | None = None,
    clip: float | None = None,
    noise_multiplier: float | None = None,
    timeout: float = 300.0,
) -> None:
    """Make a FedAvg recipe average its sites' models in secure rounds. Each site needs a `SecureSite`.

    Args:
        recipe: The recipe, after any call of `set_per_site_config`. It is modified.
        roster: The path of the roster on the server, relative to its `local` directory.
        metrics: The metrics to average, each with its maximum absolute value, or a list of those.
        bound: The maximum absolute change to one model value in a round.
        weight_range: The minimum and maximum `NUM_STEPS_CURRENT_ROUND` of a site.
        precision: The accepted error of each model value. By default, at most 2e-6.
        constants: The tensors that the sites' training does not change: names, patterns such as `"backbone.*"`, or a
            torch module with the same frozen parameters. They are neither sent nor noised. Required with `clip`.
        tied: The groups of names that refer to one tensor, as in `[["embedding.weight", "head.weight"]]`, or a torch
            module with the same ties. Each group is sent and noised once. Required with `clip` if the initial model has
            identical tensors, unless `constants` is a module.
        threat: The colluders and dropouts to tolerate. By default, `ThreatModel()`.
        clip: The clipping norm for client-level DP. Under DP, sites have equal weights and send no metrics.
        noise_multiplier: The ratio of the noise's standard deviation to `clip`. Required with `clip`.
        timeout: The maximum seconds to wait for a site in each phase, not counting its training.

    Raises:
        InputError: `recipe` is unsupported, or an option is invalid or conflicts with another.
    """
    controller = _get_controller(recipe)
    if controller.stop_condition and (stop_metric := controller.stop_condition[0]) not in (metrics or {}):
        raise InputError(f"the recipe's stop_cond needs the metric {stop_metric!r}: list it in `metrics`")
    ties = Ties.parse(tied, constants, has_dp=clip is not None)
    options: dict[str, Any] = {
        "train_metrics": metrics,
        "bound": bound,
        "weight_range": weight_range,
        "precision": precision,
        "constants": None
        if constants is None
        else sorted(Constants.parse(constants, has_dp=clip is not None).patterns),
        "tied": ties and list(map(list, ties.groups)),
        "threat": threat and asdict(threat),
        "clip": clip,
        "noise_multiplier": noise_multiplier,
    }
    create_aggregator(Roster.of([Identity.generate("site")]), options)  # rejects an option before the job is submitted
    if constants is None and clip is not None:
        raise create_missing_constants_error(HOST)
    controller.aggregator = SecureModelAggregator(str(roster), validate_float(timeout, "timeout"), options)
    recipe.add_client_input_filter(SecureSiteFilter(), tasks=_MODEL_TASKS)
    job = get_job(recipe)
    job.set_app_packages([*job.job.app_packages, "secagg"])  # or NVFlare would copy the library's source into the job


class SecureSiteFilter(Filter):  # type: ignore[misc]
    """Fails a task before the script runs if the site has no `SecureSite`, so that no result is sent in plaintext."""

    def process(self, shareable: Shareable, fl_ctx: FLContext) -> Shareable:
        """Return `shareable` unchanged, or raise `InputError`."""
        if find_guard(fl_ctx.get_engine()) is None:
            raise InputError("this job needs SecureSite in the site's privacy.json, or SecureSimEnv in a simulation")
        return shareable


def _get_controller(recipe: Recipe) -> FedAvg:
    controllers = list_controllers(get_job(recipe)) if isinstance(recipe, Recipe) else []
    # A subclass, such as FedOpt's, may override the aggregation.
    fedavg_controllers = [controller for controller in controllers if type(controller) is FedAvg]
    if len(fedavg_controllers) != 1:
        raise InputError(f"recipe has type {type(recipe).__name__}; expected a recipe with NVFlare's FedAvg controller")
    [controller] = fedavg_controllers
    for name in ("aggregator", "exclude_vars", "aggregation_weights"):
        if getattr(controller, name):
            raise InputError(f"the recipe sets `{name}`, which secure aggregation would ignore")
    return controller
