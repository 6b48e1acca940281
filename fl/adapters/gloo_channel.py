"""Framed point-to-point messages between two ranks of a gloo group."""

import struct
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.dlpack import from_dlpack

from secagg.errors import ProtocolViolation, SecAggError
from secagg.protocol.messages import Buffer

_TAG = 0x5ECA66  # separates these messages from the application's own
# Gloo needs an upper limit on the size of a message before receiving it, and each transfer has a high fixed cost.
# So a header gives the size, and a message up to this limit follows it in the same transfer.
_MAX_INLINE_BYTES = 1 << 18
_HEADER = struct.Struct("<qq")  # size or error code, failed rank
_ABORTED_CODE = -1
_LOST_CODE = -2


class StepAborted(SecAggError):
    """Another rank aborted this step, and has raised the cause itself. The next step can proceed.

    Args:
        rank: The rank that aborted the step. It is stored as `rank`.
    """

    def __init__(self, rank: int) -> None:
        super().__init__(rank)
        self.rank = rank

    def __str__(self) -> str:
        return f"rank {self.rank} aborted this step; the error raised on that rank has the cause"


class RankLost(SecAggError):
    """A rank disconnected, timed out or announced an invalid message size. No further step is possible in this group.

    Args:
        rank: The lost rank. It is stored as `rank`.
    """

    def __init__(self, rank: int) -> None:
        super().__init__(rank)
        self.rank = rank

    def __str__(self) -> str:
        return f"the connection to rank {self.rank} is lost"


class _ChannelState(Enum):
    READY_TO_SEND = auto()
    READY_TO_RECEIVE = auto()
    PEER_ABORTED = auto()


class GlooChannel:
    """Messages to and from one peer. The two ends alternate, so either can send an abort instead of its message."""

    def __init__(self, group: dist.ProcessGroup, peer_rank: int) -> None:
        self._group = group
        self._peer_rank = peer_rank
        self._is_lost = False
        self._receive_buffer = np.empty(0, np.uint8)
        self._state = _ChannelState.PEER_ABORTED

    def start_round(self, is_sender: bool) -> None:
        """Set the direction of the round's first message."""
        self._state = _ChannelState.READY_TO_SEND if is_sender else _ChannelState.READY_TO_RECEIVE

    def send(self, message: Buffer) -> None:
        """Send `message`, or raise `RankLost`."""
        self._state = _ChannelState.READY_TO_RECEIVE
        if len(message) <= _MAX_INLINE_BYTES:
            self._write(_HEADER.pack(len(message), 0) + message)
        else:
            self._write(_HEADER.pack(len(message), 0))
            self._write(message)

    def receive(self, max_bytes: int) -> memoryview:
        """Return the next message, valid until the next one is read, or raise `StepAborted` or `RankLost`."""
        self._state = _ChannelState.PEER_ABORTED  # until a whole message has arrived
        frame = self._read(_HEADER.size + _MAX_INLINE_BYTES)
        size, reported_rank = _HEADER.unpack_from(frame)
        # Only rank 0 relays the failures of other ranks.
        failed_rank = reported_rank if self._peer_rank == 0 else self._peer_rank
        if size == _ABORTED_CODE:
            raise StepAborted(failed_rank)
        if size == _LOST_CODE:
            raise RankLost(failed_rank)
        if not 0 < size <= max_bytes:
            self._is_lost = True  # the body stays unread, so no later header can be located
            cause = ProtocolViolation(f"rank {self._peer_rank} announced {size} bytes; expected 1 to {max_bytes}")
            raise RankLost(self._peer_rank) from cause
        message = frame[_HEADER.size : _HEADER.size + size] if size <= _MAX_INLINE_BYTES else self._read(size)
        self._state = _ChannelState.READY_TO_SEND
        return message

    def abort_round(self, error: Exception, max_bytes: int) -> None:
        """Discard the peer's pending message, if any, and send it the failed rank. The cause is not sent."""
        failed_rank = error.rank if isinstance(error, StepAborted | RankLost) else self._group.rank()
        error_code = _LOST_CODE if isinstance(error, RankLost) else _ABORTED_CODE
        with suppress(StepAborted, RankLost):
            if self._state is _ChannelState.READY_TO_RECEIVE:
                self.receive(max_bytes)
            if self._state is _ChannelState.READY_TO_SEND:
                self._write(_HEADER.pack(error_code, failed_rank))

    def _read(self, size: int) -> memoryview:
        if size > len(self._receive_buffer):  # reused: the page faults of an allocation cost more than the transfer
            self._receive_buffer = np.zeros(size, np.uint8)
        buffer = self._receive_buffer.data[:size]
        self._transfer(self._group.recv, buffer)
        return buffer

    def _write(self, data: Buffer) -> None:
        self._transfer(self._group.send, data)

    def _transfer(self, operation: Callable[[list[torch.Tensor], int, int], dist.Work], buffer: Buffer) -> None:
        if self._is_lost:
            raise RankLost(self._peer_rank)
        tensor = from_dlpack(np.frombuffer(buffer, np.uint8))  # unlike `frombuffer`, accepts read-only memory
        try:
            operation([tensor], self._peer_rank, _TAG).wait()
        except RuntimeError as error:
            self._is_lost = True
            raise RankLost(self._peer_rank) from error
