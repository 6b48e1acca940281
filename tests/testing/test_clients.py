"""`check_client` reports the fault in a client that lacks one check."""

import copy
import inspect
import re
import sys
from types import ModuleType, SimpleNamespace
from weakref import WeakKeyDictionary

import pytest

import secagg.protocol.client
import secagg.protocol.client_states
import secagg.protocol.session_client
from secagg import Client, MemoryStore, OutOfTurn, Phase, Policy, Primitives, ProtocolViolation, Session
from secagg.testing import LIES, Counterexample, check_client, stateful


def load_mutated_client(old_text, new_text, monkeypatch):
    """Return a copy of `Client` with `old_text` replaced in its source. The original class is unchanged."""
    modules = (secagg.protocol.client_states, secagg.protocol.session_client, secagg.protocol.client)
    sources = {module.__name__: inspect.getsource(module) for module in modules}
    assert "".join(sources.values()).count(old_text) == 1
    for name, source in sources.items():
        module = ModuleType(name.replace("secagg.protocol.", "mutated_"))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        mutated_source = re.sub(r"secagg\.protocol\.(client_states|session_client)", r"mutated_\1", source)
        exec(mutated_source.replace(old_text, new_text), vars(module))
    return module.Client


def keep_sessions(client_type):
    """Return a factory whose clients share one session for each store."""
    sessions = WeakKeyDictionary()

    def create_client(identity, roster, store, policy):
        return client_type(identity, roster, store, policy, session=sessions.setdefault(store, Session()))

    return create_client


# Each key is the expected error message.
MUTATIONS = {
    "accepted a repeated key": ("!= 2 * len(pairs)", "< 0"),
    "accepted too few survivors": ("not self.round.graph.is_admissible(members)", "False"),
    "accepted a gap in the ring": (
        "not self.round.graph.is_admissible(members)",
        "len(members) < self.round.plan.survivors",
    ),
    "accepted survivors without the client": (
        "self.client_index not in members",
        "self.client_index not in members and set_name == 'sharers'",
    ),
    "accepted a dropout among the survivors": ("not uploaders <= sharers", "False"),
    "accepted a certificate short of the quorum": ("len(signers) < public_round.plan.quorum", "False"),
    "accepted a certificate with a forged": (
        "not primitives.verify(public_round.public_keys[signer], statement, signature)",
        "0",
    ),
    "accepted a signer from outside": ("not signers <= public_round.graph.committee", "False"),
    "from another context": ("sha256(update.context) != self.round.announcement.context_digest", "False"),
    "fails to decrypt as missing": ("share or MISSING_SHARE", "share or self.own_share"),
    "the sum of the array is": ("self.primitives.add_masks(", "vector[0] += 4096; self.primitives.add_masks("),
    "but the plan allows": ("added=context.client_index < neighbour", "added=True"),
    "differs from the digest": (
        "compute_share_digests([*shares, own_share])",
        "compute_share_digests([*shares, seed])",
    ),
    "accepted a session key that its owner": ("key.validate(secure_round, owner, context.primitives)", "pass"),
    "uploaded under an expired session key": (" or not peer_key.signed_key.is_current(secure_round.number)", ""),
    "accepted an upload request with fewer colluders": (
        "self.policy.admit(messages.decode_announcement(",
        "(lambda *arguments: derive_round(*arguments, self.policy.encodings[0]))(messages.decode_announcement(",
    ),
}


@pytest.mark.parametrize("expected_message", MUTATIONS)
def test_check_client_detects_mutation(expected_message, monkeypatch):
    old_text, new_text = MUTATIONS[expected_message]
    with pytest.raises(Counterexample, match=expected_message):
        check_client(keep_sessions(load_mutated_client(old_text, new_text, monkeypatch)))


class UnverifyingPrimitives(Primitives):
    def verify(self, public, statement, signature):
        return True


