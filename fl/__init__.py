"""A thin federated trainer on torch, adapters for other stacks, and the command line."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from secagg.fl.client.callbacks import SiteCallback
    from secagg.fl.client.participation import NoFinalModel
    from secagg.fl.client.site import Site
    from secagg.fl.config.coordinator import Config, load_config
    from secagg.fl.config.site_policy import SitePolicy
    from secagg.fl.normalization import Normalize
    from secagg.fl.rounds.results import RoundRecord, Summary
    from secagg.fl.server.coordinator import Coordinator, CoordinatorCallback
    from secagg.fl.simulation import Federation, simulate
    from secagg.fl.task import Task, TaskError
    from secagg.fl.training_round import TrainingRound

__all__ = [
    "Config",
    "Coordinator",
    "CoordinatorCallback",
    "Federation",
    "NoFinalModel",
    "Normalize",
    "RoundRecord",
    "Site",
    "SiteCallback",
    "SitePolicy",
    "Summary",
    "Task",
    "TaskError",
    "TrainingRound",
    "load_config",
    "simulate",
]
_MODULE_BY_NAME = {
    "Config": "config.coordinator",
    "Coordinator": "server.coordinator",
    "CoordinatorCallback": "server.coordinator",
    "Federation": "simulation",
    "NoFinalModel": "client.participation",
    "Normalize": "normalization",
    "RoundRecord": "rounds.results",
    "Site": "client.site",
    "SiteCallback": "client.callbacks",
    "SitePolicy": "config.site_policy",
    "Summary": "rounds.results",
    "Task": "task",
    "TaskError": "task",
    "TrainingRound": "training_round",
    "load_config": "config.coordinator",
    "simulate": "simulation",
}


def __getattr__(name: str) -> object:
    """Import each name on first use, so that programs that do not train start without torch."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'secagg.fl' has no attribute {name!r}")
    return getattr(import_module(f"secagg.fl.{_MODULE_BY_NAME[name]}"), name)
