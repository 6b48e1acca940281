"""State machines for an exchange of one request and one reply, which the transport carries like a secure round."""

from collections.abc import Callable, Mapping

from secagg.encoding.base import Update
from secagg.errors import OutOfTurn, RoundAborted
from secagg.protocol.messages import Buffer, Phase


class SinglePhaseServer[Answer]:
    """The coordinator's side.

    Args:
        requests: The message for each site of the cohort.
        phase: The phase whose deadline applies.
        min_reply_count: With fewer valid replies, the exchange aborts.
        reply_limit: The maximum size of a reply, in bytes.
        parse_reply: Returns the answer in a reply, or raises `ProtocolViolation`.
    """

    def __init__(
        self,
        requests: Mapping[str, bytes],
        phase: Phase,
        min_reply_count: int,
        reply_limit: int,
        parse_reply: Callable[[bytes], Answer],
    ) -> None:
        self.phase = phase
        self.reply_limit = reply_limit
        self._pending_requests = dict(requests)
        self._min_reply_count = min_reply_count
        self._parse_reply = parse_reply
        self._answers: dict[str, Answer] = {}

    @property
    def waiting(self) -> list[str]:
        return sorted(self._pending_requests)

    def request(self, name: str) -> bytes:
        return self._pending_requests[name]

    def receive(self, name: str, message: Buffer) -> None:
        if self._pending_requests.pop(name, None) is None:
            raise OutOfTurn(f"no reply is expected from {name!r}")
        self._answers[name] = self._parse_reply(bytes(message))

    def advance(self) -> dict[str, Answer]:
        self._pending_requests.clear()
        if len(self._answers) < self._min_reply_count:
            error = RoundAborted(self.phase, len(self._answers), self._min_reply_count)
            self.phase = Phase.FAILED
            raise error
        self.phase = Phase.DONE
        return dict(sorted(self._answers.items()))


class SinglePhaseClient:
    """The site's side. `create_reply` receives the site's update if `phase` is the upload."""

    def __init__(self, phase: Phase, create_reply: Callable[[Update | None], bytes]) -> None:
        self.phase = phase
        self._create_reply = create_reply

    def receive(self, message: bytes, update: Update | None) -> bytes:
        if self.phase is Phase.DONE:
            raise OutOfTurn("this exchange has already been answered")
        self.phase = Phase.DONE
        return self._create_reply(update)
