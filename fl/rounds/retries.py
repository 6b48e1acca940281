"""What an honest server does after a faulty round, for the trainer and the adapters. It does no I/O."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from secagg.errors import RoundAborted, format_names
from secagg.planning.plans import ThreatModel
from secagg.protocol import messages
from secagg.protocol.messages import Phase
from secagg.protocol.server import Server


def list_summed_sites(server: Server) -> list[str]:
    """Return the sites in the sum that the replies of the new phase of `server` complete, or [] in an earlier phase.

    Late replies complete that sum even after an abort. Without noise, each retry therefore needs exactly these sites
    until the sum is used (specs/protocol.md, "Retries").
    """
    if server.round.plan.is_one_message:
        return list(server.round.names) if server.phase is Phase.UPLOAD else []
    if server.phase is not Phase.UNMASK:
        return []
    request = messages.decode(server.request(server.waiting[0]))[0]
    assert isinstance(request, messages.UnmaskRequest)
    return [server.round.names[index] for index in server.round.parse_index_set(request.uploaders)]


def create_repeat_threat(threat: ThreatModel | None) -> ThreatModel:
    """Return the threat model for retained sites. It tolerates no dropout, which would give a sum of fewer sites."""
    return replace(threat or ThreatModel(), dropouts=0)


def select_retry_cohort(retained_cohort: Collection[str], available: Collection[str]) -> Collection[str]:
    """Return `retained_cohort`, or `available` if it is empty. Raise `RoundAborted` if a retained site is absent."""
    if absent_names := sorted(set(retained_cohort).difference(available)):
        cause = f"an aborted sum with {format_names(absent_names)} must be retried with the same sites"
        raise RoundAborted(Phase.ADVERTISE, len(retained_cohort) - len(absent_names), len(retained_cohort), cause)
    return retained_cohort or available


def partition_sites(retained_groups: list[list[str]], names: Collection[str]) -> tuple[list[list[str]], list[str]]:
    """Return the `retained_groups` that lie within `names`, and the `names` that may join a new group."""
    name_set = set(names)
    return list(filter(name_set.issuperset, retained_groups)), sorted(name_set.difference(*retained_groups))


def format_wrong_shares(wrong_shares: Iterable[tuple[str, str]]) -> str:
    """Return the warning about `Server.wrong_shares`, or "" if there are none."""
    pairs = ", ".join(f"{holder} (a share of {owner})" for holder, owner in wrong_shares)
    return pairs and f"wrong shares came from {pairs:.300}; the holder or the owner is at fault"
