"""The public values of secure rounds: how each party logs them, and how they are verified again."""

from weakref import WeakKeyDictionary

from secagg.crypto.primitives import Primitives
from secagg.fl.audit.log import AuditLog, Entry
from secagg.fl.storage.files import format_json_line
from secagg.protocol import messages
from secagg.protocol.client import Client
from secagg.protocol.client_states import check_certificate
from secagg.protocol.index_set import IndexSet
from secagg.protocol.messages import Buffer, Phase
from secagg.protocol.rounds import PublicRound
from secagg.protocol.server import Server
from secagg.transport import Event, PhaseBegan

_MAX_UPLOAD_ENTRY_BYTES = 2048  # the three entries of a one-message round, without the announcement's fields


class _RoundRecorder:
    """Logs one round from the server's requests, without the keys and encrypted shares in them."""

    def __init__(self, log: AuditLog, public_round: PublicRound, **announcement_fields: object) -> None:
        self._log = log
        self._round = public_round
        self._sharers = b""
        log.append("announcement", **build_announcement_fields(public_round), **announcement_fields)

    def record_request(self, message: Buffer) -> None:
        request = messages.decode(message)[0]
        if isinstance(request, messages.UploadRequest):
            self._sharers = request.sharers
        elif isinstance(request, messages.UnmaskRequest):
            bitmaps = {"sharers": self._sharers, "survivors": request.uploaders, "signers": request.signers}
            names = {
                key: [self._round.names[index] for index in self._round.parse_index_set(bitmap)]
                for key, bitmap in bitmaps.items()
            }
            self._log.append("survivors", round_id=self._round.id.hex(), **names, signatures=request.signatures.hex())


class HubRecorder:
    """An `on_event` callback that logs each request of the coordinator before it is sent.

    Attributes:
        last_round_number: The number of the latest round.
        evaluated_model: While the sites evaluate a model, its digest. The host sets it.
    """

    def __init__(self, log: AuditLog) -> None:
        self.last_round_number = 0
        self.evaluated_model: str | None = None
        self._log = log
        self._recorders = WeakKeyDictionary[Server, _RoundRecorder]()  # groups run concurrently

    def __call__(self, event: Event) -> None:
        if not (isinstance(event, PhaseBegan) and isinstance(event.machine, Server)):
            return
        server = event.machine
        self.last_round_number = server.round.number
        if server not in self._recorders:
            fields = {"evaluated_model": self.evaluated_model} if self.evaluated_model else {}
            self._recorders[server] = _RoundRecorder(self._log, server.round, **fields)
        if not server.round.plan.is_one_message:
            self._recorders[server].record_request(server.request(server.waiting[0]))


class ClientRecorder:
    """An `on_reply` callback that logs each accepted request, and each charge, before the reply is sent.

    A one-message round is logged only with its upload, so its announcement is the site's signed record of uploading.
    """

    def __init__(self, log: AuditLog) -> None:
        self._log = log
        self._recorders = WeakKeyDictionary[Client, _RoundRecorder]()
        self._pending_model = {"round_id": "", "model": ""}

    def record_model(self, public_round: PublicRound, digest: str) -> None:
        """Log the `digest` of the model in the context of `public_round`, before the upload."""
        fields = {"round_id": public_round.id.hex(), "model": digest}
        if public_round.plan.is_one_message:
            # The entries follow the charge, which is never refunded.
            announcement_bytes = len(format_json_line(build_announcement_fields(public_round)).encode())
            self._log.validate_writable(announcement_bytes + _MAX_UPLOAD_ENTRY_BYTES)
            self._pending_model = fields
        else:
            self._log.append("model", **fields)

    def __call__(self, client: Client, phase: Phase, request: Buffer, reply: bytes) -> None:
        assert client.round
        round_id = client.round.id.hex()
        if not client.round.plan.is_one_message:
            if client not in self._recorders:
                self._recorders[client] = _RoundRecorder(self._log, client.round)
            self._recorders[client].record_request(request)
        elif phase is Phase.UPLOAD:
            self._log.append("announcement", **build_announcement_fields(client.round))
            if (fields := self._pending_model)["round_id"] == round_id:
                self._log.append("model", **fields)
        ledger = getattr(client.policy, "ledger", None)
        if phase is Phase.UPLOAD and ledger:
            account = ledger.account
            spent = account.spent
            self._log.append(
                "charge", round_id=round_id, rounds=account.rounds, epsilon=spent.epsilon, delta=spent.delta
            )


def build_announcement_fields(public_round: PublicRound) -> Entry:
    """Return an announcement's entry. `message` is the evidence, and the rest repeats parts of it for a reader."""
    announcement = public_round.announcement
    fields = {
        "round_id": public_round.id.hex(),
        "number": public_round.number,
        "cohort": public_round.names,
        "encoding": announcement.encoding_kind,
        "context": announcement.context_digest.hex(),
        "message": public_round.message.hex(),
    }
    return fields | {"has_certificate": False} if public_round.plan.is_one_message else fields


def verify_survivors(public_round: PublicRound, entry: Entry) -> None:
    """Verify the certificate in a survivors `entry`, as each client did before it unmasked."""
    sharers, survivors, signers = (
        IndexSet.of([public_round.client_indices[name] for name in entry[key]], len(public_round.names))
        for key in ("sharers", "survivors", "signers")
    )
    signatures = bytes.fromhex(entry["signatures"])
    request = messages.UnmaskRequest(public_round.id, survivors.bitmap, signers.bitmap, signatures, b"")
    statement = public_round.build_survivors_statement(public_round.compute_view(sharers), survivors)
    check_certificate(public_round, Primitives(), statement, request)
