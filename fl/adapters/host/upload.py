"""A site's side of a round: answers each request, runs the app for the upload, and under a budget fixes its time."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from secagg import wire
from secagg.dp import Clock, FixedTimeStep, PrivatePolicy
from secagg.encoding.base import Update
from secagg.errors import BudgetExhausted, InputError, PolicyViolation, ProtocolViolation, SecAggError, StepOverrun
from secagg.fl.adapters.host.advice import format_policy_advice
from secagg.fl.adapters.host.aggregation_spec import AggregationSpec, ResultMismatch
from secagg.fl.adapters.host.interface import App, AppResult, Envelope, Host, ModelArrays
from secagg.fl.adapters.host.site import PrivacySettingsError, Site
from secagg.fl.adapters.host.ties import group_identical_names
from secagg.protocol import messages
from secagg.protocol.client import Client
from secagg.protocol.messages import Phase
from secagg.protocol.session import Session


class AppFailure(InputError):
    """The app raised an exception or replied with an error. Its cause may depend on the data, and is never sent."""


def handle_request(host: Host, site: Site, state: Envelope, request: Envelope, app: App, clock: Clock) -> Envelope:
    """Return the reply to one request of a `RoundDriver`. For an exception, reply with `describe_failure`.

    `state` holds secrets and is modified, also on failure. Keep it at the site until the next request.
    Postcondition: the app has run at most once, and under a budget the reply's size and time do not depend on the app
    unless `StepOverrun` is raised.
    """
    session = Session().restore(state["session"]) if "session" in state else Session()
    client = Client(site.identity, site.roster, site.store, site.policy, session=session)
    message = request["message"]
    if not _starts_round(message):
        if "client" not in state:
            raise ProtocolViolation("this site has no round in progress; it may have restarted")
        client.restore(state["client"])
    try:
        client.prepare(message)
        if client.phase is Phase.UPLOAD and "task" in request:
            state.pop("client", None)  # so the app runs at most once a round, whatever follows
            reply = _handle_upload_request(host, site, client, request, app, clock)
        else:
            reply = Envelope(message=client.receive(message))
    except PolicyViolation as error:
        raise PolicyViolation(f"{error}{_format_advice(host, site, message)}") from None
    state.update(client=client.save(), session=session.save())  # after the last phase, `client` holds no secret
    return reply


def describe_failure(host: Host, error: Exception, site: Site | None) -> str:
    """Log the cause, and return text for the server that cannot depend on the data. `site` is None before it opens."""
    if isinstance(error, PrivacySettingsError):
        return str(error)
    if isinstance(error, ProtocolViolation | BudgetExhausted):
        return f"{type(error).__name__}: {error}"
    host.logger.error("secagg: this site cannot handle the message", exc_info=error)
    if isinstance(error, StepOverrun):  # its text holds the app's duration
        return "this site has left the study: it had no upload after secagg-step-seconds"
    if site is None or site.policy.has_budget:
        return "the site's secagg settings or files are unusable; its log has the cause"
    if isinstance(error, ResultMismatch):
        return str(error)
    return "the app failed, or its reply is outside the round's bounds; the site's log has the cause"


def _starts_round(message: bytes) -> bool:
    return message[:1] in (messages.TAGS[messages.Announcement], messages.TAGS[messages.SessionRequest])


def _format_advice(host: Host, site: Site, message: bytes) -> str:
    with suppress(SecAggError):  # an invalid announcement has no advice
        announcement = messages.read_announcement(message)
        if announcement.version == messages.PROTOCOL_VERSION:
            return f". {format_policy_advice(host, site.policy, announcement, site.roster)}"
    return ""


def _handle_upload_request(
    host: Host, site: Site, client: Client, request: Envelope, app: App, clock: Clock
) -> Envelope:
    context = app.encode_context(request["task"])
    spec, model = _validate_request(client, request, app, context)
    encode = partial(client.receive, request["message"])
    assert client.round is not None
    if not isinstance(site.policy, PrivatePolicy):
        return Envelope(
            message=encode(spec.create_update(model, run_app(app.compute_result), client.round.encoding, context))
        )

    def compute_update_or_zeros(_: FixedTimeStep) -> Update:
        try:
            result = run_app(app.compute_result)
            update = spec.create_private_update(model, result, context)
            _log_wrong_constants(host, spec, model, result)
            _log_wrong_ties(host, spec, result)
            return update
        except Exception:
            # The server can choose a model that fails on some data only, and ε would not cover a refusal.
            host.logger.exception("secagg: the app returned no usable model, so this site uploads a change of zero")
            return spec.create_zero_update(model, context)

    assert site.step_seconds is not None
    ledger = site.policy.ledger
    upload = FixedTimeStep(ledger.store, site.step_seconds, compute_update_or_zeros, clock=clock).run(encode)
    spent = ledger.spent
    host.logger.info("secagg: this site has spent %s", spent)
    return Envelope(message=upload, spent=wire.pack(spent))


def _log_wrong_constants(host: Host, spec: AggregationSpec, model: ModelArrays, result: AppResult) -> None:
    """Whether a tensor changed may depend on the records, so under a budget only the site's log has it."""
    if changed_names := spec.list_changed_constants(model, result):
        host.logger.error("secagg: the server lists %.1000s as constants, so their change is lost", changed_names)
    if unchanged_names := spec.list_unchanged_variables(model, result):
        text = "secagg: the app did not change %.1000s, which get noise. If they are frozen, list them in `constants`"
        host.logger.warning(text, unchanged_names)


def _log_wrong_ties(host: Host, spec: AggregationSpec, result: AppResult) -> None:
    if broken_ties := spec.list_broken_ties(result):
        text = "secagg: the server lists %.1000s as tied, but they differ, so the change of each first name is lost"
        host.logger.error(text, broken_ties)
    if groups := group_identical_names({name: result.arrays[name] for name in spec.tensor_names}):
        text = "secagg: the app returned identical values for %.1000s. If it always does, list them in `tied`"
        host.logger.warning(text, groups)


def run_app[T](call_app: Callable[[], T]) -> T:
    """Return the result of `call_app`, or raise `AppFailure` for any exception."""
    try:
        return call_app()
    except BaseException as error:  # SystemExit, CancelledError and Rust panics can depend on the data too
        raise AppFailure("the app raised an exception, or its reply is unusable") from error


def _validate_request(
    client: Client, request: Envelope, app: App, context: bytes
) -> tuple[AggregationSpec, ModelArrays]:
    """Run every check that depends only on public values, before the app reads a record."""
    client.validate_upload(request["message"], context)
    assert client.round is not None
    spec = wire.unpack(AggregationSpec, request["task"])
    try:
        model = app.read_model(spec.model_key) if spec.model_key else {}
        spec.validate_against(model, client.round.encoding, client.policy.has_budget)
    except InputError as error:
        raise ProtocolViolation(f"the round's aggregation spec is invalid: {error}") from None
    return spec, model
