"""The transport's exceptions, in addition to those of `secagg.errors`."""

from secagg.errors import InputError, SecAggError


class TransportError(SecAggError):
    """The peer cannot be reached, is not trusted, or did not connect in time."""


class LoginRefused(TransportError):
    """The hub rejected this site's login, and a retry would fail too.

    Args:
        message: The cause.
        close_code: The WebSocket close code that the hub sent. It is also an attribute.
    """

    def __init__(self, message: str, close_code: int | None = None) -> None:
        super().__init__(message)
        self.close_code = close_code


class UntrustedCertificate(TransportError):
    """The hub's certificate failed verification, with OpenSSL's `verify_code`."""

    def __init__(self, message: str, verify_code: int | None = None) -> None:
        super().__init__(message)
        self.verify_code = verify_code


class ConnectTimeout(TransportError):
    """The hub, or too many sites, stayed unreachable until a timeout."""


class MissingReplyTime(InputError):
    """A client with a privacy budget was given no `step_seconds`."""
