"""Reads a settings file into a validated model, applies overrides, and reports errors by key path."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from secagg.errors import InputError
from secagg.fl.storage.files import FilePath
from secagg.fl.storage.yaml_parser import parse_yaml, read_yaml

_NULL_VALUES = ("", "~", "null")
_BASE_DIRECTORY_KEY = "base_directory"  # in pydantic's validation context
_MAX_REPORTED_ERRORS = 5


class Section(BaseModel):
    """A section of a settings file. Keys are case-insensitive, and a key without a value keeps its default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        normalized = {}
        for key, value in data.items():
            name = _normalize_key(key)
            if name not in cls.model_fields and all(field.alias != name for field in cls.model_fields.values()):
                raise ValueError(f"unknown key {key!r:.80}; {_suggest_key(name, cls)}")
            if name in normalized:
                raise ValueError(f"{name!r} appears twice")
            normalized[name] = value
        return {name: value for name, value in normalized.items() if not _is_null(value)}


Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=1, le=1 << 40)]
UnitFraction = Annotated[float, Field(gt=0, le=1)]


def _resolve_relative_path(path: Path, info: ValidationInfo) -> Path:
    """Expand `~`, and resolve a relative `path` against the directory of the settings file."""
    if "\0" in str(path):
        raise ValueError("a path cannot contain a null character")
    base_directory = (info.context or {}).get(_BASE_DIRECTORY_KEY, "")
    try:
        return Path(base_directory, path.expanduser())
    except RuntimeError:
        raise ValueError("the path starts with the home directory of an unknown user") from None


LocalPath = Annotated[Path, AfterValidator(_resolve_relative_path)]


def make_case_insensitive_validator(choices: object) -> BeforeValidator:
    """Return a validator with which the `Literal` type `choices` accepts `trimmed_mean` for `TrimmedMean`."""

    def normalize_choice(text: object) -> str:
        return _normalize_key(text).replace("_", "")

    choices_by_normalized_name = {normalize_choice(choice): choice for choice in get_args(choices)}
    return BeforeValidator(lambda text: choices_by_normalized_name.get(normalize_choice(text), text))


def load_settings[Model: Section](
    model: type[Model], root: str, path: FilePath | None, overrides: Iterable[str] = ()
) -> Model:
    """Read and validate a settings file.

    Args:
        model: The schema of the settings.
        root: The only top-level key of the file.
        path: The file, or None for the defaults. Relative paths in the settings start at its directory.
        overrides: Assignments of the form `key.path=value`, applied in order.

    Raises:
        InputError: The file, an override or a setting is invalid.
    """
    if isinstance(overrides, str | Mapping):
        raise InputError(f'overrides must be a list such as ["key.path=value"], not a {type(overrides).__name__}')
    document: dict[str, Any] = {} if path is None else read_yaml(path)
    source = "the settings" if path is None else str(path)
    if len(document) > 1 or any(_normalize_key(key) != root for key in document):
        raise InputError(f"{source}: `{root}:` must be the only top-level key, not {', '.join(document):.200}")
    data = next(iter(document.values()), None) or {}
    for override in overrides:
        _apply_override(data, override, root)
    try:
        return model.model_validate(data, context={_BASE_DIRECTORY_KEY: Path(path or "").parent})
    except ValidationError as error:
        raise InputError(f"{source}: {format_validation_error(error, root)}") from None


def format_validation_error(error: ValidationError, root: str) -> str:
    """Return the first problems of `error` on one line, each with its key path under `root`."""
    messages = []
    for problem in error.errors()[:_MAX_REPORTED_ERRORS]:
        key_path = ".".join(map(str, (root, *problem["loc"])))
        messages.append(f"{key_path}: {problem['msg'].removeprefix('Value error, ')}")
    return "; ".join(messages)


def iterate_key_paths(section: type[Section]) -> Iterator[str]:
    """Yield the dotted path of every key in `section`, followed by those of its subsections."""
    yield from section.model_fields
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from (f"{name}.{path}" for path in iterate_key_paths(field.annotation))


def _apply_override(data: Any, override: str, root: str) -> None:
    key_path, separator, text = override.partition("=")
    keys = key_path.strip().removeprefix(f"{root}.").split(".")
    if not separator or not keys[-1]:
        raise InputError(f"an override must have the form key.path=value, not {override!r}")
    for key in keys:
        if not isinstance(data, dict):
            raise InputError(f"{key_path} cannot be set: the parent of {key!r} is not a section")
        parent = data
        name = next((existing for existing in parent if _normalize_key(existing) == _normalize_key(key)), key)
        data = parent.get(name) or {}
        parent[name] = data
    is_yaml = text.startswith(("[", "{", '"', "'"))
    parent[name] = parse_yaml(text, f"the value of {key_path}") if is_yaml else text


def _normalize_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def _is_null(value: object) -> bool:
    return isinstance(value, str) and value.lower() in _NULL_VALUES


def _suggest_key(name: str, section: type[Section]) -> str:
    # Iterate in reverse, so that the first path takes precedence if several end in the same key.
    paths_by_key = {path.rpartition(".")[2]: path for path in reversed(list(iterate_key_paths(section)))}
    matches = difflib.get_close_matches(name, paths_by_key, n=1)
    if matches:
        return f"did you mean {paths_by_key[matches[0]]!r}?"
    return f"the valid keys are {', '.join(section.model_fields)}"
