"""Server algorithms: what a round asks of the sites, and how their mean changes the model."""

from secagg.fl.algorithms.base import Algorithm
from secagg.fl.algorithms.fedavg import FedAdam, FedAvg, FedProx
from secagg.fl.algorithms.fednova import FedNova
from secagg.fl.algorithms.robust import Krum, Median, TrimmedMean
from secagg.fl.rounds.results import AggregationResult

__all__ = ["AggregationResult", "Algorithm", "FedAdam", "FedAvg", "FedNova", "FedProx", "Krum", "Median", "TrimmedMean"]
