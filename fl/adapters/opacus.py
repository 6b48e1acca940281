"""The PLD accountant behind Opacus's accountant interface. Importing this module registers it as "secagg"."""

from collections.abc import Mapping
from typing import Any, TypedDict, Unpack

import torch
from opacus.accountants import IAccountant, register_accountant

from secagg.dp import GaussianEvent, PldAccountant
from secagg.errors import InputError
from secagg.validation import validate_format_version

__all__ = ["Accountant"]

MECHANISM = "secagg"
FORMAT_VERSION = 1
_COMPATIBLE_MECHANISMS = (MECHANISM, "prv", "rdp", "gdp")  # Opacus's own accountants store the same history


class _OpacusEpsilonOptions(TypedDict, total=False):
    """The tuning keywords of Opacus's own accountants."""

    alphas: list[float] | None
    eps_error: float
    delta_error: float | None
    poisson: bool


class Accountant(IAccountant):  # type: ignore[misc]
    """Bounds the ε of Poisson-sampled DP-SGD, for adding or removing one example.

    Attributes:
        history: A `(noise_multiplier, sampling_rate, step_count)` tuple for each run of equal steps.
    """

    def __init__(self) -> None:
        # This must be the only state, because Opacus's noise calibration assigns to it.
        self.history: list[tuple[float, float, int]] = []

    @classmethod
    def mechanism(cls) -> str:
        """Name this accountant for `PrivacyEngine(accountant=...)`.

        Returns:
            The registered name, "secagg".
        """
        return MECHANISM

    def __len__(self) -> int:
        return sum(step_count for _, _, step_count in self.history)

    def step(self, *, noise_multiplier: float, sample_rate: float) -> None:
        """Record one optimizer step.

        Args:
            noise_multiplier: The ratio of the noise's standard deviation to the clipping norm.
            sample_rate: The probability that an example is in the batch.

        Raises:
            InputError: An argument is out of range.
        """
        event = _create_event(noise_multiplier, sample_rate)
        parameters = (event.noise_multiplier, event.sampling_rate)
        step_count = 1
        if self.history and self.history[-1][:2] == parameters:
            step_count += self.history.pop()[2]
        self.history.append((*parameters, step_count))

    def get_epsilon(self, delta: float, **options: Unpack[_OpacusEpsilonOptions]) -> float:
        """Compute the privacy loss of all recorded steps.

        Args:
            delta: The δ of the guarantee.
            **options: Ignored. Opacus forwards its caller's other keywords, which tune its own accountants.

        Returns:
            An upper bound on ε, which is infinite if any step had no noise.

        Raises:
            InputError: `delta` is out of range.
        """
        events = [_create_event(*entry) for entry in self.history]
        return PldAccountant().compose(*events).epsilon(delta)

    def state_dict(self, destination: dict[str, Any] | None = None) -> dict[str, Any]:
        """Export the state for a checkpoint.

        Args:
            destination: The dictionary to fill. By default, a new one.

        Returns:
            A copy of the history, with the mechanism's name and the format version.
        """
        state: dict[str, Any] = super().state_dict(destination)
        state["version"] = FORMAT_VERSION
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the history with a saved one.

        Args:
            state_dict: The state of this accountant, or of Opacus's `prv`, `rdp` or `gdp` accountant.

        Raises:
            InputError: `state_dict` is invalid or has another format version. The history is unchanged.
        """
        if not isinstance(state_dict, Mapping) or state_dict.get("mechanism") not in _COMPATIBLE_MECHANISMS:
            names = ", ".join(_COMPATIBLE_MECHANISMS)
            raise InputError(f"state_dict is not the saved state of one of these accountants: {names}")
        if state_dict["mechanism"] == MECHANISM:
            validate_format_version(state_dict.get("version"), FORMAT_VERSION, "the saved state", InputError)
        match state_dict.get("history"):
            case [*entries] if all(isinstance(entry, list | tuple) and len(entry) == 3 for entry in entries):
                events = [_create_event(*entry) for entry in entries]
            case _:
                raise InputError("the saved history must be a list of (noise multiplier, sampling rate, steps)")
        self.history = [(event.noise_multiplier, event.sampling_rate, event.steps) for event in events]


def _create_event(*parameters: Any) -> GaussianEvent:
    """Accept tensors of one value too, as a noise scheduler or an adaptive optimizer may pass them."""
    numbers: list[Any] = [
        value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value for value in parameters
    ]
    return GaussianEvent(*numbers)


register_accountant(MECHANISM, Accountant, force=True)
