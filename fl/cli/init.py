"""`secagg init`: write a party's starter settings and, for a coordinator, its TLS certificates."""

import argparse
import math
import os
from pathlib import Path

import yaml

from secagg.errors import InputError
from secagg.fl.certificates import Credentials, create_authority, create_server_credentials
from secagg.fl.cli.keygen import get_default_key_path
from secagg.fl.cli.output import format_table, print_result
from secagg.fl.cli.settings import parse_task_arguments
from secagg.fl.storage.files import validate_path_unused, write_atomically
from secagg.transport.tls import is_loopback
from secagg.validation import validate_int

_DEFAULT_PORT = 8443
_COORDINATOR_SETTINGS = """\
coordinator:
  study: first study         # its name in each site's ledger
  task: {task}
  network:
    ip: {ip}
    port: {port}
    certificate: server.pem
    key: server.key
  aggregation:
    num_rounds: 100          # a round is one step of DP-SGD
  local_training:
    batch_size: 58           # about sampling_rate × the records of one site
    learning_rate: 1
  security:
    differential_privacy:
      enabled: true
      unit: record
      target_epsilon: 3
      target_delta: 1e-5
      sampling_rate: 0.2
      spare_rounds: 10       # aborted rounds and crashes also count towards ε
"""
_SITE_SETTINGS = """\
site:
  identity: {identity}
  ca: ca.pem                 # remove this line if the coordinator's certificate is from a public CA
  task: {task}
  policy:
    privacy:
      unit: record
      epsilon: 3             # the total for all studies on this data
      delta: 1e-5
      max_records: 500       # a public bound, which hides the true count
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("hosts", nargs="*", metavar="HOST", help="a name or address that sites connect to (localhost)")
    parser.add_argument("--port", type=int, help=f"the coordinator's port ({_DEFAULT_PORT})")
    parser.add_argument("--site", metavar="NAME", help="write the settings of this site instead")
    parser.add_argument("--directory", type=Path, default=Path(), help="where to write the files (.)")
    parser.add_argument("--task", default="secagg.fl.tasks:digits", help="module:function that returns the task")
    parser.add_argument("--task-arg", action="append", default=[], metavar="NAME=VALUE", help="one of its arguments")


def run_command(options: argparse.Namespace) -> None:
    task = _format_task(options.task, options.task_arg)
    if options.site is None:
        port = _DEFAULT_PORT if options.port is None else validate_int(options.port, "--port", 1, 65535)
        notes = _initialize_coordinator(options.directory, options.hosts or ["localhost"], port, task)
    elif options.hosts or options.port is not None:
        raise InputError("HOST and --port are the coordinator's: a site passes them to `secagg join`")
    else:
        notes = _initialize_site(options.directory, options.site, task)
    rows = [format_table({"wrote": f"{path}: {note}"}) for path, note in notes.items()]
    print_result(options.json, {"files": list(map(str, notes))}, "\n".join(rows))


def _initialize_coordinator(directory: Path, hosts: list[str], port: int, task: str) -> dict[Path, str]:
    """Write the missing files, and return a note on each. An existing CA is reused, which renews a certificate."""
    authority_paths = directory / "ca.pem", directory / "ca.key"
    server_paths = directory / "server.pem", directory / "server.key"
    settings_path = directory / "coordinator.yaml"
    notes = {}
    if not all(map(os.path.lexists, server_paths)):
        for path in server_paths:
            validate_path_unused(path)
        has_authority = any(map(os.path.lexists, authority_paths))
        authority = Credentials.load(*authority_paths) if has_authority else create_authority()
        server = create_server_credentials(authority, hosts)
        if not has_authority:
            authority.save(*authority_paths)
            notes[authority_paths[0]] = "send it to every site"
            notes[authority_paths[1]] = "private; keep it offline until the certificate needs renewal"
        server.save(*server_paths)
        notes[server_paths[0]] = f"for {', '.join(hosts)}, until {server.certificate.not_valid_after_utc:%Y-%m-%d}"
        notes[server_paths[1]] = "private"
    if not os.path.lexists(settings_path):
        text = _COORDINATOR_SETTINGS.format(task=task, ip=_format_yaml(_select_listen_address(hosts)), port=port)
        write_atomically(settings_path, text.encode(), overwrite=False)
        notes[settings_path] = "starter settings; preview them with `secagg plan`"
    if not notes:
        raise InputError(
            f"{settings_path} and {server_paths[0]} already exist and were not overwritten; to issue a new "
            "certificate, move server.pem and server.key away"
        )
    return notes


def _initialize_site(directory: Path, name: str, task: str) -> dict[Path, str]:
    path = directory / "site.yaml"
    text = _SITE_SETTINGS.format(identity=_format_yaml(str(get_default_key_path(name))), task=task)
    write_atomically(path, text.encode(), overwrite=False)
    return {path: "starter settings; set the budget and max_records before you join"}


def _select_listen_address(hosts: list[str]) -> str:
    """Listen on all interfaces only if a host is not a loopback address."""
    is_ipv6 = all(":" in host for host in hosts)
    if all(map(is_loopback, hosts)):
        return "127.0.0.1" if "localhost" in hosts else hosts[0]
    return "::" if is_ipv6 else "0.0.0.0"


def _format_task(function: str, assignments: list[str]) -> str:
    arguments = parse_task_arguments(assignments)
    return _format_yaml({"function": function} | ({"arguments": arguments} if arguments else {}))


def _format_yaml(value: object) -> str:
    """Return `value` in YAML's flow style, quoted where necessary."""
    sequence = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf)
    return sequence.strip()[1:-1]
