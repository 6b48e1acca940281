"""The two endpoints of a transport under test. They record what the transport does to each message."""

import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from secagg.encoding.base import Aggregate
from secagg.protocol.messages import PHASES, Buffer, Phase
from secagg.protocol.store import MemoryStore
from secagg.testing.client_attacks import Cheat, CheatingClient
from secagg.testing.scenario import ClientFactory, Scenario, ScenarioServer

_LATE_REPLY_LEAD_SECONDS = 0.05  # The time by which a late reply precedes the replies of the next phase.


class Delay(NamedTuple):
    """The site `name` blocks in `phase`. It replies once that phase has ended if `is_late`, and otherwise never."""

    name: str
    phase: Phase
    is_late: bool


class SimulatedSite:
    """The client endpoint of a transport under test. `check_transport` creates one for each client.

    Call it with a request. It returns the reply, or None once the client has dropped out. In the rounds that test
    timeouts, the call blocks until the transport has ended the phase or the round.

    Args:
        name: The name of the client.
        server: The server of the round, which records each message.
        make_client: Creates the client. With None, the client is a `secagg.Client`.

    Attributes:
        identity: The client's identity, for authenticating to the transport.
    """

    def __init__(self, name: str, server: RecordingServer, make_client: ClientFactory | None) -> None:
        self.identity = server.scenario.identities[name]
        self._name = name
        self._server = server
        self._reply_cache: dict[bytes, bytes] = {}  # A transport may deliver a request twice.
        self._client = server.scenario.client(name, MemoryStore(), make_client)
        if name in server.cheats:
            self._client = CheatingClient(self._client, server.cheats[name])

    def __call__(self, request: Buffer) -> bytes | None:
        name = self._name
        server = self._server
        request = bytes(request)
        server.check_delivery(f"the request to {name!r}", name, request, server.sent_requests)
        phase = server.phase
        if name not in server.waiting or server.scenario.silent(name, phase):
            return None
        if request not in self._reply_cache:
            reply = self._client.receive(request, server.scenario.updates[name])
            self._reply_cache[request] = reply
            server.sent_replies.setdefault(name, []).append(reply)
        return self._reply_cache[request] if server.apply_delay(name, phase) else None


class RecordingServer(ScenarioServer):
    """Records delivery faults in `faults` instead of raising them, since a transport may suppress exceptions."""

    def __init__(self, scenario: Scenario, cheats: Mapping[str, Cheat], delay: Delay | None) -> None:
        super().__init__(scenario)
        self.cheats = cheats
        self.delay = delay
        self.delay_seconds = 0.0  # How long the delayed site blocked.
        self.progress_time = time.monotonic()  # When a reply was last accepted or a phase ended.
        self._is_closed = False
        self._phase_ended = threading.Condition()
        self.sent_requests: dict[str, list[bytes]] = {}
        self.sent_replies: dict[str, list[bytes]] = {}
        self.faults: list[str] = []
        self.uploader_names: list[str] = []

    def request(self, name: str) -> bytes:
        request = super().request(name)
        self.sent_requests.setdefault(name, []).append(request)
        return request

    def receive(self, name: str, message: Buffer) -> None:
        self.check_delivery(f"the reply from {name!r}", name, bytes(message), self.sent_replies)
        super().receive(name, message)
        self.progress_time = time.monotonic()
        if self.phase is Phase.UPLOAD:
            self.uploader_names.append(name)

    def advance(self) -> Aggregate | None:
        for name in self.waiting:
            if name not in self.cheats and not self.is_unresponsive(name):
                self.faults.append(f"in phase {self.phase}, the request to {name!r} or its reply was lost")
        try:
            return super().advance()
        finally:
            self.progress_time = time.monotonic()
            with self._phase_ended:
                self._phase_ended.notify_all()

    def close(self) -> None:
        """Unblock the delayed site."""
        with self._phase_ended:
            self._is_closed = True
            self._phase_ended.notify_all()

    def is_unresponsive(self, name: str) -> bool:
        """Return whether the site `name` sends no reply before the current phase ends."""
        is_delayed = self.delay is not None and (self.delay.name, self.delay.phase) == (name, self.phase)
        return is_delayed or self.scenario.silent(name, self.phase)

    def apply_delay(self, name: str, phase: Phase) -> bool:
        """Block the site `name` as `delay` specifies, and return whether it then sends its reply to `phase`."""
        delay = self.delay
        if delay is None:
            return True
        if (name, phase) != (delay.name, delay.phase):
            if delay.is_late and PHASES.index(phase) == PHASES.index(delay.phase) + 1:
                time.sleep(_LATE_REPLY_LEAD_SECONDS)
            return True

        def is_unblocked() -> bool:
            is_over = self._is_closed or self.phase in (Phase.DONE, Phase.FAILED)
            return is_over or (delay.is_late and self.phase is not phase)

        start_time = time.monotonic()
        with self._phase_ended:
            self._phase_ended.wait_for(is_unblocked)
        self.delay_seconds = time.monotonic() - start_time
        return delay.is_late

    def check_delivery(
        self, description: str, name: str, received: bytes, sent_messages: Mapping[str, list[bytes]]
    ) -> None:
        """Record a fault unless `received` is in `sent_messages[name]`."""
        if received in sent_messages.get(name, []):
            return
        # Copy the items, since another thread of the transport may add one.
        owners = [owner for owner, messages in list(sent_messages.items()) if received in messages]
        if owners:
            fault = f"belongs to {owners[0]!r}"
        elif name not in sent_messages:
            fault = "arrived, but none was sent"
        else:
            fault = _describe_difference(sent_messages[name][-1], received)
        self.faults.append(f"in phase {self.phase}, {description} {fault}")


def _describe_difference(sent: bytes, received: bytes) -> str:
    if len(received) != len(sent):
        return f"had {len(sent)} bytes and arrived with {len(received)}"
    offset = next(offset for offset in range(len(sent)) if sent[offset] != received[offset])
    return f"was changed at byte {offset}"
