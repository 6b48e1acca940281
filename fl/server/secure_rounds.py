"""Runs the coordinator's secure rounds, for training and for evaluation."""

import asyncio
import logging

from secagg.encoding.base import Aggregate, Encoding
from secagg.fl.config.run_plan import RunPlan
from secagg.fl.rounds.retries import format_wrong_shares
from secagg.planning.plans import ThreatModel
from secagg.protocol.server import Server
from secagg.protocol.session import Session
from secagg.transport import Connected, Event, Hub

_log = logging.getLogger(__name__)


class SecureRounds:
    """Keeps the sites' session keys between rounds."""

    def __init__(self, run_plan: RunPlan) -> None:
        self._threat = run_plan.threat
        self._deadlines = run_plan.config.network.deadlines
        self._session = Session()

    def handle_event(self, event: Event) -> None:
        """Forget the key of a site that may have restarted, which would otherwise abort a charged round."""
        if isinstance(event, Connected):
            self._session.forget(event.site)

    async def run_round(
        self,
        hub: Hub,
        encoding: Encoding,
        number: int,
        cohort: list[str],
        context: bytes,
        threat: ThreatModel | None = None,
    ) -> Aggregate:
        """Return the aggregate of `cohort`, or raise `RoundAborted`. `threat` defaults to that of the run."""
        server = await asyncio.to_thread(
            Server,
            hub.roster,
            encoding,
            number,
            cohort=cohort,
            threat=threat or self._threat,
            context=context,
            session=self._session,
        )
        try:
            return await hub.run_round(server, context, self._deadlines)
        finally:
            if warning := format_wrong_shares(server.wrong_shares):
                _log.warning("%s", warning)
