"""The settings that a report lists: those that had an effect on the run."""

from collections.abc import Iterator, Mapping

from secagg.dp.budget.costs import CLIENT
from secagg.fl.config.coordinator import Config

# A report is shared with others, so it omits paths, addresses and the task's arguments. The study is in its title.
_EXCLUDED_SETTINGS = {"roster", "output", "task", "network", "simulation", "initial_weights", "study"}
_GRADIENT_STEP_SETTINGS = {"batch_size", "learning_rate", "learning_rate_decay"}


def list_applied_settings(config: Config) -> dict[str, object]:
    """Return the value of each dotted key that applied to the run."""
    unused_keys = set(_iterate_unused_keys(config))
    settings = _flatten_settings(config.model_dump(exclude=_EXCLUDED_SETTINGS, exclude_none=True))
    return {key: value for key, value in settings if key not in unused_keys}


def _iterate_unused_keys(config: Config) -> Iterator[str]:
    has_weights = not config.unit and not (config.compression.bits and config.is_robust)
    for key, is_used in {
        "aggregation.proximal_mu": config.aggregation.algorithm == "FedProx",
        "aggregation.group_size": config.is_robust and config.is_secure,
        "aggregation.poisoned": config.is_robust,
        "local_training.momentum": config.local_training.optimizer == "SGD",
        "security.secure_aggregation.bound": not config.unit and not config.compression.bits,
        "security.secure_aggregation.min_examples": has_weights,
        "security.secure_aggregation.max_examples": has_weights,
    }.items():
        if not is_used:
            yield key
    if config.unit not in (None, CLIENT):  # a round is one gradient step, with no local training
        yield from (f"local_training.{key}" for key, _ in config.local_training if key not in _GRADIENT_STEP_SETTINGS)
    compression_fields = type(config.compression).model_fields  # each default switches its method off
    yield from (f"compression.{key}" for key, value in config.compression if value == compression_fields[key].default)


def _flatten_settings(section: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield each dotted key path with its value. A disabled section yields only `enabled`."""
    for key, value in section.items():
        if isinstance(value, dict):
            subsection = {"enabled": False} if value.get("enabled") is False else value
            yield from _flatten_settings(subsection, f"{prefix}{key}.")
        else:
            yield prefix + key, value
