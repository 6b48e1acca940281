"""What a host framework supplies: its names for the options, a channel to the sites, and each site's app."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from secagg.encoding.tensors import Array
from secagg.errors import MalformedMessage

type ModelArrays = dict[str, Array]


class Envelope(dict[str, bytes]):
    """The named byte strings of one request or reply, or of a site's saved state."""

    def __missing__(self, name: str) -> bytes:
        raise MalformedMessage(f"the message has no secagg field {name!r}")


@dataclass(frozen=True)
class Host:
    """A framework's logger, and the constructors that advice names: the server's, and the site's with its policy."""

    logger: logging.Logger
    server_name: str
    site_name: str


@dataclass(frozen=True, repr=False)
class AppResult:
    """What a site's app computed. `metrics` includes the weight. Only the entries that the round lists are sent."""

    arrays: ModelArrays
    metrics: Mapping[str, Any]


class Channel(Protocol):
    """The server's connection to the sites of one round."""

    def encode_context(self, packed_spec: bytes) -> bytes:
        """Return an encoding of `packed_spec` and of every input that the apps receive."""

    def send_requests(self, step: str, requests: Mapping[str, Envelope]) -> Iterable[tuple[str, Envelope | str]]:
        """Send each named site its request. Yield its reply or the reason for its refusal, or nothing on a timeout."""


class App(Protocol):
    """A site's app, and the inputs that the server sent it."""

    def encode_context(self, packed_spec: bytes) -> bytes:
        """Return what `Channel.encode_context` returns for the inputs that this site received."""

    def read_model(self, model_key: str) -> ModelArrays:
        """Return the server's model, or raise `InputError`. It must read no data."""

    def compute_result(self) -> AppResult:
        """Run the app. It is called at most once for a request, after every check of public values."""
