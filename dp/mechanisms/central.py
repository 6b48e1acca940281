"""Central DP, without secure aggregation: a trusted server clips each update and adds all the noise."""

import os
from collections.abc import Mapping

import numpy as np

from secagg.crypto.primitives import Entropy
from secagg.dp.budget.ledger import Ledger
from secagg.dp.discrete.sampler import add_discrete_gaussian
from secagg.dp.noisy import NoisyEncoding
from secagg.encoding.base import Aggregate, Update
from secagg.errors import InputError


def central_round(
    encoding: NoisyEncoding, updates: Mapping[str, Update], ledger: Ledger | None = None, entropy: Entropy = os.urandom
) -> Aggregate:
    """Aggregate plaintext updates with central differential privacy (specs/privacy.md §7).

    Precondition: the caller is trusted, since it sees every update.

    Args:
        encoding: Sets the clipping norm, the noise and the protected unit.
        updates: Each client's update, by name.
        ledger: The server's ledger. If given, it is charged before the result is returned.
        entropy: A cryptographically secure source of random bytes.

    Returns:
        The aggregate of the clipped updates, with the full noise added once.

    Raises:
        InputError: `encoding` adds no noise, `updates` is empty, or an update does not match `encoding`.
        BudgetExhausted: The round exceeds the budget of `ledger`.
    """
    if not isinstance(encoding, NoisyEncoding):
        raise InputError(f"central DP needs a ClientLevel or RecordLevel encoding, not {type(encoding).__name__}")
    has_updates = isinstance(updates, Mapping) and len(updates) > 0
    if not has_updates or not all(isinstance(update, Update) for update in updates.values()):
        raise InputError("updates must map each client's name to its secagg.Update")
    codec = encoding.fitted(len(updates), honest=1)
    total = np.zeros(codec.length, f"<i{codec.bits // 8}")
    for name, update in updates.items():
        clipped_update = np.zeros_like(total)
        try:
            codec.write_clipped(update, clipped_update, entropy)
        except InputError as error:
            raise InputError(f"client {name}: {error}") from error.__cause__
        total += clipped_update
    add_discrete_gaussian(total, codec.variance, entropy)
    if ledger is not None:
        ledger.charge(encoding.cost, plan=None)
    return codec.decode(total.view(f"<u{total.itemsize}"), list(updates))
