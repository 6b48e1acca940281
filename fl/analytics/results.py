"""The result of a query."""

from dataclasses import asdict, dataclass, field
from fractions import Fraction
from typing import TYPE_CHECKING, Self

import numpy as np

from secagg.dp import Guarantee
from secagg.dp.mechanisms.statistic import Statistic
from secagg.encoding.base import Aggregate
from secagg.errors import ProtocolViolation
from secagg.fl.analytics.encodings import QueryEncoding
from secagg.fl.analytics.estimates import Figures, NoiseModel
from secagg.fl.analytics.figures import compute_figures
from secagg.fl.analytics.query import Query
from secagg.fl.analytics.summary import format_text_table, list_tables
from secagg.fl.analytics.sums import EXACT_SCALE
from secagg.fl.storage.files import FilePath
from secagg.planning.plans import Plan

if TYPE_CHECKING:
    import pandas as pd

_MAX_ROW_COUNT = 1 << 47  # times the cells of a query, it fits an int64


@dataclass(frozen=True)
class Statistics:
    """The figures of the pooled table.

    Attributes:
        figures: "rows", "columns" and the other keys that the statistics guide lists, as JSON values.
        included: The sites in the result.
        privacy: The guarantee of this query alone, or None without differential privacy.
        max_group_size: At the group level, the maximum number of a group's rows that count.
    """

    figures: Figures = field(repr=False)
    included: list[str]
    privacy: Guarantee | None = None
    max_group_size: int | None = None

    @classmethod
    def _from_aggregate(cls, query: Query, encoding: QueryEncoding, plan: Plan, aggregate: Aggregate) -> Self:
        if not isinstance(encoding, Statistic):
            sums = np.array([Fraction(value, EXACT_SCALE) for value in aggregate.integers])
            if max(abs(sums)) > _MAX_ROW_COUNT:  # each row adds at most 1
                raise ProtocolViolation(f"a sum exceeds {_MAX_ROW_COUNT} rows: a site's upload is not a table's sums")
            return cls(compute_figures(query, sums, NoiseModel(0)), aggregate.included)
        noise = NoiseModel(encoding.get_noise_deviation(plan, len(aggregate.included)))
        guarantee = encoding.guarantee(plan, rounds=1, delta=encoding.delta)
        max_group_size = getattr(encoding, "max_group_size", None)
        return cls(compute_figures(query, aggregate.sum, noise), aggregate.included, guarantee, max_group_size)

    def to_dict(self) -> Figures:
        """Convert the result to the object that `secagg stats --json` prints.

        Returns:
            `figures`, with "included" and "privacy".
        """
        privacy = self.privacy and asdict(self.privacy) | {"max_group_size": self.max_group_size}
        return self.figures | {"included": self.included, "privacy": privacy}

    def to_frame(self) -> pd.DataFrame:
        """Tabulate the columns' figures. It needs pandas.

        Returns:
            A data frame with the count, missing count, mean and standard deviation of each column.
        """
        import pandas as pd

        frame = pd.DataFrame.from_dict(self.figures["columns"], orient="index")
        return frame.reindex(columns=["count", "missing", "mean", "std"])

    def write_page(self, path: FilePath) -> None:
        """Write an HTML page with tables and charts. It has no scripts and no external resources.

        Args:
            path: The file. A different existing file is kept as a backup.

        Raises:
            StorageError: The file cannot be written.
        """
        from secagg.fl.report.statistics import write_statistics_page

        write_statistics_page(path, self.to_dict(), list_notes(self), list_tables(self.figures))

    def __str__(self) -> str:
        return "\n\n".join([*map(format_text_table, list_tables(self.figures)), "\n".join(list_notes(self))])


def list_notes(statistics: Statistics) -> list[str]:
    notes = [f"Sites: {', '.join(statistics.included)}."]
    if not statistics.privacy:
        return [*notes, "No differential privacy: a small count or an extreme value may identify a person."]
    notes.append(f"Privacy of this query alone: {statistics.privacy}.")
    notes.append("Each [low, high] is a 95% interval for the figure without noise. It does not include sampling error.")
    if statistics.max_group_size:
        notes.append(f"At most {statistics.max_group_size} rows of each group are counted.")
    return notes
