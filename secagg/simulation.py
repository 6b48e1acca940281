"""Complete rounds in memory, through the real state machines and wire format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakKeyDictionary

from secagg.crypto.masks import should_parallelize
from secagg.crypto.primitives import Primitives
from secagg.encoding.base import Aggregate, Update
from secagg.encoding.fixed_point import MAX_WEIGHT, FixedPoint, PerTensor
from secagg.encoding.tensors import Layout, Values, convert_like
from secagg.errors import InputError, format_names
from secagg.executor import INLINE, Executor, Threads
from secagg.pages import keep_freed_pages
from secagg.planning.plans import ThreatModel
from secagg.protocol.client import Client
from secagg.protocol.driver import drive_round
from secagg.protocol.identity import Identity, Roster
from secagg.protocol.messages import PHASES, Phase
from secagg.protocol.policy import Policy
from secagg.protocol.rounds import Round
from secagg.protocol.server import Server
from secagg.protocol.session import Session, validate_session
from secagg.protocol.store import MemoryStore, Store
from secagg.validation import validate_int, validate_type

_MIN_KEYSTREAM_BYTES_PER_TENSOR = 1 << 11  # takes about as long as the Python code for one tensor


@dataclass(frozen=True, eq=False)
class RoundResult:
    """The aggregate of `simulate_round`, as NumPy arrays or torch tensors like the inputs.

    Attributes:
        included: The indices of the inputs in the sum.
        error_bound: See `Aggregate.error_bound`.
        total_weight: The sum of the included weights.
    """

    included: list[int]
    error_bound: float
    total_weight: int
    _aggregate: Aggregate = field(repr=False)
    _example: Values = field(repr=False)

    @property
    def error_bounds(self) -> dict[str, float]:
        """The `error_bound` of each floating-point tensor, by name."""
        return self._aggregate.error_bounds

    @cached_property
    def sum(self) -> Values:
        """The weighted sum, in float64 or int64."""
        return convert_like(self._example, self._aggregate.sum, cast=False)

    @cached_property
    def float64_mean(self) -> Values:
        """The weighted mean in float64, for integer tensors too."""
        return convert_like(self._example, self._aggregate.float64_mean, cast=False)

    @cached_property
    def mean(self) -> Values:
        """The weighted mean, rounded to the inputs' dtypes: the mean of integers is an integer."""
        return convert_like(self._example, self._aggregate.mean)


class _SimulatedCohort:
    """The identities of simulated clients, and what they keep between rounds."""

    def __init__(self, names: list[str], has_sessions: bool) -> None:
        self.identities = [Identity.generate(name) for name in names]
        self.roster = Roster.of(self.identities)
        self.sessions = {name: Session() if has_sessions else None for name in names}
        self.stores: dict[str, Store] = {name: MemoryStore() for name in names}
        self.round_number = 0


_cohorts_by_session = WeakKeyDictionary[Session, _SimulatedCohort]()


def _get_cohort(names: list[str], session: Session | None) -> _SimulatedCohort:
    validate_session(session)
    if session is None:
        return _SimulatedCohort(names, has_sessions=False)
    if session not in _cohorts_by_session or len(_cohorts_by_session[session].roster) != len(names):
        _cohorts_by_session[session] = _SimulatedCohort(names, has_sessions=True)
    return _cohorts_by_session[session]


