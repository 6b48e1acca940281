"""The result of `heterogeneity_gap`. It is in a separate module so that the report can import it without torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HeterogeneityGap:
    """The minimum training losses from which the heterogeneity gap Γ follows.

    Attributes:
        shared: L*, the loss of one model for all sites.
        separate: Σ (nₖ/n)·Lₖ*, the weighted loss of a separate model for each site.
        converged: Whether every fit converged. If not, Γ is an estimate.
    """

    shared: float
    separate: float
    converged: bool

    @property
    def gamma(self) -> float:
        """Γ, which is `shared - separate`."""
        return max(self.shared - self.separate, 0.0)  # Only an inexact fit can make the difference negative.

    def __str__(self) -> str:
        convergence_note = "" if self.converged else "; an estimate, as not every fit converged"
        return (
            f"Γ = {self.gamma:.4g} (minimum loss {self.shared:.4g} with one model, {self.separate:.4g} with one for "
            f"each site){convergence_note}"
        )
