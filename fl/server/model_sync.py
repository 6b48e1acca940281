"""Gives the sites the model: a constant only to a site whose digest of it differs, and the rest in each context."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from secagg import wire
from secagg.fl.rounds.progress import Progress
from secagg.fl.rounds.requests import ModelReply, ModelRequest
from secagg.fl.rounds.single_phase import SinglePhaseServer
from secagg.fl.rounds.train import Context, RoundConfig
from secagg.fl.shared_model import SharedModel
from secagg.protocol.messages import Phase
from secagg.transport import Connected, Deadlines, Event, Hub, Reason, Refused

_MAX_REPLY_BYTES = 1 << 24


class ModelQuery(SinglePhaseServer[ModelReply]):
    """Sends `request` to the sites in `names`. No reply is required."""

    def __init__(self, names: Iterable[str], request: ModelRequest) -> None:
        phase = Phase.UPLOAD if request.has_constants else Phase.ADVERTISE  # only an upload waits for the context
        requests = dict.fromkeys(names, request.encode())
        super().__init__(requests, phase, 0, _MAX_REPLY_BYTES, partial(wire.unpack, ModelReply))


class ModelSynchronizer:
    """Queries each site once, and again after it reconnects or fails a round.

    Args:
        model: The global model.
        progress: Receives the names of the model's statistics.
        deadlines: The deadlines of a query.
        on_model: Receives the model of each context.
    """

    def __init__(
        self, model: SharedModel, progress: Progress, deadlines: Deadlines, on_model: Callable[[bytes], object]
    ) -> None:
        self.model = model
        self._progress = progress
        self._deadlines = deadlines
        self._on_model = on_model
        self._model_holders: set[str] = set()
        self._replies: dict[str, ModelReply] = {}
        self._incompatible_sites: set[str] = set()  # sending the constants again would fail again

    def list_evaluating_sites(self, names: Iterable[str]) -> list[str]:
        """Return the sites in `names` that join evaluation rounds."""
        return [name for name in names if name in self._replies and self._replies[name].can_evaluate]

    def record_model_holders(self, names: Iterable[str]) -> None:
        """Record that the sites in `names` have just evaluated the current model, and so need not download it again."""
        self._model_holders = self._replies.keys() & names

    def create_context(self, round_config: RoundConfig, cohort: list[str]) -> bytes:
        """Return the context of a round of `cohort` with the current model."""
        snapshot = self.model.get_snapshot()
        self._on_model(snapshot.data)
        is_held = self._model_holders.issuperset(cohort)
        self._model_holders.clear()
        fields = {"statistics": self.model.statistic_names, "evaluated_model": snapshot.digest if is_held else None}
        return Context(round_config.model_copy(update=fields), b"" if is_held else snapshot.data).pack()

    def handle_event(self, event: Event) -> None:
        """Forget the reply of a site whose model may have changed."""
        if isinstance(event, Connected):
            self._replies.pop(event.site, None)
            self._model_holders.discard(event.site)
            self._incompatible_sites.discard(event.site)
        elif isinstance(event, Refused) and isinstance(event.machine, ModelQuery):
            self._incompatible_sites.add(event.site)
        elif isinstance(event, Refused) and event.reason is Reason.FAILED:
            self._replies.pop(event.site, None)

    async def synchronize(self, hub: Hub, names: list[str]) -> None:
        """Add the statistics that the sites in `names` report to the model's, and give those sites the constants."""
        model = self.model
        replies = await self._query_sites(hub, [name for name in names if name not in self._replies])
        while new_names := self._find_new_statistics(replies):
            model.set_statistic_names([*model.statistic_names, *new_names])
            self._progress.statistic_names = list(model.statistic_names)
            self._model_holders.clear()
            self._replies.clear()  # their digests cover the previous constants
            replies = await self._query_sites(hub, names)
        if not replies:
            return
        digests = await asyncio.to_thread(model.compute_tensor_digests)
        sites_by_missing_names = defaultdict[tuple[str, ...], list[str]](list)
        for site, reply in replies.items():
            entries = zip(model.constant_names, digests, reply.tensor_digests, strict=False)
            if missing_names := tuple(name for name, digest, site_digest in entries if digest != site_digest):
                sites_by_missing_names[missing_names].append(site)
        for missing_names, sites in sites_by_missing_names.items():
            constants = await asyncio.to_thread(model.serialize_constants, missing_names)
            replies |= await self._query_sites(hub, sites, constants)
        self._replies |= {site: reply for site, reply in replies.items() if reply.tensor_digests == digests}

    def _find_new_statistics(self, replies: dict[str, ModelReply]) -> set[str]:
        reported_names = {name for reply in replies.values() for name in reply.statistic_names}
        return reported_names.intersection(self.model.untrained_names).difference(self.model.statistic_names)

    async def _query_sites(self, hub: Hub, names: list[str], constants: bytes = b"") -> dict[str, ModelReply]:
        names = [name for name in names if name not in self._incompatible_sites]
        if not names:
            return {}
        query = ModelQuery(names, ModelRequest(self.model.statistic_names, self.model.constant_names, bool(constants)))
        return await hub.run_round(query, constants, self._deadlines)
