"""Malicious clients. An attack may get its client dropped or abort the round, but must never change the sum."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from secagg.encoding.base import Update
from secagg.protocol import messages
from secagg.protocol.messages import PHASES, Phase
from secagg.testing.scenario import Receiver


@dataclass(frozen=True)
class Cheat:
    """A modification of a client's reply in one phase.

    Attributes:
        name: A short description of the modification.
        phase: The phase whose reply is modified.
        tamper_reply: Maps the honest reply to the modified one, or to itself if it is of another kind of round.
        may_abort: Whether the round may abort. If false, the client counts as at most one dropout.
        is_rejected: Whether the server must reject the modified reply, and drop the client in `phase`.
    """

    name: str
    phase: Phase
    tamper_reply: Callable[[bytes], bytes] = field(repr=False)
    may_abort: bool = field(default=False, repr=False)
    is_rejected: bool = field(default=True, repr=False)


@dataclass(frozen=True)
class CheatingClient:
    """A client that follows the protocol except for one modified reply.

    Attributes:
        client: The honest client that computes each reply.
        cheat: The modification to apply, such as an element of `CHEATS`.
    """

    client: Receiver
    cheat: Cheat

    def receive(self, message: bytes, update: Update | None = None) -> bytes:
        """Process one server request.

        Args:
            message: The encoded request.
            update: The client's input. Required in `Phase.UPLOAD`.

        Returns:
            The reply of `client`, modified if it belongs to `cheat.phase`.
        """
        reply = self.client.receive(message, update)
        decoded_reply, _ = messages.decode(reply)
        return self.cheat.tamper_reply(reply) if decoded_reply.phase is self.cheat.phase else reply


def _modify_field(field_name: str, modify: Callable[[bytes], bytes], reply: bytes) -> bytes:
    message, vector = messages.decode(reply)
    if not hasattr(message, field_name):
        return reply
    changes: dict[str, Any] = {field_name: modify(getattr(message, field_name))}
    return messages.encode(replace(message, **changes)) + vector


def _zero_field(field_name: str, reply: bytes) -> bytes:
    return _modify_field(field_name, lambda value: bytes(len(value)), reply)


def _flip_last_bit(field_name: str, reply: bytes) -> bytes:
    return _modify_field(field_name, lambda value: value[:-1] + bytes([value[-1] ^ 1]), reply)


def _report_missing_key(reply: bytes) -> bytes:
    message, _ = messages.decode(reply)
    return (
        messages.encode(messages.KeyMissing(message.round_id)) if isinstance(message, messages.SessionUpload) else reply
    )


def _create_aborting_cheat(name: str, phase: Phase, tamper_reply: Callable[[bytes], bytes]) -> Cheat:
    return Cheat(name, phase, tamper_reply, may_abort=True, is_rejected=False)


CHEATS = (
    *(Cheat("a truncated reply", phase, lambda reply: reply[:-1]) for phase in PHASES),
    *(Cheat("an empty reply", phase, lambda reply: b"") for phase in PHASES),
    *(Cheat("an oversized reply", phase, lambda reply: reply + bytes(4096)) for phase in PHASES),
    *(Cheat("a reply to another round", phase, partial(_zero_field, "round_id")) for phase in PHASES),
    Cheat("unsigned keys", Phase.ADVERTISE, partial(_zero_field, "signature")),
    Cheat("an unsigned confirmation", Phase.CONFIRM, partial(_zero_field, "signature")),
    Cheat("an unsigned session key", Phase.ADVERTISE, partial(_flip_last_bit, "signed_key")),
    Cheat("an upload under other session keys", Phase.UPLOAD, partial(_zero_field, "keys_digest")),
    Cheat("a false report of a missing key", Phase.UPLOAD, _report_missing_key, is_rejected=False),
    Cheat("wrong shares", Phase.UNMASK, partial(_zero_field, "shares"), is_rejected=False),
    Cheat("one flipped bit in a share", Phase.UNMASK, partial(_flip_last_bit, "shares"), is_rejected=False),
    _create_aborting_cheat("key shares that do not open", Phase.SHARE, partial(_zero_field, "sealed")),
    _create_aborting_cheat("seed shares that do not open", Phase.UPLOAD, partial(_zero_field, "sealed")),
    _create_aborting_cheat("false digests of key shares", Phase.SHARE, partial(_zero_field, "digests")),
    _create_aborting_cheat("false digests of seed shares", Phase.UPLOAD, partial(_zero_field, "digests")),
    _create_aborting_cheat("a false commitment", Phase.UPLOAD, partial(_zero_field, "commitment")),
)
