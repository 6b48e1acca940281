"""The encoding of a query's round. It holds the query, so a site can refuse before any site is charged."""

import secrets
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from secagg.crypto.masks import Lanes
from secagg.crypto.primitives import Entropy
from secagg.dp import noise_for
from secagg.dp.mechanisms.statistic import GroupStatistic, Statistic, compute_clip
from secagg.encoding import modular
from secagg.encoding.base import Aggregate, Update
from secagg.encoding.tensors import Layout, Tensor
from secagg.errors import InputError
from secagg.fl.analytics.query import Query
from secagg.planning.plans import Plan
from secagg.validation import validate_int

_DEFAULT_STUDY = "statistics"


@dataclass(frozen=True)
class QueryPrivacy:
    """The differential privacy of one query.

    Attributes:
        epsilon: The ε of this query alone.
        delta: Its δ.
        max_group_size: If set, each group of rows is protected, and at most this many random rows of a group count.
            Otherwise each row is protected.
        study: The name under which the sites' ledgers list the query.
    """

    epsilon: float
    delta: float = 1e-5
    max_group_size: int | None = None
    study: str = ""


@dataclass(frozen=True)
class ExactStatistic:
    """The encoding of a query without noise. An input is an array of Python integers of up to 200 bits."""

    kind: ClassVar[str] = "exact-statistic"

    layout: Layout
    query: str

    def codec(self, plan: Plan) -> _ExactCodec:
        return _ExactCodec(self.layout, plan.clients)


type QueryEncoding = ExactStatistic | Statistic


class _ExactCodec:
    bits = 64
    words = 0

    def __init__(self, layout: Layout, client_count: int) -> None:
        self._layout = layout
        self._client_count = client_count
        self.length = layout.float_count * modular.MAX_WORDS

    def encode(self, update: Update, out: Lanes, entropy: Entropy) -> None:
        if np.shape(update.values) != (self._layout.float_count,):
            raise InputError(f"the query takes {self._layout.float_count} sums")
        words = out.view("<i8").reshape(-1, modular.MAX_WORDS)
        modular.split_exact_integers(update.values, words, self._client_count, entropy)

    def decode(self, total: Lanes, included: list[str]) -> Aggregate:
        integers = modular.combine_exact_words(total.view("<i8").reshape(-1, modular.MAX_WORDS))
        return Aggregate(included, 1, 0.0, self._layout, np.empty(0), 1.0, integers)


def create_layout(query: Query) -> Layout:
    return Layout(False, (Tensor("", "float64", (query.value_count,)),))


def create_encoding(query: Query, privacy: QueryPrivacy | None) -> QueryEncoding:
    """Return the encoding of a new round, or raise `InputError` for invalid `privacy`."""
    layout = create_layout(query)
    text = query.model_dump_json(exclude_unset=True)
    if privacy is None:
        return ExactStatistic(layout, text)
    noise_multiplier = noise_for(epsilon=privacy.epsilon, delta=privacy.delta, steps=1)
    group_size = 1 if privacy.max_group_size is None else validate_int(privacy.max_group_size, "max_group_size", 1)
    clip = compute_clip(query.squared_sensitivity * group_size**2)
    study = privacy.study or _DEFAULT_STUDY
    fields = (layout, clip, noise_multiplier, text, study, f"query-{secrets.token_hex(8)}", privacy.delta)
    return Statistic(*fields) if privacy.max_group_size is None else GroupStatistic(*fields, group_size)
