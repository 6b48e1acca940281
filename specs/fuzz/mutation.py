"""Structure-aware mutation. A mutated byte rarely changes the type of a field and leaves the document parsable."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from random import Random
from typing import Any

import msgpack

_MAX_TAG_BYTES = 16  # before the msgpack record of a message
_INTEGERS = (0, 1, -1, 2, 255, 1 << 16, 1 << 31, 1 << 32, (1 << 63) - 1, -(1 << 63), (1 << 64) - 1)
_FLOATS = (0.0, -1.0, 0.5, 1.0, 1e-9, 1e9, 1e-300, 5e-324, 1e100, 1.7e308, math.inf, -math.inf, math.nan)
_COMMON_VALUES = (None, True, False, "", "a", "\0", "é" * 300, [], [[]], [0], {}, {"a": 0}, *_INTEGERS, *_FLOATS)
_JSON_VALUES = (*_COMMON_VALUES, 10**400, "\ud800")
_MSGPACK_VALUES = (*_COMMON_VALUES, b"", b"\xff", bytes(32))


def mutate_document(data: bytes, rng: Random) -> bytes | None:
    """Replace, repeat or remove one value of a JSON or msgpack document. Return None if `data` is neither."""
    with suppress(ValueError, RecursionError):
        return json.dumps(_mutate_value(json.loads(data), _JSON_VALUES, rng)).encode()
    for offset in range(_MAX_TAG_BYTES):
        with suppress(ValueError, RecursionError):
            return data[:offset] + bytes(
                msgpack.packb(_mutate_value(msgpack.unpackb(data[offset:]), _MSGPACK_VALUES, rng))
            )
    return None


def _mutate_value(document: Any, values: tuple[Any, ...], rng: Random) -> Any:
    entries = list(_iterate_entries(document))
    if not entries:
        raise ValueError("the document has no nested value")
    container, key = rng.choice(entries)
    old_value = container[key]
    match rng.randrange(8):
        case 0:
            del container[key]
        case 1 if isinstance(container, list):
            container.insert(key, old_value)
        case 2 | 3 | 4 | 5:  # the same type passes a schema, and so reaches the code behind it
            container[key] = rng.choice([value for value in values if type(value) is type(old_value)] or values)
        case _:
            container[key] = rng.choice(values)
    return document


def _iterate_entries(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the container and the key or index of each nested value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _iterate_entries(value[key])
