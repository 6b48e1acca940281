"""The options that every command with a settings file shares."""

import argparse
from functools import partial
from pathlib import Path

from secagg.errors import InputError

_PATH_KEYS = ("roster", "output", "identity", "state", "ca")


def add_overrides(parser: argparse.ArgumentParser, shorthands: dict[str, tuple[str, str]]) -> None:
    """Add `--set` and the flags in `shorthands`. All of them append `key.path=value` to `overrides`, in order.

    `shorthands` maps each flag to its key path and help text. A path that ends in "." takes `NAME=VALUE`.
    """
    parser.set_defaults(overrides=[])
    parser.add_argument("--set", dest="overrides", action="append", metavar="KEY.PATH=VALUE", help="change a setting")
    for flag, (key, help_text) in shorthands.items():
        parser.add_argument(
            flag,
            dest="overrides",
            action="append",
            type=partial(_format_override, key),
            metavar="NAME=VALUE" if key.endswith(".") else flag.lstrip("-").upper(),
            help=help_text,
        )


def _format_override(key: str, text: str) -> str:
    if key in _PATH_KEYS and text:  # A flag's path is relative to the working directory, not to the settings file.
        text = str(Path(text).expanduser().absolute())
    return key + text if key.endswith(".") else f"{key}={text}"


def parse_task_arguments(assignments: list[str]) -> dict[str, str]:
    """Return the values of `--task-arg`, for a command without a settings file."""
    arguments = {}
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        if not (name and separator):
            raise InputError(f"--task-arg must have the form NAME=VALUE, not {assignment!r:.80}")
        arguments[name] = value
    return arguments


def add_coordinator_settings(parser: argparse.ArgumentParser, shorthands: dict[str, tuple[str, str]]) -> None:
    """Add the flags of every command that listens for sites, and those in `shorthands`."""
    parser.add_argument(
        "--front", action="append", default=[], metavar="PEM", help="the certificate of a proxy that terminates TLS"
    )
    add_overrides(parser, ROSTER_FLAG | shorthands)


def add_site_settings(parser: argparse.ArgumentParser, shorthands: dict[str, tuple[str, str]]) -> None:
    """Add the coordinator's URL, `--settings`, the flags of every site, and the flags in `shorthands`."""
    parser.add_argument("url", metavar="URL", help="the coordinator, as wss://host:port")
    parser.add_argument("--settings", default="site.yaml", metavar="FILE", help="the site's settings file (site.yaml)")
    add_overrides(parser, _SITE_FLAGS | shorthands)


ROSTER_FLAG = {"--roster": ("roster", "the roster file (roster.yaml, next to the settings)")}
_SITE_FLAGS = ROSTER_FLAG | {
    "--identity": ("identity", "the site's key file"),
    "--state": ("state", "the site's ledger and round journal (state.db, next to the settings)"),
    "--output": ("output", "the directory for the audit log and the model (output, next to the settings)"),
    "--ca": ("ca", "the certificate of a private CA; by default the system's authorities are trusted"),
    "--proxy": ("proxy", "an HTTP proxy, as http://host:port"),
}
TASK_FLAGS = {
    "--task": ("task.function", "module:function that returns a secagg.fl.Task"),
    "--task-arg": ("task.arguments.", "a keyword argument for that function"),
}
