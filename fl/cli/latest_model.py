"""A site's copy of an unfinished run's model, which outlives the loss of the coordinator's output."""

import logging
from pathlib import Path

from secagg.encoding.base import Update
from secagg.errors import StorageError
from secagg.fl.client.model_sync import ModelQueryClient
from secagg.fl.client.site import Site
from secagg.fl.rounds.train import Context
from secagg.fl.storage.files import write_result
from secagg.protocol.policy import TimedStep
from secagg.transport import ClientMachine

LATEST_MODEL_FILE_NAME = "latest.safetensors"
_log = logging.getLogger(__name__)


class LatestModel:
    """Holds the last model that the coordinator sent. Unlike the task's model, it has no trace of local training."""

    def __init__(self, output_directory: Path) -> None:
        self._path = output_directory / LATEST_MODEL_FILE_NAME
        self._context: Context | None = None

    def record_context(self, context: Context) -> None:
        """Retain the model of `context`. If it begins another run, first save the model of the previous one."""
        if self._context and self._context.round_config.run_id != context.round_config.run_id:
            self.save_model()
        if context.model and context.round_config.round > 1:  # the first round's model is untrained
            self._context = context

    def save_model(self) -> None:
        """Write the retained model, if any. A failure is only logged, so that it neither ends nor hides anything."""
        context, self._context = self._context, None
        if context is None:
            return
        try:
            write_result(self._path, bytes(context.model))
        except StorageError as error:
            _log.warning("the model of the unfinished run is not saved: %s", error)
        else:
            _log.warning("%s holds the unfinished run's model as of round %d", self._path, context.round_config.round)


class ModelRetainingSite(Site):
    """A site that passes the context of each round that it accepts to `latest_model`."""

    latest_model: LatestModel

    def compute_update(self, client: ClientMachine, context: bytes) -> Update | TimedStep:
        update = super().compute_update(client, context)
        if not isinstance(client, ModelQueryClient):
            self.latest_model.record_context(Context.unpack(context))
        return update
