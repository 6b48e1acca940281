"""Hooks into a site's run, and the one that writes its audit log and final model."""

from typing import TYPE_CHECKING

from secagg.crypto.primitives import sha256
from secagg.fl.audit.log import AuditLog
from secagg.fl.audit.recorder import ClientRecorder
from secagg.fl.model_serialization import serialize_model
from secagg.fl.storage.files import remove_temp_files
from secagg.fl.storage.output import save_model
from secagg.protocol.client import Client
from secagg.protocol.messages import Buffer, Phase
from secagg.protocol.rounds import Round

if TYPE_CHECKING:
    from secagg.fl.shared_model import SharedModel


class SiteCallback:
    """Hooks for auditing. Each does nothing by default. An error in a hook of a round refuses that round."""

    def on_start(self) -> None:
        """Handle the start of `Site.join`, before the first connection."""

    def on_model(self, secure_round: Round | None, model: Buffer) -> None:
        """Handle a round's global model, before the site validates or trains it.

        Args:
            secure_round: The round, or None if it is in plaintext.
            model: The variables and the digest of the constants, as a view of safetensors bytes.
        """

    def on_reply(self, client: Client, phase: Phase, request: Buffer, reply: bytes) -> None:
        """Handle a reply in a secure round, before it is sent.

        Args:
            client: The state machine that accepted the request.
            phase: The phase of the request.
            request: The coordinator's message.
            reply: The site's message.
        """

    def on_finish(self, model: SharedModel) -> None:
        """Handle the end of the run.

        Args:
            model: The task's model, whose `module` holds the final weights.
        """


class AuditCallback(SiteCallback):
    """Writes `log`, and saves the final model in its directory. `model_digest` is then its SHA-256."""

    def __init__(self, log: AuditLog) -> None:
        self.model_digest = ""
        self._log = log
        self._recorder = ClientRecorder(log)

    def on_start(self) -> None:
        remove_temp_files(self._log.path.parent)
        self._log.start()

    def on_model(self, secure_round: Round | None, model: Buffer) -> None:
        digest = sha256(memoryview(model)).hex()
        if secure_round:
            self._recorder.record_model(secure_round, digest)
        else:
            self._log.append("plaintext", model=digest)

    def on_reply(self, client: Client, phase: Phase, request: Buffer, reply: bytes) -> None:
        self._recorder(client, phase, request, reply)

    def on_finish(self, model: SharedModel) -> None:
        self.model_digest = save_model(self._log.path.parent, serialize_model(model.module))
        self._log.end("finished", self.model_digest, sha256(model.serialize()).hex())
