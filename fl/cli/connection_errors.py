"""Adds the settings key or the command that resolves a connection error, which the transport does not know."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from secagg.transport.errors import ConnectTimeout, LoginRefused, TransportError, UntrustedCertificate
from secagg.transport.login import LoginCloseCode

_NAME_MISMATCH_CODES = (62, 64)  # OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH
_VALIDITY_PERIOD_CODES = (9, 10)  # X509_V_ERR_CERT_NOT_YET_VALID and X509_V_ERR_CERT_HAS_EXPIRED
_LOGIN_ADVICE = {
    LoginCloseCode.OTHER_ROSTER: (
        "If the roster has changed, get the new file, and review it with `secagg roster accept`"
    ),
    LoginCloseCode.UNKNOWN_KEY: (
        "The coordinator has removed this site, has another key for it than site.identity, or has not restarted since "
        "the roster changed: compare the output of `secagg roster show`"
    ),
    LoginCloseCode.ALREADY_CONNECTED: (
        "Stop the other process that has this key, or retry after the coordinator's network.silence_seconds"
    ),
}


@contextmanager
def explain_site_errors(ca_path: Path | None) -> Iterator[None]:
    """Append advice to a site's `TransportError`. `ca_path` is the value of `site.ca`."""
    try:
        yield
    except TransportError as error:
        if advice := _get_site_advice(error, ca_path):
            _append_advice(error, advice)
        raise


@contextmanager
def explain_coordinator_errors() -> Iterator[None]:
    """Append advice to a coordinator's `ConnectTimeout`."""
    try:
        yield
    except ConnectTimeout as error:
        _append_advice(error, "The timeout is network.wait_seconds. Run the same command again when the sites are up")
        raise


def _append_advice(error: TransportError, advice: str) -> None:
    error.args = (f"{str(error).removesuffix('.')}. {advice}",)


def _get_site_advice(error: TransportError, ca_path: Path | None) -> str | None:
    match error:
        case LoginRefused(close_code=int(close_code)):
            return _LOGIN_ADVICE.get(LoginCloseCode(close_code))
        case ConnectTimeout():
            return "The timeout is site.limits.give_up_seconds. Run the same command again when the coordinator is up"
        case UntrustedCertificate() if error.verify_code in _NAME_MISMATCH_CODES:
            return "The URL must have a host name that the coordinator passed to `secagg init`"
        case UntrustedCertificate() if error.verify_code in _VALIDITY_PERIOD_CODES:
            return "Check this machine's clock, or ask the coordinator to renew its certificate"
        case UntrustedCertificate():
            trusted = f"is {ca_path}" if ca_path else "is not set, so only the system's authorities are trusted"
            return f"site.ca {trusted}; it must be the coordinator's ca.pem"
    return None
