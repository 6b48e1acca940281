"""Prints the result of a command, as text or as JSON."""

from collections.abc import Mapping

from secagg.fl.storage.files import format_json_line


def print_json(fields: Mapping[str, object]) -> None:
    print(format_json_line(fields), flush=True)


def print_result(as_json: bool, fields: Mapping[str, object], text: object) -> None:
    """Print `fields` as a JSON line if `as_json` is true, and otherwise `text`."""
    if as_json:
        print_json(fields)
    else:
        print(f"{text}\n", end="", flush=True)  # one write, so that `head -1` cannot close the pipe before the end


def format_table(rows: Mapping[str, object]) -> str:
    """Return a line for each label and value in `rows`. Rows with an empty value are omitted."""
    return "\n".join(f"{label:<9} {text}" for label, text in rows.items() if text)


def sanitize_text(text: str) -> str:
    """Replace unprintable characters, so that text from a peer or a file cannot inject terminal escape sequences."""
    return "".join(character if character.isprintable() else " " for character in text)
