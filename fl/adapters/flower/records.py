"""Conversions between Flower's records, in the Message API and for a `NumPyClient`, and a round's `AppResult`."""

from collections.abc import Mapping
from typing import Any

from flwr.app import Array, ArrayRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import Code, EvaluateRes, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.common import recorddict_compat

from secagg.encoding.tensors import Array as NumpyArray
from secagg.errors import InputError
from secagg.fl.adapters.flower.envelope import get_category
from secagg.fl.adapters.host.aggregation_spec import MetricBounds, MetricSpec
from secagg.fl.adapters.host.interface import AppResult, ModelArrays

WEIGHT_KEY = "num-examples"
LEGACY_MODEL_KEY = "fitins.parameters"
LEGACY_LOSS_KEY = "loss"
_LEGACY_EVALUATION_KEY = "evaluateins.parameters"
_QUERY_SEPARATOR = "/"


def read_model(content: RecordDict, key: str) -> ModelArrays:
    """Return the arrays under `key`, or raise `InputError` unless they are NumPy arrays of real numbers."""
    record = content.get(key)
    if not isinstance(record, ArrayRecord):
        raise InputError(f"a training message must hold the model as an ArrayRecord under {key!r:.80}")
    return {name: _read_array(name, array) for name, array in record.items()}


def read_result(request: Message, reply: RecordDict, has_metrics: bool) -> AppResult:
    """Return the arrays and metrics in an app's reply to `request`."""
    category = get_category(request)
    if category == MessageType.QUERY:
        records = reply.metric_records.items()
        values = {f"{key}{_QUERY_SEPARATOR}{name}": record[name] for key, record in records for name in record}
        return AppResult({}, values)
    if LEGACY_MODEL_KEY in request.content:
        fit = recorddict_compat.recorddict_to_fitres(reply, keep_input=True)
        _validate_status(fit.status)
        arrays = {str(index): array for index, array in enumerate(parameters_to_ndarrays(fit.parameters))}
        return AppResult(arrays, {**fit.metrics, WEIGHT_KEY: fit.num_examples})
    if _LEGACY_EVALUATION_KEY in request.content:
        evaluation = recorddict_compat.recorddict_to_evaluateres(reply)
        _validate_status(evaluation.status)
        return AppResult(
            {}, {**evaluation.metrics, WEIGHT_KEY: evaluation.num_examples, LEGACY_LOSS_KEY: evaluation.loss}
        )
    record = _get_single_record(reply.array_records, "ArrayRecord") if category == MessageType.TRAIN else {}
    metrics = _get_single_record(reply.metric_records, "MetricRecord") if has_metrics else {}
    return AppResult({name: array.numpy() for name, array in record.items()}, metrics)


def create_reply(request: Message, result: AppResult, model_key: str) -> Message:
    """Return the reply to `request` that holds `result`. It is the inverse of `read_result`."""
    content = RecordDict()
    if get_category(request) == MessageType.QUERY:
        for path, value in result.metrics.items():
            key, _, name = path.partition(_QUERY_SEPARATOR)
            content.metric_records.setdefault(key, MetricRecord())[name] = value
    elif LEGACY_MODEL_KEY in request.content or _LEGACY_EVALUATION_KEY in request.content:
        content = _create_legacy_content(result)
    else:
        content["metrics"] = MetricRecord(dict(result.metrics))
        if result.arrays:
            content[model_key] = ArrayRecord({name: Array(array) for name, array in result.arrays.items()})
    return Message(content, reply_to=request)


def parse_query_metrics(records: Mapping[str, MetricBounds] | None) -> tuple[MetricSpec, ...]:
    """Return a spec for each metric of each record, under the name that `read_result` gives it."""
    records = {} if records is None else records
    if not isinstance(records, Mapping) or not all(
        isinstance(bounds, Mapping) and _QUERY_SEPARATOR not in key for key, bounds in records.items()
    ):
        raise InputError(
            f"query_metrics must map the key of each MetricRecord in the reply, without {_QUERY_SEPARATOR!r}, to its "
            "metrics' maximum absolute values, as in {'results': {'count': 1e6}}"
        )
    return MetricSpec.parse_all(
        {f"{key}{_QUERY_SEPARATOR}{name}": bounds[name] for key, bounds in records.items() for name in bounds}
    )


def _create_legacy_content(result: AppResult) -> RecordDict:
    metrics = dict(result.metrics)
    example_count = metrics.pop(WEIGHT_KEY)
    status = Status(Code.OK, "Success")
    if result.arrays:
        fit = FitRes(status, ndarrays_to_parameters(list(result.arrays.values())), example_count, metrics)
        return recorddict_compat.fitres_to_recorddict(fit, keep_input=False)
    evaluation = EvaluateRes(status, metrics[LEGACY_LOSS_KEY], example_count, metrics)
    return recorddict_compat.evaluateres_to_recorddict(evaluation)


def _validate_status(status: Status) -> None:
    if status.code != Code.OK:
        raise InputError(f"the client replied with status {status.code.name}: {status.message}")


def _read_array(name: str, array: Array) -> NumpyArray:
    try:
        values = array.numpy().view()  # an .npz archive, which `numpy.load` also accepts, has no `view`
    except Exception:  # NumPy's header parser raises many types, among them `TokenError` and `MemoryError`
        raise InputError(f"tensor {name!r:.80} is not a serialised NumPy array") from None
    if values.dtype.kind not in "biuf":
        raise InputError(f"tensor {name!r:.80} has dtype {values.dtype.name}; expected real numbers")
    return values


def _get_single_record(records: Mapping[str, Any], type_name: str) -> Any:
    if len(records) != 1:
        raise InputError(f"the reply holds {len(records)} records of type {type_name}; expected 1")
    return next(iter(records.values()))
