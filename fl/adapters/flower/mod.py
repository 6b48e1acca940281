"""The site's side: a mod that handles each phase of a round, and calls the app only for the upload."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from flwr.app import Context, Message, MessageType, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from secagg.crypto.primitives import Primitives
from secagg.dp import Clock
from secagg.errors import InputError, PolicyViolation
from secagg.fl.adapters.flower.envelope import (
    IDENTIFY_STEP,
    RECORD_KEY,
    encode_node_binding,
    encode_round_context,
    get_category,
    pack_envelope,
    unpack_envelope,
)
from secagg.fl.adapters.flower.internals import (
    FLOWER,
    OutermostMod,
    copy_with_content,
    create_error_reply,
    install_hooks,
)
from secagg.fl.adapters.flower.records import read_model, read_result
from secagg.fl.adapters.flower.simulation import open_simulated_site
from secagg.fl.adapters.host.interface import AppResult, Envelope, ModelArrays
from secagg.fl.adapters.host.simulation import StoppedClock
from secagg.fl.adapters.host.site import Site, open_site
from secagg.fl.adapters.host.upload import describe_failure, handle_request, run_app
from secagg.protocol.policy import Policy

_PLAINTEXT_CATEGORIES = {MessageType.EVALUATE, MessageType.QUERY}
_ROSTER_CACHE_KEY = "secagg-roster"

# On import: the app's module can fail before it creates a mod, and an unpickled mod runs no constructor.
install_hooks()


class SecureMod(OutermostMod):
    """A mod that sends the app's replies only as masked inputs. It must be first in `ClientApp(mods=[...])`.

    The app's lifespan and other mods run inside it, and only for a message that the app itself must handle. In Flower's
    simulation runtime, and nowhere else, a node without key files accepts throwaway keys from the server.

    Args:
        policy: What the site requires of a round.
        plain: The categories, of "evaluate" and "query", whose replies may go to the server unmasked.
        settings: Returns a site's `secagg-*` settings; by default, its node config.
        clock: Measures and waits for `secagg-step-seconds`; by default, the real clock.

    Raises:
        InputError: `plain` names another category.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        plain: Collection[str] = (),
        settings: Callable[[Context], Mapping[str, object]] = lambda context: context.node_config,
        clock: Clock | None = None,
    ) -> None:
        if not set(plain) <= _PLAINTEXT_CATEGORIES:
            raise InputError(f"plain is {plain!r:.40}; expected a list that contains only 'evaluate' and 'query'")
        self._policy = policy or Policy()
        self._plain_categories = frozenset(plain)
        self._get_settings = settings
        self._clock = clock or Clock()

    def handle_message(self, message: Message, context: Context, call_app: ClientAppCallable) -> Message:
        """Handle one message from the server. The adapter's hook in `ClientApp` calls this method.

        Flower would send the server any exception's text, so no `Exception` propagates. An error reply holds only
        text that cannot depend on the site's data, and the site's log has the cause.

        Args:
            message: A step of a secure round, or a message for the app.
            context: The node's context. Its state holds the round's secrets between messages.
            call_app: Runs the app's lifespan, its other mods and its registered function.

        Returns:
            The reply to the step, the app's own reply for a category in `plain`, or an error reply.
        """
        site = None
        try:
            settings = self._get_settings(context)
            request = unpack_envelope(message.content)
            site = open_simulated_site(request, context, settings, self._policy)
            clock = StoppedClock() if site else self._clock
            site = site or self._open_site(settings, context)
            if RECORD_KEY in message.content:
                app = _MessageApp(message, context, call_app, site.policy.has_budget)
                fields = self._handle_request(site, request, app, clock)
                return Message(RecordDict({RECORD_KEY: pack_envelope(**fields)}), reply_to=message)
            self._validate_plain_category(get_category(message), site.policy)
            return run_app(lambda: call_app(message, context))
        except Exception as error:
            return create_error_reply(message, describe_failure(FLOWER, error, site))

    def _open_site(self, settings: Mapping[str, object], context: Context) -> Site:
        roster_cache = unpack_envelope(context.state, _ROSTER_CACHE_KEY)
        site = open_site(settings, self._policy, roster_cache)
        context.state[_ROSTER_CACHE_KEY] = pack_envelope(**roster_cache)
        return site

    def _validate_plain_category(self, category: str, policy: Policy) -> None:
        if category in _PLAINTEXT_CATEGORIES and policy.has_budget:
            raise PolicyViolation(f"a site with a privacy budget rejects {category} messages")
        if category not in self._plain_categories:
            option = f" with `{category}_metrics`" if category in _PLAINTEXT_CATEGORIES else ""
            suggestion = f"use SecureGrid{option}, or SecureServerApp for a NumPyClient"
            raise PolicyViolation(f"this site rejects {category} messages in plaintext: {suggestion}")

    def _handle_request(self, site: Site, request: Envelope, app: _MessageApp, clock: Clock) -> Envelope:
        context = app.context
        if request["step"] == IDENTIFY_STEP.encode():
            signature = Primitives().sign(site.identity.secret, encode_node_binding(context, context.node_id))
            return Envelope(name=site.identity.name.encode(), signature=signature)
        state = unpack_envelope(context.state)
        context.state.pop(RECORD_KEY, None)  # the app may copy, log or clear its state
        try:
            return handle_request(FLOWER, site, state, request, app, clock)
        finally:
            context.state[RECORD_KEY] = pack_envelope(**state)


@dataclass(frozen=True)
class _MessageApp:
    """The `App` of one message."""

    message: Message
    context: Context
    call_app: ClientAppCallable
    has_budget: bool

    def encode_context(self, packed_spec: bytes) -> bytes:
        return encode_round_context(self.message, self.context) + packed_spec

    def read_model(self, model_key: str) -> ModelArrays:
        return read_model(self.message.content, model_key)

    def compute_result(self) -> AppResult:
        records = RecordDict({name: record for name, record in self.message.content.items() if name != RECORD_KEY})
        reply = self.call_app(copy_with_content(self.message, records), self.context)
        if reply.has_error():
            raise InputError(f"the app replied with an error: {reply.error.reason}")
        return read_result(self.message, reply.content, has_metrics=not self.has_budget)
