"""Creates the algorithm and the cohort selector that a config names."""

from torch import nn

from secagg.errors import InputError
from secagg.fl.algorithms.base import Algorithm
from secagg.fl.algorithms.dp_sgd import DpSgd
from secagg.fl.algorithms.fednova import FedNova
from secagg.fl.algorithms.robust import RobustAlgorithm
from secagg.fl.algorithms.selection import PowerOfChoiceSelector, UniformSelector
from secagg.fl.clipping.isolation import validate_per_example_model
from secagg.fl.config.coordinator import Config
from secagg.fl.config.references import import_reference
from secagg.fl.rounds.progress import Progress


def create_algorithm(config: Config, model: nn.Module) -> Algorithm:
    """Return the built-in or `module:Class` algorithm of `config`, or raise `InputError` if it cannot train `model`."""
    name = config.aggregation.algorithm
    algorithm_type = import_reference(name if ":" in name else f"secagg.fl.algorithms:{name}", "algorithm", "class")
    if not (isinstance(algorithm_type, type) and issubclass(algorithm_type, Algorithm)):
        raise InputError(f"aggregation.algorithm={name} must be a subclass of secagg.fl.algorithms.Algorithm")
    _validate_base_class(algorithm_type, config)
    try:
        algorithm = algorithm_type(config)
    except TypeError as error:
        raise InputError(f"aggregation.algorithm={name} cannot be created from the config: {error}") from error
    if not config.is_dp_sgd:
        return algorithm
    validate_per_example_model(model)
    return DpSgd(algorithm)


def create_selector(config: Config, progress: Progress) -> UniformSelector:
    """Return the selector of `aggregation.selection`, which keeps its state in `progress`."""
    if config.aggregation.selection == "PowerOfChoice":
        return PowerOfChoiceSelector(config, progress)
    return UniformSelector()


def _validate_base_class(algorithm_type: type[Algorithm], config: Config) -> None:
    """`Config` checks algorithms by name, so a subclass could otherwise fail only after the sites were charged."""
    setting = f"aggregation.algorithm={config.aggregation.algorithm}"
    if issubclass(algorithm_type, FedNova) and config.unit:
        raise InputError(f"{setting} extends FedNova, which needs step counts that sites do not send under DP")
    if issubclass(algorithm_type, RobustAlgorithm) and not config.is_robust and (config.is_secure or config.unit):
        raise InputError(
            f"{setting} extends a robust rule, which needs several rows. A custom algorithm receives several only "
            "in plaintext without DP: secure groups are formed for Krum, TrimmedMean and Median alone"
        )
