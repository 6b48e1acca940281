"""A server machine that observes one real site."""

import threading
from collections.abc import Callable

from secagg.errors import RoundAborted
from secagg.protocol.client import Client
from secagg.protocol.messages import Buffer, Phase
from secagg.protocol.server import Server

SITE_NAME = "site"
REACTION_SECONDS = 0.03  # real time for a site to start its work, or to answer a ping


class RecordingServer:
    """Plays the other clients in memory, and ends the round at the site's reply in `last_phase`."""

    truncates_upload_request = False

    def __init__(
        self,
        server: Server,
        peers: dict[str, Client],
        last_phase: Phase,
        record: Callable[[Phase, int], None],
        work_started: threading.Event,
    ) -> None:
        self._work_started = work_started
        self._server = server
        self._peers = peers
        self._last_phase = last_phase
        self._record = record

    @property
    def phase(self) -> Phase:
        return self._server.phase

    @property
    def waiting(self) -> list[str]:
        return [SITE_NAME]

    @property
    def reply_limit(self) -> int:
        return self._server.reply_limit

    def request(self, name: str) -> bytes:
        request = self._server.request(name)
        return request[:-1] if self.truncates_upload_request and self.phase is Phase.UPLOAD else request

    def receive(self, name: str, message: Buffer) -> None:
        self._record(self.phase, len(message))
        self._server.receive(name, message)

    def advance(self) -> None:
        if self.phase is self._last_phase is not Phase.UPLOAD:
            self._work_started.wait(REACTION_SECONDS)  # a site that starts early must get the chance
        if self.phase in (self._last_phase, Phase.UPLOAD) or SITE_NAME in self._server.waiting:
            raise RoundAborted(self.phase, 0, 1)
        for name, peer in self._peers.items():
            self._server.receive(name, peer.receive(self._server.request(name)))
        self._server.advance()
