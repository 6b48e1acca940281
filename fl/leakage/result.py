"""The scores of a leakage audit, and the picture of its reconstructions."""

import io
import math
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from secagg.dp import Guarantee
from secagg.encoding.tensors import Array

_MAX_COLUMNS = 10


@dataclass(frozen=True, repr=False)
class Reconstruction:
    """The outcome of attacking one view. Each array has a row for each original example.

    Attributes:
        candidates: The reconstructed input that is most similar to the original.
        error: Its root mean square error, as a fraction of the range of the inputs.
        correlation: Its correlation with the original.
        rank: The fraction of unseen examples of the same class that match a reconstructed input better than the
            original does: 0 for a successful attack, and 0.5 by chance.
    """

    candidates: Array
    error: Array
    correlation: Array
    rank: Array

    def compute_means(self) -> dict[str, float]:
        """Average the scores over the original examples.

        Returns:
            The means under the keys "error", "correlation" and "rank".
        """
        return {
            "error": float(self.error.mean()),
            "correlation": float(self.correlation.mean()),
            "rank": float(self.rank.mean()),
        }


@dataclass(frozen=True, repr=False)
class LeakageResult:
    """The result of `audit`.

    Attributes:
        originals: The scored examples, scaled to [0, 1] like the reconstructions.
        views: The outcome of each attack: "plain update", "masked upload", "secure sum", "DP sum" and "chance".
        privacy: The guarantee of the DP sum.
    """

    originals: Array
    views: dict[str, Reconstruction]
    privacy: Guarantee

    def picture(self) -> bytes:
        """Draw the originals in the first row, and the reconstructions from each view in the rows below.

        Returns:
            A PNG image.
        """
        row_count = len(self.views) + 1
        column_count = min(len(self.originals), _MAX_COLUMNS)
        figure = Figure((1.2 + 1.25 * column_count, 1.35 * row_count), layout="constrained")
        grid = figure.subplots(row_count, column_count, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
        for row, (name, view) in zip(grid, {"original": None, **self.views}.items(), strict=True):
            row[0].set_ylabel(name, rotation=0, ha="right", va="center")
            examples = view.candidates if view else self.originals
            for index, axes in enumerate(row):
                axes.imshow(_convert_to_image(examples[index]), cmap="gray", vmin=0, vmax=1, aspect="auto")
                if view:
                    axes.set_xlabel(f"error {view.error[index]:.2f}, rank {view.rank[index]:.0%}", fontsize=7.5)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png")
        return buffer.getvalue()


def _convert_to_image(example: Array) -> Array:
    """Return three channels as RGB, a vector whose length is a perfect square as a square, and the rest as rows."""
    example = np.atleast_1d(example.squeeze()).clip(0, 1)
    if example.ndim == 3 and 3 in (example.shape[0], example.shape[2]):
        return np.moveaxis(example, 0, 2) if example.shape[0] == 3 else example
    side = math.isqrt(example.size)
    return example.reshape(-1, side if example.shape == (side * side,) else example.shape[-1])
