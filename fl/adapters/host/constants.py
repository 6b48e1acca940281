"""The constants of a host's model: tensors that training does not change, so that no round may send or noise them.

Under DP the server must state them. A site could learn them only by running the app on its records, and it reports
nothing about that run but the noised update.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Self, cast

from secagg.errors import InputError, format_names
from secagg.fl.adapters.host.interface import Host, ModelArrays
from secagg.fl.adapters.host.torch_modules import get_module, get_state_tensors, map_state_keys
from secagg.fl.model_state import ModelState, get_statistic_names

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Constants:
    """The `constants` option.

    Attributes:
        patterns: Tensor names, or shell-style patterns for them.
        state_keys: The `state_dict` keys of the module, if one was given, for a model whose tensors have indices.
    """

    patterns: tuple[str, ...]
    state_keys: tuple[str, ...] = ()

    @classmethod
    def parse(cls, constants: Collection[str] | nn.Module, has_dp: bool) -> Self:
        """Return the listed patterns, or the frozen parameters of a module.

        Raises:
            InputError: `constants` has another type, or under DP is a module with a buffer whose role is unknown.
        """
        if (module := get_module(constants)) is not None:
            return cls(_list_frozen_names(module, has_dp), tuple(module.state_dict()))
        is_collection = isinstance(constants, Collection) and not isinstance(constants, str)
        names = list(cast(Collection[object], constants)) if is_collection else []
        if not is_collection or not all(isinstance(name, str) for name in names):
            raise InputError(f"constants must be a list of tensor names or a torch module, not {constants!r:.80}")
        return cls(tuple(map(str, names)))

    def select_names(self, model: ModelArrays) -> set[str]:
        """Return the constants of `model`, or raise `InputError` if a pattern matches no tensor or all are constant."""
        name_by_key = map_state_keys(self.state_keys, model)
        names: set[str] = set()
        for pattern in self.patterns:
            keys = [pattern] if pattern in name_by_key else [key for key in name_by_key if fnmatchcase(key, pattern)]
            if not keys:
                raise InputError(
                    f"constants lists {pattern!r:.80}, which matches none of the tensors {format_names(list(model))}"
                )
            names.update(name_by_key[key] for key in keys)
        if names and ModelState.from_arrays(model).trainable.keys() <= names:
            raise InputError("constants lists every floating-point tensor, so no round could change the model")
        return names


def create_missing_constants_error(host: Host, tensor_names: Sequence[str] = ()) -> InputError:
    """Return the error for DP without `constants`. `tensor_names` are the floating-point tensors, if known."""
    return InputError(
        f"DP adds noise to every tensor that sites send, and the server cannot see which of "
        f"{format_names(tensor_names) or 'them'} the sites' code leaves unchanged. Pass {host.server_name} "
        "`constants=[]` if training changes every floating-point tensor. Otherwise list the frozen weights and "
        "constant buffers, as in `constants=['backbone.*', '*.mask']`, or pass a torch module that is frozen as the "
        "sites freeze theirs"
    )


def _list_frozen_names(module: nn.Module, has_dp: bool) -> tuple[str, ...]:
    """Return the `state_dict` keys of the frozen parameters. Without DP it is safe to send every buffer."""
    from torch import nn

    # A site's code may keep a frozen part in eval mode, whichever mode it has on the server.
    frozen_prefixes = tuple(
        f"{name}."
        for name, part in module.named_modules(remove_duplicate=False)
        if {parameter.requires_grad for parameter in part.parameters()} == {False}
    )
    statistic_names = {name for name in get_statistic_names(module) if not name.startswith(frozen_prefixes)}
    tensors = get_state_tensors(module)
    parameters = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
    frozen_names = tuple(name for name, parameter in parameters.items() if not parameter.requires_grad)
    buffer_names = [
        name
        for name, tensor in tensors.items()
        if tensor.is_floating_point() and name not in parameters and name not in statistic_names
    ]
    if has_dp and buffer_names:
        frozen_text = f" and the frozen parameters {format_names(frozen_names)}" if frozen_names else ""
        raise InputError(
            f"the module in `constants` does not state whether training changes the buffers "
            f"{format_names(buffer_names)}: DP would add noise to a constant one, or lose the change of another. "
            f"Pass `constants` a list of the buffers that stay constant{frozen_text}. A name may be a pattern, such "
            "as 'backbone.*'"
        )
    return frozen_names
