"""A site's side of keeping its model equal to the coordinator's."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from torch import Tensor, nn

from secagg import wire
from secagg.crypto.primitives import sha256
from secagg.errors import InputError
from secagg.fl.model_state import ModelState
from secagg.fl.rounds.requests import ModelReply, ModelRequest
from secagg.fl.rounds.single_phase import SinglePhaseClient
from secagg.fl.rounds.train import Context
from secagg.fl.shared_model import SharedModel
from secagg.protocol.messages import Buffer, Phase

_MIN_PRETRAINED_VALUES = 1 << 16  # a smaller tensor is cheap to download once


class ModelQueryClient(SinglePhaseClient):
    """The site's side of a `ModelQuery`."""


class SiteModel(SharedModel):
    """A site's model. It reports the tensors that the site's training changes, so that no change is lost.

    A digest lets the coordinator test guesses of a tensor. The site therefore reveals one, or compares with one, only
    for a constant that came from the coordinator, or for the initial value of a large frozen parameter. Any other may
    depend on the records, as a class weight or a running mean does, so the coordinator must replace it first.
    """

    _own_statistic_names: frozenset[str] = frozenset()
    _public_names: frozenset[str] = frozenset()
    _evaluated_model: Buffer = b""

    def __init__(self, module: nn.Module, statistic_names: Iterable[str] = ()) -> None:
        super().__init__(module, statistic_names)
        self.compute_tensor_digests()  # before any training
        self._public_names = frozenset(
            name
            for name, constant in self.state.constants.items()
            if isinstance(constant, nn.Parameter) and constant.numel() >= _MIN_PRETRAINED_VALUES
        )

    def compute_constants_digest(self) -> bytes:
        if private_names := [name for name in self.constant_names if name not in self._public_names]:
            raise InputError(f"the coordinator has not sent the constant {private_names[0]!r} to this site")
        return super().compute_constants_digest()

    def load_constants(self, data: bytes) -> list[str]:
        loaded_names = super().load_constants(data)
        self._public_names = self._public_names.union(loaded_names)
        return loaded_names

    def detect_statistics(self, run_trial: Callable[[], object] | None) -> list[str]:
        """Return the constants that `run_trial` changes, and report them as statistics from now on."""
        self._add_own_statistics(self.statistic_names)
        if run_trial is None:
            return []
        saved_variables = {name: tensor.detach().clone() for name, tensor in self.state.variables.items()}
        with suppress(Exception):  # with the round's own settings it may work, or else it fails in the round
            run_trial()
        changed_names = self.find_changed_constants(self.state)
        self._add_own_statistics(changed_names)
        self.assign_variables(saved_variables)
        return changed_names

    def validate_shapes(self, state: ModelState[Tensor]) -> None:
        """Raise `InputError` if training resized or removed a variable of the current `state`."""
        variables = state.variables
        for name, template in self.template.variables.items():
            if name not in variables or variables[name].shape != template.shape:
                raise InputError(f"training resized the tensor {name!r}, so its change cannot be averaged")

    def validate_constants(self, state: ModelState[Tensor]) -> None:
        """Raise `InputError` if training changed a constant. The coordinator's next query then reports it."""
        if changed_names := self.find_changed_constants(state):
            self._add_own_statistics(changed_names)
            raise InputError(
                f"training changed {changed_names[0]!r}, which this round treats as a constant; later rounds send it. "
                "To send it from the first round, add it to Task.statistics"
            )

    def create_query_client(self, request: ModelRequest, can_evaluate: bool) -> ModelQueryClient:
        """Return the state machine that answers `request`, or raise `InputError` if the tensors' names differ."""
        self.set_statistic_names(request.statistic_names)
        self._validate_names(request.constant_names, self.constant_names)

        def create_reply(_: object) -> bytes:
            own_names = tuple(sorted(self._own_statistic_names))
            digests = tuple(self._digests[name] if name in self._public_names else b"" for name in self.constant_names)
            return wire.pack(ModelReply(own_names, digests, can_evaluate))

        return ModelQueryClient(Phase.UPLOAD if request.has_constants else Phase.ADVERTISE, create_reply)

    def resolve_context(self, context: Context) -> Buffer:
        """Adopt the round's statistics, and return its model, which the context omits after an evaluation."""
        round_config = context.round_config
        self.set_statistic_names(round_config.statistics)
        model = context.model
        if round_config.evaluated_model:
            model = self._evaluated_model
            if sha256(memoryview(model)).hex() != round_config.evaluated_model:
                raise InputError("the round omits the model of the last evaluation, and this site does not have it")
        self._evaluated_model = model if round_config.evaluate else b""
        return model

    def _discard_records(self, names: Collection[str]) -> None:
        super()._discard_records(names)
        self._public_names = self._public_names.difference(names)

    def _add_own_statistics(self, names: Iterable[str]) -> None:
        self._own_statistic_names = self._own_statistic_names.union(names)
