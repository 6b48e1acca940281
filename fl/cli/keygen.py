"""`secagg keygen`: generate a site's key pair."""

import argparse
import re
from pathlib import Path

from secagg.fl.cli.output import format_table, print_result
from secagg.fl.keyfiles import compute_fingerprint, format_public_line, save_identity
from secagg.fl.storage.files import validate_path_unused, write_atomically
from secagg.protocol.identity import Identity


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the site's name on the roster")
    parser.add_argument("--key", type=Path, metavar="FILE", help="the private key file to create (NAME.key)")


def get_default_key_path(name: str) -> Path:
    """Return the private key file of the site `name`. It is in the working directory, whatever `name` contains."""
    return Path(re.sub(r"[^\w-]", "_", name) + ".key")


def run_command(options: argparse.Namespace) -> None:
    identity = Identity.generate(options.name)
    private_path = options.key or get_default_key_path(identity.name)
    public_path = private_path.parent / f"{private_path.name.removesuffix('.key')}.pub"
    validate_path_unused(private_path)
    validate_path_unused(public_path)
    save_identity(private_path, identity)
    line = format_public_line(identity.name, identity.public_key)
    write_atomically(public_path, f"{line}\n".encode(), overwrite=False)
    fingerprint = compute_fingerprint(identity.public_key)
    fields = {"name": identity.name, "key": str(private_path), "public": str(public_path), "fingerprint": fingerprint}
    rows = {
        "private": f"{private_path} stays here",
        "public": f"{public_path} goes on the roster",
        "check": fingerprint,
    }
    print_result(options.json, fields, format_table(rows))
