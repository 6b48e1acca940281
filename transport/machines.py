"""The state machines that the transport drives. `secagg.Server` and `secagg.Client` implement them."""

from collections.abc import Sequence
from typing import Protocol

from secagg.encoding.base import Update
from secagg.protocol.messages import Buffer, Phase


class ServerMachine[Result](Protocol):
    """The server's side of one round. It is called from one thread at a time."""

    @property
    def phase(self) -> Phase:
        """The current phase."""

    @property
    def waiting(self) -> Sequence[str]:
        """The sites that have not replied in this phase. Except in a `Server`, its initial value is the cohort."""

    @property
    def reply_limit(self) -> int:
        """The maximum length of a valid reply in this phase, in bytes."""

    def request(self, name: str, /) -> bytes:
        """Build a request of the current phase.

        Args:
            name: The site to send it to.

        Returns:
            The encoded request.
        """

    def receive(self, name: str, message: Buffer, /) -> None:
        """Process one reply.

        Args:
            name: The site that sent it.
            message: The reply. The buffer is overwritten afterwards, so copy what must be kept.

        Raises:
            ProtocolViolation: `message` is invalid. The hub drops the site from the round.
        """

    def advance(self) -> Result | None:
        """End the current phase.

        Returns:
            The round's result, or None if another phase follows.

        Raises:
            RoundAborted: Too few sites replied.
        """


class ClientMachine(Protocol):
    """A client's side of one round."""

    @property
    def phase(self) -> Phase:
        """The phase of the next request. The transport first calls `prepare` on a `Client`, but on no other class."""

    def receive(self, message: bytes, update: Update | None, /) -> bytes:
        """Process one request. It is called in a worker thread, or within a timed step.

        Args:
            message: The request.
            update: The client's input if `phase` is `Phase.UPLOAD`, and otherwise None.

        Returns:
            The encoded reply.
        """
