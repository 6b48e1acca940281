"""Checks that the verified audit logs of one run agree with each other."""

from collections.abc import Sequence
from itertools import combinations

from secagg.fl.audit.log import AuditFailure
from secagg.fl.audit.verification import Claim, VerifiedLog


def compare_logs(logs: Sequence[VerifiedLog]) -> int:
    """Check that the logs of one run agree, and return the number of rounds that appear in more than one of them.

    Raises:
        AuditFailure: Two logs contradict each other.
    """
    shared_round_ids: set[str] = set()
    announced_round_ids = {round_id for log in logs if log.site is None for round_id in log.round_numbers}
    coordinators_first = sorted(logs, key=lambda log: log.site is not None)
    for first, second in combinations(coordinators_first, 2):
        shared_round_ids |= first.round_numbers.keys() & second.round_numbers.keys()
        _compare_claims(first, second, other_run_ids=announced_round_ids - first.round_numbers.keys())
    for log in filter(lambda log: log.uncertified_uploads, logs):
        _compare_uncertified_uploads(log, logs)
    return len(shared_round_ids)


def _compare_uncertified_uploads(coordinator_log: VerifiedLog, logs: Sequence[VerifiedLog]) -> None:
    """Without a certificate, only a site's own log can confirm its upload, within the round numbers that it covers."""
    for log in logs:
        uploaded_round_ids = {key for other in logs if other.site == log.site for key in other.round_numbers}
        min_number = min(log.round_numbers.values(), default=0)
        max_number = max(log.round_numbers.values(), default=0)
        for round_id, names in coordinator_log.uncertified_uploads.items():
            is_covered = min_number <= coordinator_log.round_numbers[round_id] <= max_number
            if is_covered and round_id not in uploaded_round_ids and log.site in names:
                raise AuditFailure(f"{coordinator_log.path} completed round {round_id}, but {log.path} has no upload")


def _compare_claims(first: VerifiedLog, second: VerifiedLog, other_run_ids: set[str]) -> None:
    """Check each claim of `second` against `first`. `other_run_ids` are the rounds of other coordinators."""
    is_coordinator_and_site = first.site is None and second.site is not None
    min_number = min(first.round_numbers.values(), default=0)
    max_number = max(first.round_numbers.values(), default=0)
    for (round_id, claim), value in second.claims.items():
        # A coordinator logs before it sends, so within its range of round numbers it has every claim of a site.
        is_required = (
            is_coordinator_and_site
            and min_number <= second.round_numbers[round_id] <= max_number
            and round_id not in other_run_ids
        )
        if claim is Claim.FINAL_MODEL:
            is_consistent = not is_required or value in first.sent_models
            # Files can differ only in their constants, which a site may hold in another dtype.
            if second.saved_models[value] == value:
                is_consistent &= first.saved_models.get(value, value) == value
        else:
            is_consistent = first.claims.get((round_id, claim), None if is_required else value) == value
        if not is_consistent:
            message = f"{first.path} and {second.path} differ on the {claim} of round {round_id}"
            if claim is Claim.ANNOUNCEMENT:
                message += "; if it was part of another run, pass that coordinator's log too"
            raise AuditFailure(message)
