"""Throwaway keys for Flower's simulation runtime, whose nodes have no files. The server generates and sends them."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from flwr.app import ConfigRecord, Context

from secagg import wire
from secagg.dp.budget.timing import MAX_STEP_SECONDS
from secagg.errors import PolicyViolation
from secagg.fl.adapters.flower.internals import is_simulation_runtime
from secagg.fl.adapters.host.interface import Envelope
from secagg.fl.adapters.host.roster_cache import pack_roster, unpack_roster
from secagg.fl.adapters.host.site import PATH_KEYS, Site, create_site
from secagg.protocol.identity import Identity, Roster
from secagg.protocol.policy import Policy

_KEYS_FIELD = "throwaway-keys"
_KEYS_RECORD = "secagg-simulation"
_STORE_RECORD = "secagg-simulation-store"
_NO_PRIVACY = {"secagg-privacy": "none"}
_STEP_SECONDS = {"secagg-step-seconds": MAX_STEP_SECONDS}
_UNLIMITED_BUDGET = {"secagg-epsilon": math.inf, "secagg-delta": 1e-5}  # the ledger then only reports ε


@dataclass(frozen=True, repr=False)
class _NodeKeys:
    name: str
    secret: bytes
    packed_roster: bytes
    has_dp: bool


class ThrowawayKeys:
    """The server's side: an identity for each simulated node, and their `roster`."""

    def __init__(self, has_dp: bool) -> None:
        self.roster = Roster.of([Identity.generate("no-nodes")])
        self._has_dp = has_dp
        self._identities: dict[int, Identity] = {}
        self._packed_roster = b""

    def add_nodes(self, node_ids: Iterable[int]) -> bool:
        """Return whether `roster` changed. The runtime may register nodes after the ServerApp has started."""
        new_node_ids = set(node_ids) - self._identities.keys()
        if new_node_ids:
            self._identities |= {node_id: Identity.generate(f"node-{node_id}") for node_id in new_node_ids}
            self.roster = Roster.of(self._identities.values())
            self._packed_roster = pack_roster(self.roster)
        return bool(new_node_ids)

    def create_fields(self, node_id: int) -> dict[str, bytes]:
        """Return the fields that give a node its keys."""
        identity = self._identities[node_id]
        return {_KEYS_FIELD: wire.pack(_NodeKeys(identity.name, identity.secret, self._packed_roster, self._has_dp))}


class _StateStore:
    """A `Store` in a node's state, which the runtime keeps for as long as the throwaway keys."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def read(self, key: str) -> bytes | None:
        value = self._context.state.config_records.get(_STORE_RECORD, ConfigRecord()).get(key)
        return value if isinstance(value, bytes) else None

    def update(self, key: str, change: Callable[[bytes | None], bytes]) -> None:
        value = change(self.read(key))
        self._context.state.config_records.setdefault(_STORE_RECORD, ConfigRecord())[key] = value


def open_simulated_site(
    request: Envelope, context: Context, settings: Mapping[str, object], policy: Policy
) -> Site | None:
    """Return the site of a simulated node, or None for a node that must use its own files.

    Raises:
        PolicyViolation: The server sent keys to any other node, or sent none to a simulated node.
    """
    if any(key in settings for key in PATH_KEYS) or not is_simulation_runtime():
        if _KEYS_FIELD in request:
            raise PolicyViolation(
                "only a node of Flower's simulation runtime that has no key files accepts throwaway keys: "
                "remove `simulation=True` from SecureGrid, and pass it the roster"
            )
        return None
    if _KEYS_FIELD in request:
        context.state[_KEYS_RECORD] = ConfigRecord({_KEYS_FIELD: request[_KEYS_FIELD]})
    packed_keys = context.state.config_records.get(_KEYS_RECORD, ConfigRecord()).get(_KEYS_FIELD)
    if isinstance(packed_keys, bytes):
        keys = wire.unpack(_NodeKeys, packed_keys)
        identity, roster, has_dp = Identity(keys.name, keys.secret), unpack_roster(keys.packed_roster), keys.has_dp
    elif request:
        raise PolicyViolation("this simulated node has no keys: pass `simulation=True` to SecureGrid")
    else:  # a plaintext message, for which only the policy matters
        identity = Identity.generate("no-keys")
        roster, has_dp = Roster.of([identity]), False
    if policy.has_budget or "secagg-epsilon" in settings:
        settings = {**_STEP_SECONDS, **settings}
    elif "secagg-privacy" not in settings:
        settings = _UNLIMITED_BUDGET | _STEP_SECONDS if has_dp else _NO_PRIVACY
    return create_site(identity, roster, _StateStore(context), settings, policy)
