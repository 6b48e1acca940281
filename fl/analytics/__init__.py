"""Federated statistics: the figures of all sites' tables together, from one secure round. It does not import torch."""

from secagg.fl.analytics.coordinator import collect_statistics, collect_statistics_async, compute_statistics
from secagg.fl.analytics.encodings import QueryPrivacy
from secagg.fl.analytics.query import Query, load_query
from secagg.fl.analytics.results import Statistics
from secagg.fl.analytics.site import contribute_table, contribute_table_async
from secagg.fl.config.table import TableSettings

__all__ = [
    "Query",
    "QueryPrivacy",
    "Statistics",
    "TableSettings",
    "collect_statistics",
    "collect_statistics_async",
    "compute_statistics",
    "contribute_table",
    "contribute_table_async",
    "load_query",
]
