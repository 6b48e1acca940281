"""Differential privacy: accountants, noise, clipping and the ledger."""

from secagg.dp.accounting.accountants import Accountant, GaussianAccountant, PldAccountant, RdpAccountant, epsilon
from secagg.dp.accounting.calibration import calibrate
from secagg.dp.accounting.events import Adjacency, GaussianEvent
from secagg.dp.accounting.gaussian import gdp_delta, gdp_epsilon, gdp_mu
from secagg.dp.accounting.state import AccountantState
from secagg.dp.budget.account import Account
from secagg.dp.budget.costs import Guarantee, noise_for
from secagg.dp.budget.ledger import Ledger
from secagg.dp.budget.overruns import Overruns, read_overruns
from secagg.dp.budget.sqlite_store import SqliteStore
from secagg.dp.budget.timing import Clock, FixedTimeStep
from secagg.dp.discrete.sampler import discrete_gaussian
from secagg.dp.mechanisms.central import central_round
from secagg.dp.mechanisms.client_level import ClientLevel
from secagg.dp.mechanisms.compact import CompactClientLevel
from secagg.dp.mechanisms.record_level import GroupLevel, RecordLevel, Records
from secagg.dp.noisy import NoisyEncoding
from secagg.dp.policy import PrivatePolicy

__all__ = [
    "Account",
    "Accountant",
    "AccountantState",
    "Adjacency",
    "ClientLevel",
    "Clock",
    "CompactClientLevel",
    "FixedTimeStep",
    "GaussianAccountant",
    "GaussianEvent",
    "GroupLevel",
    "Guarantee",
    "Ledger",
    "NoisyEncoding",
    "Overruns",
    "PldAccountant",
    "PrivatePolicy",
    "RdpAccountant",
    "RecordLevel",
    "Records",
    "SqliteStore",
    "calibrate",
    "central_round",
    "discrete_gaussian",
    "epsilon",
    "gdp_delta",
    "gdp_epsilon",
    "gdp_mu",
    "noise_for",
    "read_overruns",
]
