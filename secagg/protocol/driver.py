"""The synchronous round loop. A transport supplies only the exchange of one phase's messages."""

from collections.abc import Callable, Iterable

from secagg.encoding.base import Aggregate
from secagg.errors import ProtocolViolation
from secagg.protocol.messages import Buffer
from secagg.protocol.server import Server

type Exchange = Callable[[Server], Iterable[tuple[str, Buffer]]]
type OnViolation = Callable[[str, ProtocolViolation], object]


def drive_round(server: Server, exchange: Exchange, on_violation: OnViolation | None = None) -> Aggregate:
    """Run every remaining phase of `server` and return the aggregate.

    Args:
        server: The round's server.
        exchange: Called once per phase with `server`. It sends `server.request(name)` to the clients in
            `server.waiting` and yields `(name, reply)` pairs, with each name authenticated. A client that it yields
            no reply for drops out. Each reply is consumed before the next is requested, so a generator holds one
            upload at a time.
        on_violation: Called with the client's name and the error when `server` rejects a reply, after which the
            round continues. If None, the error is raised.

    Raises:
        RoundAborted: Too few clients replied in some phase.
        ProtocolViolation: A reply is invalid and `on_violation` is None.
    """
    while True:
        for name, reply in exchange(server):
            try:
                server.receive(name, reply)
            except ProtocolViolation as error:
                if on_violation is None:
                    raise
                on_violation(name, error)
            del reply  # otherwise an upload stays in memory while `exchange` produces the next
        aggregate = server.advance()
        if aggregate is not None:
            return aggregate
