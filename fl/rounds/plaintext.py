"""Rounds without secure aggregation. They run only if the coordinator's config and the site's policy allow them."""

from functools import partial

import numpy as np
import safetensors.numpy

from secagg.encoding.base import Update
from secagg.encoding.fixed_point import MAX_WEIGHT
from secagg.encoding.tensors import Layout
from secagg.errors import InputError, MalformedMessage
from secagg.fl.rounds.requests import PlaintextRequest
from secagg.fl.rounds.single_phase import SinglePhaseClient, SinglePhaseServer
from secagg.fl.rounds.train import get_update_length
from secagg.planning.plans import get_default_dropouts
from secagg.protocol.messages import Phase

_WEIGHT_KEY = "__weight__"
_INDICES_KEY = "__positions__"
_MAX_HEADER_BYTES = 1 << 12


def create_plaintext_server(cohort: list[str], layout: Layout, is_noisy: bool) -> SinglePhaseServer[Update]:
    """Return the exchange that collects the unmasked updates of `cohort`, with the default number of dropouts."""
    requests = dict.fromkeys(cohort, PlaintextRequest(is_noisy).encode())
    min_reply_count = max(1, len(cohort) - get_default_dropouts(len(cohort)))
    reply_limit = _MAX_HEADER_BYTES + sum(tensor.size * tensor.storage_dtype.itemsize for tensor in layout.tensors)
    return SinglePhaseServer(requests, Phase.UPLOAD, min_reply_count, reply_limit, partial(_parse_update, layout))


class PlaintextClient(SinglePhaseClient):
    """The site's side of a plaintext round."""

    def __init__(self, request: PlaintextRequest) -> None:
        super().__init__(Phase.UPLOAD, _serialize_update)
        self.is_noisy = request.is_noisy


def _parse_update(layout: Layout, reply: bytes) -> Update:
    try:
        values = safetensors.numpy.load(reply)
        weight = values.pop(_WEIGHT_KEY).item()
        indices = values.pop(_INDICES_KEY, None)
        if indices is not None:
            dense_change = np.zeros(get_update_length(layout), values["update"].dtype)
            dense_change[indices] = values["update"]
            values["update"] = dense_change
        is_finite = all(np.isfinite(array).all() for array in layout.extract_arrays(values))
    except (safetensors.SafetensorError, InputError, LookupError, ValueError, TypeError) as error:
        raise MalformedMessage(f"the update cannot be read: {error!s:.200}") from None
    if not (is_finite and isinstance(weight, int) and 1 <= weight <= MAX_WEIGHT):
        raise MalformedMessage(f"the update holds NaN or infinity, or a weight outside 1 to {MAX_WEIGHT}")
    return Update(values, weight)


def _serialize_update(update: Update | None) -> bytes:
    if update is None:
        raise InputError("a plaintext round needs this site's update")
    values = {**update.values, _WEIGHT_KEY: np.array(update.weight, np.int64)}
    change = values.get("update", ())
    if 2 * np.count_nonzero(change) < len(change):  # sparse, as after a threshold
        indices = np.flatnonzero(change).astype(np.min_scalar_type(len(change)))
        values |= {"update": change[indices], _INDICES_KEY: indices}
    return safetensors.numpy.save(values)
