"""The choice of narrow lanes from earlier total weights, and the repeat of a round whose estimate was wrong."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from secagg.encoding.base import Aggregate, Encoding
from secagg.encoding.fixed_point import MAX_PINNED_TOTAL_WEIGHT, FixedPoint
from secagg.encoding.fixed_point_codec import FixedPointAggregate, FixedPointCodec
from secagg.errors import RoundAborted
from secagg.planning.plans import ThreatModel


@dataclass(frozen=True)
class RoundAttempt:
    """The arguments of one `Server`.

    Attributes:
        encoding: The encoding to announce.
        cohort: The names of the clients to invite.
        threat: The threat model to announce.
    """

    encoding: Encoding
    cohort: tuple[str, ...]
    threat: ThreatModel | None


class EncodingSelector:
    """Halves the uploads of a series of `FixedPoint` rounds with unknown weights, by setting `max_total_weight`.

    The first round has wide lanes. A later round whose sum wraps, or is too coarse, is repeated once with wide lanes.
    The server has seen that sum, so the repeat has exactly its clients and tolerates no dropout: the difference of two
    sums would be a missing client's input (specs/encoding.md §6).
    """

    def __init__(self) -> None:
        # For each client, the total weight and the client count of the last sum that included it.
        self._totals: dict[str, tuple[int, int]] = {}
        self._last_total: tuple[int, int] | None = None
        self._pending_repeat: tuple[RoundAttempt, FixedPointAggregate] | None = None

    def run_round(
        self,
        encoding: Encoding,
        cohort: Iterable[str],
        threat: ThreatModel | None,
        run_attempt: Callable[[RoundAttempt], Aggregate],
    ) -> Aggregate:
        """Run one round, and its repeat if necessary. An asynchronous host calls the other three methods instead.

        Args:
            encoding: The round's encoding, without `max_total_weight`.
            cohort: The names of the clients to invite.
            threat: The threat model.
            run_attempt: Runs a secure round with a new round number and the same context.

        Returns:
            The aggregate.

        Raises:
            RoundAborted: The round aborted, or its sum wrapped and the repeat aborted.
        """
        attempt = self.create_attempt(encoding, cohort, threat)
        aggregate = run_attempt(attempt)
        if repeat := self.review_result(attempt, aggregate):
            try:
                aggregate = run_attempt(repeat)
            except RoundAborted as error:
                return self.recover_result(error)
            self.review_result(repeat, aggregate)
        return aggregate

    def create_attempt(self, encoding: Encoding, cohort: Iterable[str], threat: ThreatModel | None) -> RoundAttempt:
        """Choose the parameters of the next round.

        Args:
            encoding: The round's encoding. Any other type than `FixedPoint` is announced unchanged.
            cohort: The names of the clients to invite.
            threat: The threat model.

        Returns:
            The attempt. While a repeat is outstanding, it has the cohort and threat model of that repeat.

        Raises:
            RoundAborted: A repeat is outstanding, and `cohort` lacks one of its clients.
        """
        names = tuple(cohort)
        if self._pending_repeat:
            repeat, _ = self._pending_repeat
            if absent_names := sorted(set(repeat.cohort).difference(names)):
                cause = f"a sum with {', '.join(absent_names):.200} must be repeated with the same clients"
                raise RoundAborted("advertise", len(repeat.cohort) - len(absent_names), len(repeat.cohort), cause)
            return replace(repeat, encoding=encoding)
        if isinstance(encoding, FixedPoint) and encoding.max_total_weight is None and names:
            encoding = self._narrow_encoding(encoding, names)
        return RoundAttempt(encoding, names, threat)

    def review_result(self, attempt: RoundAttempt, aggregate: Aggregate) -> RoundAttempt | None:
        """Record a round's total weight, and decide whether its result is usable.

        Args:
            attempt: The attempt that was run.
            aggregate: Its result.

        Returns:
            The repeat to run instead of using `aggregate`, or None. A repeat never needs a repeat.
        """
        self._pending_repeat = None
        if not (isinstance(attempt.encoding, FixedPoint) and isinstance(aggregate, FixedPointAggregate)):
            return None
        self._last_total = (aggregate.total_weight, len(aggregate.included))
        self._totals.update(dict.fromkeys(aggregate.included, self._last_total))
        if aggregate.meets_precision:
            return None
        threat = replace(attempt.threat or ThreatModel(), dropouts=0)
        repeat = RoundAttempt(replace(attempt.encoding, max_total_weight=None), tuple(aggregate.included), threat)
        self._pending_repeat = (repeat, aggregate)
        return repeat

    def recover_result(self, error: RoundAborted) -> Aggregate:
        """Return the first result after its repeat aborted, if it is only coarse. Its `error_bound` is accurate.

        Args:
            error: The abort of the repeat.

        Returns:
            The result of the first attempt.

        Raises:
            RoundAborted: `error`, if the first sum wrapped. The repeat stays outstanding.
        """
        if self._pending_repeat is None or self._pending_repeat[1].is_wrapped:
            raise error
        _, aggregate = self._pending_repeat
        self._pending_repeat = None
        return aggregate

    def _narrow_encoding(self, encoding: FixedPoint, cohort: tuple[str, ...]) -> FixedPoint:
        if self._last_total is None:
            return encoding
        # A heavy client that missed the last round still counts with the last sum that included it.
        totals = {self._totals.get(name, self._last_total) for name in cohort}
        expected_total = max(total * max(len(cohort), count) // count for total, count in totals)
        # One less than a power of two fills the lanes, and tells the clients only the magnitude of the total.
        max_total_weight = (1 << (2 * expected_total).bit_length()) - 1
        if max_total_weight > MAX_PINNED_TOTAL_WEIGHT:
            return encoding  # a client with a pinned limit would refuse it
        narrow_encoding = replace(encoding, max_total_weight=max_total_weight)
        wide_codec = FixedPointCodec(encoding, len(cohort))
        narrow_codec = FixedPointCodec(narrow_encoding, len(cohort))
        is_smaller = narrow_codec.length * narrow_codec.bits < wide_codec.length * wide_codec.bits
        # Where the earlier sums differ widely, a wide round is cheaper than a likely repeat.
        is_precise = all(narrow_codec.meets_precision(count, total) for total, count in totals)
        return narrow_encoding if is_smaller and is_precise else encoding
