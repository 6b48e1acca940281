"""Settings for the server and the sites with which a rejected round succeeds. They depend only on public values."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from secagg.encoding.formats import PRECISION
from secagg.errors import PlanError
from secagg.fl.adapters.host.interface import Host
from secagg.planning.plans import (
    CURIOUS,
    MIN_HONEST,
    ThreatModel,
    get_default_colluders,
    get_default_dropouts,
    resolve_threat_model,
)
from secagg.protocol.identity import Roster
from secagg.protocol.messages import Announcement
from secagg.protocol.policy import Policy
from secagg.protocol.rounds import derive_round


def format_plan_advice(host: Host, site_count: int, roster_size: int, threat: ThreatModel | None, has_dp: bool) -> str:
    """Return the settings for a cohort of `site_count` sites that cannot tolerate `threat`."""
    min_colluders = int(has_dp)  # each site knows its own noise
    if site_count < MIN_HONEST + min_colluders:
        return f"A round {'with DP ' * has_dp}needs at least {MIN_HONEST + min_colluders} sites"
    threat = threat or ThreatModel()
    requested = get_default_colluders(roster_size) if threat.colluders is None else threat.colluders
    # Half of the cohort stays honest, rather than the two sites that the largest possible value would leave.
    colluders = requested if requested <= site_count - MIN_HONEST else max((site_count - MIN_HONEST) // 2, 0)
    threat = resolve_threat_model(site_count, ThreatModel(max(colluders, min_colluders), None, threat.server))
    settings = _format_settings(host, {"threat": threat}, _get_policy_limits(site_count, threat))
    return settings + _format_larger_cohort(Policy(), site_count, roster_size)


def format_policy_advice(host: Host, policy: Policy, announcement: Announcement, roster: Roster) -> str:
    """Return the settings with which `policy` accepts a round like the announced one.

    The advice changes the server's options where that suffices, and the site's policy only otherwise.
    """
    if announcement.roster_digest != roster.digest:
        return "Give the server and every site the same roster file"
    if announcement.encoding_kind not in {encoding.kind for encoding in policy.encodings}:
        if policy.has_budget:
            return f"This site has a privacy budget: pass `clip` and `noise_multiplier` to {host.server_name}"
        return (
            f"For DP, replace this site's secagg-privacy with secagg-epsilon, secagg-delta and secagg-step-seconds. "
            f"Otherwise remove `clip` and `noise_multiplier` from {host.server_name}"
        )
    plan = announcement.plan
    encoding = derive_round(announcement, roster, policy.get_encoding_type(announcement)).encoding
    server_options: dict[str, Any] = {}
    policy_changes: dict[str, Any] = {}
    announced_threat = ThreatModel(plan.colluders, plan.dropouts, plan.server)
    threat = _find_accepted_threat(policy, plan.clients, len(roster), announced_threat)
    if threat is None:
        threat = announced_threat
        policy_changes |= _get_policy_limits(plan.clients, threat)
    server_options["threat"] = threat
    for name in ("bound", "weight_range"):
        if getattr(policy, name) is not None and policy.has_budget:
            policy_changes[name] = None
        elif getattr(policy, name) is not None:
            server_options[name] = getattr(policy, name)
    precisions = [limits.precision or 0 for limits in getattr(encoding, "tensor_limits", ())]
    if policy.bound and max(precisions, default=0) > policy.bound * PRECISION:
        server_options["precision"] = policy.bound * PRECISION
    if getattr(encoding, "noise_multiplier", 0) < (min_noise := getattr(policy, "least_noise_multiplier", 0)):
        server_options["noise_multiplier"] = min_noise
    if (value_count := encoding.layout.float_count + encoding.layout.integer_count) > policy.max_values:
        policy_changes["max_values"] = value_count
    if not policy_changes:
        return _format_settings(host, server_options, None)
    limits = {item.name: getattr(policy, item.name) for item in fields(Policy) if item.name != "encodings"}
    limits = {name: value for name, value in (limits | policy_changes).items() if value != getattr(Policy, name)}
    alternative = ""
    if policy_changes.keys() == _get_policy_limits(plan.clients, threat).keys() and len(server_options) == 1:
        alternative = _format_larger_cohort(policy, plan.clients, len(roster))
    return _format_settings(host, server_options, limits) + alternative


def _format_larger_cohort(policy: Policy, site_count: int, roster_size: int) -> str:
    """Return the alternative that weakens no site's policy, if the roster is large enough for it."""
    threat = ThreatModel(policy.colluders)

    def is_accepted(count: int) -> bool:
        try:
            resolved = resolve_threat_model(count, threat, roster_size)
        except PlanError:
            return False
        return _find_accepted_threat(policy, count, roster_size, resolved) == resolved

    min_count = bisect_left(range(roster_size + 1), True, lo=site_count + 1, key=is_accepted)
    if min_count > roster_size:
        return ""
    return f". To keep the sites' policy instead, sample {min_count} sites with `threat={threat!r}`"


def _find_accepted_threat(policy: Policy, site_count: int, roster_size: int, threat: ThreatModel) -> ThreatModel | None:
    """Return the threat model nearest to `threat` that `policy` accepts for `site_count` sites, if there is one."""
    default_colluders = get_default_colluders(roster_size)
    min_colluders = default_colluders if policy.colluders is None else policy.colluders
    default_honest = roster_size // 3 if min_colluders >= default_colluders else 0
    min_honest = default_honest if policy.honest is None else policy.honest
    server = threat.server if policy.server == CURIOUS else policy.server
    max_dropouts = get_default_dropouts(site_count) if policy.honest is None else site_count
    for colluders in (max(threat.colluders or 0, min_colluders), max(min_colluders, int(policy.has_budget))):
        dropouts = min(threat.dropouts or 0, max_dropouts, site_count - colluders - min_honest)
        candidates = [ThreatModel(colluders, count, server) for count in range(dropouts, -1, -1)]
        if accepted := _find_feasible_threat(site_count, candidates):
            return accepted
    return None


def _find_feasible_threat(site_count: int, candidates: Iterable[ThreatModel]) -> ThreatModel | None:
    for threat in candidates:
        try:
            return resolve_threat_model(site_count, threat)
        except PlanError:
            continue
    return None


def _get_policy_limits(site_count: int, threat: ThreatModel) -> dict[str, Any]:
    honest = site_count - (threat.colluders or 0) - (threat.dropouts or 0)
    return {"colluders": threat.colluders, "honest": honest} | ({"server": CURIOUS} if threat.server == CURIOUS else {})


def _format_settings(host: Host, server_options: Mapping[str, Any], policy_limits: Mapping[str, Any] | None) -> str:
    server_call = f"`{host.server_name}(..., {_format_arguments(server_options)})`"
    if policy_limits is None:
        return f"Use {server_call}"
    return (
        f"Use {server_call} and, if the sites accept those limits, "
        f"`{host.site_name}(policy=Policy({_format_arguments(policy_limits)}))`"
    )


def _format_arguments(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())
