"""Generates diagrams.md from the signatures of the state classes: `python -m specs.diagrams`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args, get_type_hints

from secagg.protocol import client_states, messages, server_states, session_client, session_server

OUTPUT_PATH = Path(__file__).with_suffix(".md")
Edge = tuple[str, str, str]  # Source state, target state and label.
_PAGE_TEMPLATE = """\
# State diagrams

`python -m specs.diagrams` writes this page from the code. [protocol.md](protocol.md) defines the messages and checks.

## Client

An edge is a request and its reply. Only committee members confirm. A message of another phase or round, or an unusable
input, leaves the state as it is. The session messages belong to one-message rounds, where `prepare` moves a client to
`AwaitingSessionRequest` ahead of its reply or, if that will be KeyMissing, to `MissingKeys`.

{client}

## Server

In each state the server sends a request and collects the replies. A bad reply drops its sender, and the state stays.
The caller ends a phase with `advance`. A plan for a curious server has no confirmations. A one-message round starts
in `CollectingSessionKeys` or, if the session has every key, in `CollectingSessionUploads`.

{server}
"""


_FIRST_STATE = client_states.AwaitingAnnouncement
_SESSION_STATES = (_FIRST_STATE, session_client.AwaitingSessionRequest)
# Each handler of a request, the states in which it applies, and its reply.
_CLIENT_STEPS: list[tuple[Any, tuple[type, ...], type]] = [
    *(
        (state, (state,), messages.MESSAGE_TYPES[messages.TAGS[state.request_type][0] + 1])
        for state in get_args(client_states.Awaiting)
    ),
    (session_client.KeyStep, (_FIRST_STATE,), messages.SessionKey),
    (session_client.UploadStep, _SESSION_STATES, messages.SessionUpload),
    (session_client.MissingKeys, _SESSION_STATES, messages.KeyMissing),
]
_SERVER_STATES = (
    *get_args(server_states.Collecting),
    session_server.CollectingSessionKeys,
    session_server.CollectingSessionUploads,
)


def iterate_client_edges() -> Iterator[Edge]:
    for step, states, reply_type in _CLIENT_STEPS:
        hints = get_type_hints(step.handle_request)
        label = f"{hints['request'].__name__} / {reply_type.__name__}"
        for state in states:
            for successor in _list_type_names(get_args(hints["return"])[0]):
                yield state.__name__, successor, label
    for state in dict.fromkeys(state for _, states, _ in _CLIENT_STEPS for state in states):
        yield state.__name__, client_states.Failed.__name__, "a check fails"


def iterate_server_edges() -> Iterator[Edge]:
    for state in _SERVER_STATES:
        label = f"enough of {state.reply_types[0].__name__}"
        for successor in _list_type_names(get_type_hints(state.close)["return"]):
            yield state.__name__, successor, label
        yield state.__name__, "RoundAborted", "otherwise"


def _list_type_names(hint: Any) -> list[str]:
    """List the name of each member of a union, or of a single type."""
    return [member.__name__ for member in get_args(hint) or [hint]]


def _format_mermaid(edges: list[Edge], initial_states: list[type]) -> str:
    final_states = sorted({target for _, target, _ in edges} - {source for source, _, _ in edges})
    lines = [f"[*] --> {state.__name__}" for state in initial_states]
    lines += [f"{source} --> {target}: {label}" for source, target, label in edges]
    lines += [f"{state} --> [*]" for state in final_states]
    return "\n    ".join(["```mermaid\nstateDiagram-v2", *lines]) + "\n```"


def generate_page() -> str:
    return _PAGE_TEMPLATE.format(
        client=_format_mermaid(list(iterate_client_edges()), [_FIRST_STATE]),
        server=_format_mermaid(list(iterate_server_edges()), [_SERVER_STATES[0], *_SERVER_STATES[-2:]]),
    )


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_page(), encoding="utf-8")
