"""Fuzz targets for messages, announced encodings, saved state and the records in a site's store."""

import json
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from secagg import (
    BudgetExhausted,
    Client,
    Encoding,
    FixedPoint,
    MemoryStore,
    Phase,
    Quantized,
    Server,
    Session,
    Update,
    dp,
    run_in_memory,
)
from secagg.dp.budget import ledger, ledger_storage, overruns
from secagg.encoding.formats import TensorLimits
from secagg.fl import keyfiles
from secagg.protocol import messages
from secagg.protocol.journal import Journal
from secagg.protocol.messages import PHASES
from secagg.protocol.rounds import Round
from secagg.protocol.snapshots import append_checksum, strip_checksum
from secagg.testing import Scenario
from secagg.transport.sums import upload_history
from specs.fuzz import FORMAT_1_DIRECTORY, Target, create_store_target, load_json
from specs.fuzz.rounds import (
    CLIENT_NAME,
    LAYOUT,
    ONE_MESSAGE_SCENARIO,
    SCENARIO,
    create_encoding_target,
    create_sum_target,
    get_snapshots,
)

_ENCODINGS: list[Encoding] = [
    SCENARIO.encoding,
    FixedPoint(LAYOUT, 1.0, (1, 10**7), max_total_weight=100),
    FixedPoint(LAYOUT, {"w": 1e18, "h": 1.0}, precision={"w": 1e-9, "h": 0.01}),
    FixedPoint(LAYOUT, 1.0, (1, 10**7), None, 100, [TensorLimits(1.0, None, 0.01), TensorLimits(1.0, None, 0.0)]),
    Quantized(LAYOUT, 1.0),
    dp.ClientLevel(LAYOUT, 1.0, 1.0),
    dp.CompactClientLevel(LAYOUT, 1.0, 1.0),
    dp.RecordLevel(LAYOUT, 1.0, 1.0, 0.1, 10, 8, "run"),
    dp.GroupLevel(LAYOUT, 1.0, 1.0, 0.1, 10, 8, "run", max_group_size=4),
]
_MAX_ENCODED_VALUES = 1 << 10


def create_message_target() -> Target:
    def decode_message(data: bytes) -> None:
        decoded, vector = messages.decode(data)
        assert messages.encode(decoded) + vector == data, "decode accepted a non-canonical encoding"

    snapshots = [*get_snapshots().values(), *get_snapshots(ONE_MESSAGE_SCENARIO).values()]
    seeds = [data for snapshot in snapshots for data in (snapshot.request, snapshot.replies[CLIENT_NAME])]
    return Target(decode_message, [*seeds, messages.encode(messages.KeyMissing(bytes(32)))])


def _encode_and_decode(secure_round: Round) -> object:
    """Run the formats that the announced numbers select, on an input of zeros."""
    encoding = secure_round.encoding
    if not isinstance(encoding, FixedPoint) or secure_round.codec.length > _MAX_ENCODED_VALUES:
        return None
    layout = encoding.layout
    values = {tensor.name: np.zeros(tensor.shape, tensor.storage_dtype) for tensor in layout.tensors}
    vector = np.zeros(secure_round.codec.length, secure_round.lane_dtype)
    secure_round.codec.encode(Update(values if layout.named else values[""], encoding.weight_range[1]), vector, bytes)
    return secure_round.codec.decode(vector, [CLIENT_NAME]).error_bound


def create_mean_target(encoding: Encoding) -> Target:
    """The `machines` targets decode only the sums of `FixedPoint`."""
    update = Update({"w": np.full((2, 2), 0.25, np.float32), "h": np.zeros(1, np.float16), "n": np.int64(0)})
    return create_sum_target(encoding, update, lambda total: (total.sum, total.mean, total.error_bound))


def _read_format_1_cases(file_name: str) -> list[Any]:
    return list(json.loads((FORMAT_1_DIRECTORY / file_name).read_text(encoding="utf-8")).values())


def create_journal_target() -> Target:
    return create_store_target(
        lambda store: Journal(store, SCENARIO.roster, CLIENT_NAME).record(2, Phase.ADVERTISE),
        [get_snapshots()[phase].store.values for phase in PHASES[1:]],
    )


def _open_ledger(store: MemoryStore, unit: str) -> dp.Ledger:
    return dp.Ledger(store, unit=unit, epsilon=9, delta=1e-4, clock=lambda: 0)


def create_ledger_target() -> Target:
    """The input is the head segment, which may refer to an archived one. The ledger is read, and then charged."""
    costs = {encoding.unit: encoding.cost for encoding in _ENCODINGS if isinstance(encoding, dp.NoisyEncoding)}
    stores = {unit: MemoryStore() for unit in costs}
    for unit, store in stores.items():
        _open_ledger(store, unit).charge(costs[unit], None)
    archive = MemoryStore()
    with mock.patch.object(ledger_storage, "MAX_HEAD_ENTRIES", 0):
        for _ in range(2):
            _open_ledger(archive, "record").charge(costs["record"], None)

    def charge_ledger(store: MemoryStore) -> None:
        store.values = archive.values | store.values
        if account := dp.Ledger.read(store):
            _ = str(account.spent), account.studies
            budget = account.budget
            opened = dp.Ledger(store, unit=account.unit, epsilon=budget.epsilon, delta=budget.delta)
            with suppress(BudgetExhausted):
                opened.charge(costs[account.unit], None)

    heads = [store.values[ledger.KEY] for store in (*stores.values(), archive)]
    heads += [bytes.fromhex(case["store"][ledger.KEY]) for case in _read_format_1_cases("ledgers.json")]
    return create_store_target(charge_ledger, [{ledger.KEY: head} for head in heads])


