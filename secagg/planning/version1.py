"""The plans of protocol version 1. No round uses them; audit logs of that version are verified against them."""

from secagg.planning.plans import CURIOUS, Plan, ThreatModel, get_majority_size, resolve_threat_model
from secagg.planning.sizing import (
    RING_ABORT_ODDS,
    RING_SECRECY_ODDS,
    Sizes,
    find_curious_sizes,
    find_min_committee,
    get_degree_range,
    get_threshold,
    iterate_tail_bounds,
)

_MAX_DEFAULT_COMPLETE_CLIENTS = 128


def derive_version1_plan(clients: int, colluders: int, dropouts: int, server: str) -> Plan:
    """Return the plan that version 1 derived from these values.

    Raises:
        InputError: `clients` cannot tolerate this threat model.
    """
    resolve_threat_model(clients, ThreatModel(colluders, dropouts, server))
    if server == CURIOUS:
        sizes = find_curious_sizes(clients, colluders, dropouts) or Sizes(clients - 1, get_threshold(colluders))
    else:
        majority = get_majority_size(clients, colluders)
        sizes = _find_ring_sizes(clients, colluders, dropouts) or Sizes(clients - 1, majority, clients, majority)
    return Plan(server, clients, colluders, dropouts, *sizes)


def _find_ring_sizes(clients: int, colluders: int, dropouts: int) -> Sizes | None:
    """Version 1 required an honest survivor in every single window."""
    committee = clients > _MAX_DEFAULT_COMPLETE_CLIENTS and find_min_committee(clients, colluders, dropouts)
    if not committee:
        return None
    colluder_bounds = iterate_tail_bounds(clients, colluders, RING_SECRECY_ODDS * clients)
    dropout_bounds = iterate_tail_bounds(clients, dropouts, RING_ABORT_ODDS * clients)
    bounds_by_degree = {}
    for degree, *bounds in zip(get_degree_range(clients), colluder_bounds, dropout_bounds, strict=False):
        bounds_by_degree[degree] = bounds
        if degree % 2:
            continue
        threshold = get_threshold(bounds[0])
        window_colluders, window_dropouts = bounds_by_degree[degree // 2]
        if window_colluders < degree // 2 - window_dropouts and threshold <= degree - bounds[1]:
            return Sizes(degree, threshold, *committee, window_survivors=window_colluders + 1)
    return None
