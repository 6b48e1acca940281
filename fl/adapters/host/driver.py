"""The server's side of a series of rounds: round numbers, the session, lane widths and the retry rule."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar

from secagg import wire
from secagg.dp import Guarantee
from secagg.dp.noisy import NoisyEncoding
from secagg.encoding.base import Aggregate, Encoding
from secagg.encoding.selection import EncodingSelector, RoundAttempt
from secagg.errors import PlanError, ProtocolViolation, RoundAborted
from secagg.fl.adapters.host.advice import format_plan_advice
from secagg.fl.adapters.host.interface import Channel, Envelope, Host
from secagg.fl.rounds.retries import create_repeat_threat, format_wrong_shares, list_summed_sites, select_retry_cohort
from secagg.planning.plans import ThreatModel, resolve_threat_model
from secagg.protocol.driver import Exchange, drive_round
from secagg.protocol.identity import Roster
from secagg.protocol.messages import Phase
from secagg.protocol.server import Server
from secagg.protocol.session import Session

MAX_RETRIES = 2
NO_REPLY = "no reply"
_DROPOUT_CAUSE = RoundAborted("", 0, 0).cause


@dataclass
class _Series:
    """Rounds whose inputs may be equal, so that two of their sums must not differ by one site."""

    selector: EncodingSelector = field(default_factory=EncodingSelector)
    # The sites of a sum without noise that is not used yet. After an abort, late replies would complete it.
    retained_cohort: tuple[str, ...] = ()


class RoundDriver:
    """Runs secure rounds over a host's channel.

    Attributes:
        spent: Each site's ε, as its ledger last reported it.
        session: The sites' session keys. Call `forget` for a site that restarted.
    """

    _last_round_number: ClassVar[int] = 0  # shared, since two drivers of one process may alternate

    def __init__(self, host: Host, roster: Roster, threat: ThreatModel | None) -> None:
        self.roster = roster
        self.spent: dict[str, Guarantee] = {}
        self.session = Session()
        self._host = host
        self._threat = threat
        self._series = defaultdict[str, _Series](_Series)
        self._failures: list[tuple[str, str, str]] = []
        self._is_sequence_started = False

    def run_round(
        self, channel: Channel, cohort: Collection[str], encoding: Encoding, packed_spec: bytes, series_name: str | None
    ) -> Aggregate:
        """Run one round, with its retries and its repeat in wide lanes if necessary.

        Args:
            channel: The connection to the sites.
            cohort: The names of the sites to invite.
            encoding: The encoding, without `max_total_weight`.
            packed_spec: The aggregation spec, which the upload request carries.
            series_name: The kind of round, or None if no later round has the same inputs.

        Raises:
            PlanError: The cohort is too small. The message gives settings that work.
            RoundAborted: Too many sites failed. `cause` is their most frequent reason, and each failure is a note.
        """
        series = self._series[series_name] if series_name else _Series()
        try:
            context = channel.encode_context(packed_spec)
            aggregate = series.selector.run_round(
                encoding,
                select_retry_cohort(series.retained_cohort, cohort),
                create_repeat_threat(self._threat) if series.retained_cohort else self._threat,
                lambda attempt: self._run_with_retries(channel, packed_spec, context, series, attempt),
            )
        except PlanError as error:
            has_dp = isinstance(encoding, NoisyEncoding)
            lacks_colluders = has_dp and self._threat is not None and self._threat.colluders == 0
            if self._can_tolerate(len(cohort), self._threat) and not lacks_colluders:
                raise self._add_failure_notes(error) from None  # the encoding's message names the option to change
            advice = format_plan_advice(self._host, len(cohort), len(self.roster), self._threat, has_dp)
            cause = str(error).partition("; use ")[0]  # the core's own suggestions ignore the sites' policy
            raise self._add_failure_notes(PlanError(f"{cause}. {advice}")) from None
        except RoundAborted as error:
            site_reasons = dict.fromkeys((label, reason) for label, _, reason in self._failures if reason != NO_REPLY)
            for reason, count in Counter(reason for _, reason in site_reasons).most_common(1):
                other_cause = "" if error.cause == _DROPOUT_CAUSE else f"{error.cause}; "
                error.cause = f"{other_cause}{count} of the sites reported {reason}"
                error.args = (*error.args[:3], error.cause, *error.args[4:])
            self._add_failure_notes(error)
            raise
        else:
            series.retained_cohort = ()  # also after an aborted repeat, since the first sum is then used
            return aggregate
        finally:
            self._failures = []

    def record_failure(self, site_label: str, step: str, reason: str | Exception) -> None:
        """Log a site's failure, and add it to the error of the current or next round, if that round fails."""
        self._failures.append((site_label, step, str(reason)))
        self._host.logger.warning("secagg: %s failed at step %s: %s", site_label, step, reason)

    def _add_failure_notes[E: Exception](self, error: E) -> E:
        for site_label, step, reason in dict.fromkeys(self._failures):
            error.add_note(f"{site_label} failed at step {step}: {reason}")
        return error

    def _run_with_retries(
        self, channel: Channel, packed_spec: bytes, context: bytes, series: _Series, attempt: RoundAttempt
    ) -> Aggregate:
        """Retry one-message rounds (specs/protocol.md, "Retries"). Other rounds tolerate dropouts."""

        def exchange_phase(server: Server) -> Iterator[tuple[str, bytes]]:
            if not isinstance(attempt.encoding, NoisyEncoding) and (names := list_summed_sites(server)):
                series.retained_cohort = tuple(names)
            return self._exchange_phase(channel, packed_spec, server)

        retries_left = MAX_RETRIES
        while True:
            server = self._create_server(attempt, context)
            try:
                return self._run_phases(server, exchange_phase)
            except RoundAborted as error:
                self._is_sequence_started = False  # the sites may have seen a later number in another run
                if not (server.round.plan.is_one_message and retries_left and len(error.missing) < len(attempt.cohort)):
                    raise
                retries_left -= 1
                self._host.logger.warning("secagg: retrying: %s", error)
                if not series.retained_cohort:
                    attempt = self._remove_sites(attempt, error.missing)

    def _remove_sites(self, attempt: RoundAttempt, names: Collection[str]) -> RoundAttempt:
        """Return `attempt` without `names`, unless the other sites are too few."""
        cohort = tuple(name for name in attempt.cohort if name not in names)
        return replace(attempt, cohort=cohort) if self._can_tolerate(len(cohort), attempt.threat) else attempt

    def _can_tolerate(self, site_count: int, threat: ThreatModel | None) -> bool:
        try:
            resolve_threat_model(site_count, threat, len(self.roster))
        except PlanError:
            return False
        return True

    def _create_server(self, attempt: RoundAttempt, context: bytes) -> Server:
        # Sites reject a number that they have seen in any run, so a sequence starts at the clock. It then counts by
        # one, since session keys expire by round number.
        number = RoundDriver._last_round_number + 1
        if not self._is_sequence_started:
            # Imported here: a site may import this module for every message, and never needs the transport.
            from secagg.transport import next_round_number

            number = next_round_number(RoundDriver._last_round_number)
        RoundDriver._last_round_number = number
        self._is_sequence_started = True
        return Server(
            self.roster,
            attempt.encoding,
            number,
            cohort=attempt.cohort,
            threat=attempt.threat,
            context=context,
            session=self.session,
        )

    def _run_phases(self, server: Server, exchange: Exchange) -> Aggregate:
        try:
            return drive_round(server, exchange, lambda name, error: self.record_failure(name, server.phase, error))
        finally:
            if warning := format_wrong_shares(server.wrong_shares):
                self._host.logger.warning("secagg: %s", warning)

    def _exchange_phase(self, channel: Channel, packed_spec: bytes, server: Server) -> Iterator[tuple[str, bytes]]:
        phase = server.phase
        common_fields = {"step": phase.encode()} | ({"task": packed_spec} if phase is Phase.UPLOAD else {})
        requests = {name: Envelope(common_fields, message=server.request(name)) for name in server.waiting}
        pending_names = set(requests)
        for name, reply in channel.send_requests(phase, requests):
            pending_names.discard(name)
            if isinstance(reply, str):
                self.record_failure(name, phase, f"{reply!r:.1000}")
                continue
            try:
                if "spent" in reply:
                    self.spent[name] = wire.unpack(Guarantee, reply["spent"])
                protocol_message = reply["message"]
            except ProtocolViolation as error:
                self.record_failure(name, phase, error)
            else:
                yield name, protocol_message
        for name in sorted(pending_names):
            self.record_failure(name, phase, NO_REPLY)