def create_overrun_target() -> Target:
    def start_step(store: MemoryStore) -> object:
        overruns.validate_step_seconds(store, 60.0, "step_seconds={}")
        with overruns.track_open_step(store, 60.0):
            return str(dp.read_overruns(store))

    store = MemoryStore()
    overruns.update_overruns(store, lambda _: dp.Overruns(1, 2, 3.0, 1, 4.0))
    return create_store_target(start_step, [store.values])


def create_upload_history_target() -> Target:
    def record_upload(store: MemoryStore, value: float = 2) -> None:
        arrays = {"w": np.full(2, value)}
        identity = SCENARIO.identities[CLIENT_NAME]
        upload_history.UploadHistory(store, identity, SCENARIO.roster, arrays, again=False).record_upload()

    store = MemoryStore()
    record_upload(store, 1)
    return create_store_target(record_upload, [store.values])


def create_accountant_target() -> Target:
    accountants = [dp.PldAccountant(), dp.RdpAccountant(), dp.GaussianAccountant()]
    seeds = [json.dumps(accountant.compose(dp.GaussianEvent(2, 1, 3)).save()).encode() for accountant in accountants]
    return Target(lambda data: dp.Accountant.load(load_json(data)).save(), seeds)


def create_restore_target(scenario: Scenario) -> Target:
    """Append a valid checksum to the input, restore a client from it, and deliver that client's next request."""
    snapshots = get_snapshots(scenario)

    def restore_and_resume(data: bytes) -> None:
        saved_state = append_checksum(data)
        phase = snapshots[Phase.ADVERTISE].restore_client(saved_state).phase
        if snapshot := snapshots.get(phase):
            snapshot.restore_client(saved_state).receive(snapshot.request, scenario.updates[CLIENT_NAME])

    return Target(
        restore_and_resume, [strip_checksum(snapshot.saved_state, "a seed") for snapshot in snapshots.values()]
    )


def create_format_1_restore_target() -> Target:
    """Restore a client that was saved under protocol version 1, which also derives a plan of that version."""
    identity = keyfiles.load_identity(FORMAT_1_DIRECTORY / "a.key")
    roster = keyfiles.load_roster(FORMAT_1_DIRECTORY / "roster.yaml")
    seeds = [
        strip_checksum(bytes.fromhex(case["saved"]), "a seed") for case in _read_format_1_cases("saved_clients.json")
    ]
    return Target(lambda data: Client(identity, roster, MemoryStore()).restore(append_checksum(data)).save(), seeds)


def create_saved_session_target() -> Target:
    """Append a valid checksum to the input, and use it as a client's session and as the server's in the next round."""
    scenario = ONE_MESSAGE_SCENARIO
    server_session = Session(clock=float)
    sessions = {name: Session(clock=float) for name in scenario.cohort}
    stores = {name: MemoryStore() for name in scenario.cohort}

    def create_server(round_number: int, session: Session) -> Server:
        context = scenario.updates[CLIENT_NAME].context
        threat = scenario.threat
        return Server(scenario.roster, scenario.encoding, round_number, threat=threat, context=context, session=session)

    def create_client(name: str, store: MemoryStore, session: Session) -> Client:
        return Client(scenario.identities[name], scenario.roster, store, scenario.policy, session=session)

    clients = {name: create_client(name, stores[name], sessions[name]) for name in scenario.cohort}
    run_in_memory(create_server(1, server_session), clients, scenario.updates)
    request = create_server(2, server_session).request(CLIENT_NAME)

    def restore_and_resume(data: bytes) -> None:
        session = Session(clock=float).restore(append_checksum(data))
        server = create_server(2, session)
        server.request(server.waiting[0])
        create_client(CLIENT_NAME, deepcopy(stores[CLIENT_NAME]), session).receive(
            request, scenario.updates[CLIENT_NAME]
        )

    seeds = [strip_checksum(session.save(), "the seed") for session in (sessions[CLIENT_NAME], server_session)]
    return Target(restore_and_resume, seeds)


TARGETS = {
    "message": create_message_target,
    "journal": create_journal_target,
    "ledger": create_ledger_target,
    "overruns": create_overrun_target,
    "upload-history": create_upload_history_target,
    "accountant": create_accountant_target,
    "restore": partial(create_restore_target, SCENARIO),
    "restore-format-1": create_format_1_restore_target,
    "session-restore": partial(create_restore_target, ONE_MESSAGE_SCENARIO),
    "session": create_saved_session_target,
    **{
        f"{encoding.kind}-{index}": partial(create_encoding_target, encoding, _encode_and_decode)
        for index, encoding in enumerate(_ENCODINGS)
    },
    **{
        f"{encoding.kind}-sum": partial(create_mean_target, encoding)
        for encoding in _ENCODINGS
        if isinstance(encoding, Quantized | dp.ClientLevel | dp.CompactClientLevel)
    },
}