def simulate_round(
    inputs: Iterable[Values],
    bound: PerTensor = 8.0,
    weights: Sequence[int] | None = None,
    dropouts: Mapping[int, str] | None = None,
    threat: ThreatModel | None = None,
    *,
    weight_range: tuple[int, int] | None = None,
    precision: PerTensor | None = None,
    executor: Executor | None = None,
    session: Session | None = None,
) -> RoundResult:
    """Sum `inputs` securely, with one simulated client for each.

    Args:
        inputs: One array, or nested containers of arrays, for each client. All have the same layout.
        bound: The maximum magnitude of a floating-point value, or a mapping with one for each tensor.
        weights: A positive integer for each client; 1 by default.
        dropouts: Maps a client's index to the first phase in which it does not reply.
        threat: The threat model; by default, `ThreatModel()`.
        weight_range: The minimum and maximum weight that the server announces; by default, those of `weights`.
        precision: The accepted error of the mean, or a mapping with one for some tensors; by default, `bound` × 2⁻²².
        executor: Runs the clients and the masking; by default, threads for large inputs.
        session: The server's session. Calls with the same session and number of inputs simulate the same clients, so
            with `ThreatModel(dropouts=0)` each round after the first takes one message.

    Returns:
        The sum and mean of the included inputs.

    Raises:
        InputError: An argument is invalid, or an input exceeds `bound` or has another layout than the first.
        PlanError: No plan satisfies `threat` for this number of inputs.
        RoundAborted: `dropouts` leaves too few clients.
    """
    is_sequence = isinstance(inputs, Iterable) and not isinstance(inputs, Mapping)
    inputs = list(inputs) if is_sequence else []
    if not inputs:
        raise InputError("inputs must be a sequence with one array, or mapping of names to arrays, for each client")
    if weights is None:
        weights = [1] * len(inputs)
    validate_type(weights, "weights", Iterable, "a sequence with one integer for each client")
    weights = [validate_int(weight, "a weight", 1, MAX_WEIGHT) for weight in weights]
    if len(weights) != len(inputs):
        raise InputError(f"there are {len(weights)} weights for {len(inputs)} inputs")
    max_index = len(inputs) - 1
    names = [str(index).zfill(len(str(max_index))) for index in range(len(inputs))]  # they sort like the indices
    dropouts = {} if dropouts is None else dropouts
    validate_type(dropouts, "dropouts", Mapping, 'a mapping of indices to phases, such as {3: "upload"}')
    dropout_phases = {
        names[validate_int(index, "a dropout's index", maximum=max_index)]: phase for index, phase in dropouts.items()
    }

    cohort = _get_cohort(names, session)
    cohort.round_number += 1
    roster = cohort.roster
    if weight_range is None:
        weight_range = (min(weights), max(weights))
    encoding = FixedPoint(Layout.of(inputs[0]), bound, weight_range, precision)
    server = Server(
        roster, encoding, cohort.round_number, threat=threat, primitives=Primitives(executor=executor), session=session
    )
    policy = Policy.from_plan(server.round.plan, max_values=server.round.codec.length)
    primitives = Primitives(executor=INLINE)  # the clients already run in parallel
    clients = {
        name: Client(
            identity, roster, cohort.stores[name], policy, primitives=primitives, session=cohort.sessions[name]
        )
        for name, identity in zip(names, cohort.identities, strict=True)
    }
    updates = {name: Update(values, weight) for name, values, weight in zip(names, inputs, weights, strict=True)}

    try:
        aggregate = run_in_memory(server, clients, updates, dropout_phases, executor)
    finally:
        cohort.sessions = {name: client.session for name, client in clients.items()}  # an executor may return copies
        cohort.stores = {name: client.store for name, client in clients.items()}
    included = [int(name) for name in aggregate.included]
    return RoundResult(included, aggregate.error_bound, aggregate.total_weight, aggregate, inputs[0])


def run_in_memory(
    server: Server,
    clients: dict[str, Client],
    updates: Mapping[str, Update],
    dropouts: Mapping[str, str] | None = None,
    executor: Executor | None = None,
) -> Aggregate:
    """Run a round between a server and clients that the caller has created.

    A client's error is raised, not counted as a dropout.

    Args:
        server: The server of a new round.
        clients: The cohort's clients, by name. An executor with other processes works on copies, which replace the
            entries here; changes to a `MemoryStore` or `Client.session` then affect only the copy.
        updates: Each client's input, by name.
        dropouts: Maps a client's name to the first phase in which it does not reply.
        executor: Runs the clients; by default, threads for large uploads.

    Returns:
        The server's aggregate.

    Raises:
        InputError: `dropouts` has an unknown name or phase, a client or an update is missing, or an update does not
            fit the round.
        ProtocolViolation: A client or the server rejects a message.
        RoundAborted: Too few clients reply.
    """
    dropout_phase_indices = {name: _get_phase_index(phase) for name, phase in (dropouts or {}).items()}
    if unknown_names := [name for name in dropout_phase_indices if name not in server.round.roster]:
        raise InputError(f"dropouts has names that are not on the roster: {format_names(unknown_names)}")
    has_parallel_uploads = _should_parallelize_uploads(server.round)
    keep_freed_pages(4 * server.round.vector_bytes)  # the total, and the uploads in flight

    def exchange(server: Server) -> Iterator[tuple[str, bytes]]:
        is_upload = server.phase is Phase.UPLOAD
        phase_index = PHASES.index(server.phase)
        names = [name for name in server.waiting if phase_index < dropout_phase_indices.get(name, len(PHASES))]
        if missing_names := [name for name in names if name not in clients]:
            raise InputError(f"clients has no entry for {format_names(missing_names)}")
        tasks = ((clients[name], server.request(name), updates.get(name) if is_upload else None) for name in names)
        phase_executor = executor or (Threads() if is_upload and has_parallel_uploads else INLINE)
        for client, reply in phase_executor.map(_compute_reply, tasks):
            clients[client.identity.name] = client  # a worker in another process returns a copy
            yield client.identity.name, reply
            del reply  # the next upload can then reuse its memory

    return drive_round(server, exchange)


def _should_parallelize_uploads(secure_round: Round) -> bool:
    """Each thread holds an upload in memory, which gains nothing if the work for each tensor holds the GIL."""
    vector_bytes, mask_count = secure_round.vector_bytes, secure_round.plan.pair_masks
    min_keystream_bytes = _MIN_KEYSTREAM_BYTES_PER_TENSOR * len(secure_round.encoding.layout.tensors)
    return should_parallelize(vector_bytes, mask_count) and vector_bytes * mask_count >= min_keystream_bytes


def _compute_reply(task: tuple[Client, bytes, Update | None]) -> tuple[Client, bytes]:
    client, request, update = task
    try:
        return client, client.receive(request, update)
    except InputError as error:
        raise InputError(f"client {client.identity.name}: {error}") from None


def _get_phase_index(phase: str) -> int:
    if phase not in PHASES:
        raise InputError(f"a dropout's phase must be one of {', '.join(PHASES)}, not {phase!r:.40}")
    return PHASES.index(Phase(phase))
