"""A strict parser for the small YAML files that users edit."""

from collections.abc import Iterator
from typing import Any

import yaml

from secagg.errors import InputError
from secagg.fl.storage.files import FilePath, read_limited_file

type Document = str | list[Document] | dict[str, Document]

MAX_YAML_BYTES = 1 << 20
MAX_DEPTH = 16
_PASTE_HINTS = {
    "\t": "use spaces, not tabs",
    "\xa0": "retype the no-break space here or above",
    "```": "remove the ```",
}
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # PyYAML can be built without its C parser.


def read_yaml(path: FilePath, max_bytes: int = MAX_YAML_BYTES) -> dict[str, Document]:
    """Read a YAML or JSON file that holds one mapping, by the rules of `parse_yaml`."""
    document = parse_yaml(read_limited_file(path, max_bytes), str(path))
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold lines of the form `key: value`")
    return document


def parse_yaml(text: bytes | str, source: str) -> Document:
    """Parse `text`. Every scalar stays a string for a schema to convert: `no`, `007`, `1e-5`, and "" for no value.

    Raises:
        InputError: `text` is invalid, or has duplicate keys, aliases, tags or more than `MAX_DEPTH` levels. The
            message names `source` and a line number, and quotes no value.
    """
    try:
        events = yaml.parse(text, _LOADER)
        documents = [
            _build_node(next(events), events, depth=0) for event in events if isinstance(event, yaml.DocumentStartEvent)
        ]
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"{error.problem} {error.context or ''}".rstrip()
        raise InputError(f"{source}, line {line_number}: {problem}{_find_paste_hint(text, line_number)}") from None
    except yaml.YAMLError, UnicodeError:
        raise InputError(f"{source} is not plain text in UTF-8") from None
    if len(documents) > 1:
        raise InputError(f"{source} holds {len(documents)} YAML documents; remove the `---` between them")
    return documents[0] if documents else ""


def _find_paste_hint(text: bytes | str, line_number: int) -> str:
    """Return advice on a copy-and-paste artifact in this line or the previous one. PyYAML's errors do not name them."""
    data = text.encode() if isinstance(text, str) else text
    nearby_lines = b"".join(data.splitlines()[max(line_number - 2, 0) : line_number])
    for artifact, hint in _PASTE_HINTS.items():
        if artifact.encode() in nearby_lines:
            return f"; {hint}"
    return ""


def _build_node(event: Any, events: Iterator[Any], depth: int) -> Document:
    if event.anchor is not None or event.tag is not None:
        raise _build_error(event, "anchors, aliases and tags are not supported; quote text that starts with &, * or !")
    if isinstance(event, yaml.ScalarEvent):
        return event.value
    if depth == MAX_DEPTH:
        raise _build_error(event, f"nesting exceeds the limit of {MAX_DEPTH} levels")
    if isinstance(event, yaml.SequenceStartEvent):
        return [_build_node(child, events, depth + 1) for child in _iterate_children(events)]
    mapping: dict[str, Document] = {}
    for key_event in _iterate_children(events):
        key = _build_node(key_event, events, depth + 1)
        if not isinstance(key, str):
            raise _build_error(key_event, "a key must be plain text")
        if key in mapping:
            raise _build_error(key_event, f"{key!r:.80} appears twice")
        mapping[key] = _build_node(next(events), events, depth + 1)
    return mapping


def _iterate_children(events: Iterator[Any]) -> Iterator[Any]:
    for event in events:
        if isinstance(event, yaml.CollectionEndEvent):
            return
        yield event


def _build_error(event: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