class RollbackClient:
    """Rolls back to its state before `phase` when it receives a second request."""

    def __init__(self, phase, *arguments):
        self.phase = phase
        self.client = Client(*arguments)
        self.snapshot = None

    def receive(self, message, update):
        if self.client.phase is self.phase:
            self.snapshot = copy.deepcopy(self.client)
        try:
            return self.client.receive(message, update)
        except OutOfTurn:
            return copy.deepcopy(self.snapshot or self.client).receive(message, update)


class UncheckedRestoreClient(Client):
    """Requires increasing round numbers, but does not check a restored state against the store."""

    def restore(self, saved):
        super().restore(saved)
        if self.round:
            self._journal.record = lambda *_: None


class RejectingClient(Client):
    def receive(self, message, update):
        raise ProtocolViolation("this client rejects every request")


def create_client_with_weak_policy(identity, roster, store, policy):
    return Client(identity, roster, store, Policy(server=policy.server, colluders=0, honest=2))


# Each key is the expected error message.
FAULTY_CLIENTS = {
    "keys that their owner did not sign": lambda *arguments: Client(*arguments, primitives=UnverifyingPrimitives()),
    "fewer colluders": create_client_with_weak_policy,
    "accepted a replay of round 1": lambda identity, roster, _, policy: Client(identity, roster, MemoryStore(), policy),
    "stale copy of 'site0' sent a second reply": UncheckedRestoreClient,
    "phase confirm, 'site0' sent a second reply": lambda *arguments: RollbackClient(Phase.CONFIRM, *arguments),
    "phase unmask, 'site0' sent a second reply": lambda *arguments: RollbackClient(Phase.UNMASK, *arguments),
    "rejected a valid request": RejectingClient,
}


@pytest.mark.parametrize("expected_message", FAULTY_CLIENTS)
def test_check_client_detects_faulty_client(expected_message):
    with pytest.raises(Counterexample, match=expected_message):
        check_client(FAULTY_CLIENTS[expected_message])


class UnjournaledUploadClient(Client):
    """Does not record the upload of a one-message round in its store."""

    def receive(self, message, update):
        if message[:1] == b"\x0b":
            self._journal.record = lambda *_: None
        return super().receive(message, update)


def test_check_client_detects_second_upload_of_one_message_round():
    with pytest.raises(Counterexample, match="phase upload, 'site0' accepted a replay of round 1"):
        check_client(UnjournaledUploadClient)


@pytest.mark.parametrize(
    "make_client",
    [keep_sessions(Client), lambda *arguments: SimpleNamespace(receive=Client(*arguments, session=Session()).receive)],
    ids=["session kept", "session lost after each round"],
)
def test_check_client_accepts_client_with_session(make_client):
    check_client(make_client, max_examples=8)


def test_check_client_finds_and_shrinks_multi_rule_failure(monkeypatch):
    class FirstRoundValidatingClient(Client):
        def receive(self, message, update):
            if self.round and self.round.number > 1 and update.context != b"the model":
                update = type(update)(update.values, update.weight, b"the model")
            return super().receive(message, update)

    monkeypatch.setattr(stateful, "_iterate_single_rule_cases", list)
    with pytest.raises(Counterexample, match="from another context") as error_info:
        check_client(FirstRoundValidatingClient)
    steps = [line for line in "\n".join(error_info.value.__notes__).splitlines() if line.startswith("state.")]
    assert [step.split("(")[0] for step in steps][2:] == ["state.swap_model", "state.teardown"]


def test_single_rule_cases_send_every_lie(monkeypatch):
    sent_lies = set()
    original_forge_request = stateful.LyingServer.forge_request

    def forge_and_record_request(server, lie, name):
        forged_request = original_forge_request(server, lie, name)
        if forged_request:
            sent_lies.add(lie)
        return forged_request

    monkeypatch.setattr(stateful.LyingServer, "forge_request", forge_and_record_request)
    monkeypatch.setattr(stateful, "run_state_machine_as_test", lambda *_, **__: None)
    check_client(Client)
    assert sent_lies == set(LIES)
