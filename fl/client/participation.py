"""A site's durable upload count and its steps left for each run, and its check of the message that ends a run.

A coordinator that was restored from a backup has lost uploads from its count, and so part of ε. The sites have not.
"""

from dataclasses import dataclass

from secagg import wire
from secagg.dp import Ledger
from secagg.dp.budget.costs import CLIENT, Cost, RoundCost, RunCost
from secagg.errors import BudgetExhausted, InputError, PolicyViolation, SecAggError
from secagg.fl.client.unbudgeted import record_unbudgeted_upload
from secagg.fl.rounds.queries import StepCounts, create_count_reply
from secagg.fl.rounds.requests import UploadCountRequest, unpack_final_message
from secagg.fl.rounds.train import RoundConfig
from secagg.protocol.messages import Phase
from secagg.protocol.store import Store
from secagg.transport import ClientMachine, Event, PhaseEnded, Refused
from secagg.validation import validate_int

FORMAT_VERSION = 1
KEY_PREFIX = "participation/"


class NoFinalModel(SecAggError):
    """The run ended with no model for this site: no round was completed, or the site refused all of its rounds."""


@dataclass(frozen=True)
class _StoredCount:
    """Exists from a site's first upload to a run."""

    version: int
    noisy_upload_count: int

    def __post_init__(self) -> None:
        validate_int(self.noisy_upload_count, "noisy_upload_count")


class Participation:
    """Tracks what the site `name` uploads and refuses. The counts in `store` depend on no record."""

    def __init__(self, store: Store, name: str, has_budget: bool) -> None:
        self._store = store
        self._name = name
        self._has_budget = has_budget
        self._run_id: str | None = None
        self._is_noisy = False
        self._uploaded_run_ids: set[str | None] = set()  # in this process
        self._last_request: UploadCountRequest | None = None
        self._last_refusal: str | None = None

    def create_reply(self, request: UploadCountRequest) -> ClientMachine:
        """Return the state machine that answers `request`."""
        self._last_request = request
        return create_count_reply(lambda: StepCounts(self._read_count(request.run_id), self._count_steps_left(request)))

    def begin_round(self, round_config: RoundConfig, is_noisy: bool) -> None:
        """Record the run that the next upload belongs to. `is_noisy` is true for a DP round, central DP included."""
        self._run_id = round_config.run_id
        self._is_noisy = is_noisy

    def handle_event(self, event: Event) -> None:
        """Record a refusal, or count an upload durably before it is sent.

        Raises:
            StorageError: The count cannot be written, so the upload must not be sent.
        """
        if isinstance(event, Refused):
            self._last_refusal = str(event.error or event.reason)
        elif isinstance(event, PhaseEnded) and event.phase is Phase.UPLOAD:
            if not self._has_budget and not self._uploaded_run_ids:
                record_unbudgeted_upload(self._store)
            if self._run_id is not None:
                self._record_upload(self._run_id)
            self._uploaded_run_ids.add(self._run_id)

    def read_final_model(self, payload: bytes) -> bytes:
        """Return the model in the payload that ended the run.

        Raises:
            NoFinalModel: No round was completed, or this site refused a round and never uploaded to the run. A
                simulation suppresses it, since its result is the coordinator's.
            MalformedMessage: The payload is invalid.
        """
        run_id, model = unpack_final_message(payload)
        if not model:
            cause = f"this site refused: {self._last_refusal}" if self._last_refusal else "see the coordinator's error"
            raise NoFinalModel(f"the run ended before any round was completed, so there is no model; {cause}")
        if self._last_refusal and not self._has_uploaded_to(run_id):
            raise NoFinalModel(
                f"{self._name} sent no update to this run, so it does not take the run's model; "
                f"it refused: {self._last_refusal}"
            )
        return model

    def _record_upload(self, run_id: str) -> None:
        def increment_count(stored: bytes | None) -> bytes:
            count = max(_unpack_count(stored), self._get_known_count(run_id))
            return wire.pack(_StoredCount(FORMAT_VERSION, count + int(self._is_noisy)))

        if self._is_noisy or self._store.read(KEY_PREFIX + run_id) is None:
            self._store.update(KEY_PREFIX + run_id, increment_count)

    def _has_uploaded_to(self, run_id: str | None) -> bool:
        if run_id is None:
            return None in self._uploaded_run_ids
        return self._store.read(KEY_PREFIX + run_id) is not None or self._read_count(run_id) > 0

    def _read_count(self, run_id: str) -> int:
        """A record-level ledger also has the uploads from before the site began to count."""
        account = Ledger.read(self._store)
        step_count = account.count_run_steps(run_id) if account else 0
        return max(_unpack_count(self._store.read(KEY_PREFIX + run_id)), self._get_known_count(run_id), step_count)

    def _count_steps_left(self, request: UploadCountRequest) -> int:
        account = Ledger.read(self._store)
        max_count = request.schedule.steps
        if account is None:
            return max_count
        try:
            cost = _create_cost(request)
            account.apply_charge(cost, None)
            return account.count_affordable_rounds(cost, max_count)
        except BudgetExhausted as error:
            self._last_refusal = str(error)  # the coordinator will announce no round to this site
            return 0
        except InputError, PolicyViolation:  # the refusal of the first round names the cause
            return max_count

    def _get_known_count(self, run_id: str) -> int:
        request = self._last_request
        return request.known_count if request and request.run_id == run_id else 0


def _create_cost(request: UploadCountRequest) -> Cost:
    run = request.schedule
    if run.unit == CLIENT:
        return RoundCost(run.noise_multiplier)
    return RunCost(request.run_id, run.noise_multiplier, run.sampling_rate, run.steps, run.delta, run.unit)


def _unpack_count(stored: bytes | None) -> int:
    if stored is None:
        return 0
    return wire.unpack_stored(_StoredCount, stored, FORMAT_VERSION, "the upload count").noisy_upload_count
