"""`secagg roster`: edit, accept or show a roster file."""

import argparse
import re
import sys
from pathlib import Path

from secagg.errors import InputError
from secagg.fl.cli.common_options import add_common_options
from secagg.fl.cli.output import print_result
from secagg.fl.keyfiles import archive_roster, compute_fingerprint, load_public_key, load_roster, save_roster
from secagg.protocol.identity import Roster

# The help text of each action, and the metavar of its positional arguments.
_ACTIONS = {
    "add": ("add sites, from the public key files that keygen wrote", "FILE.pub"),
    "remove": ("remove sites", "NAME"),
    "replace": ("replace the keys of sites that are on the roster", "FILE.pub"),
    "accept": ("at a site, review a changed roster and adopt it", None),
    "show": ("print the fingerprints", None),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, (summary, metavar) in _ACTIONS.items():
        subparser = subparsers.add_parser(name, help=summary)
        if metavar:
            subparser.add_argument("sites", nargs="+", metavar=metavar)
        if name == "accept":
            subparser.add_argument("proposal", type=Path, metavar="FILE", help="the new roster")
            subparser.add_argument("--fingerprint", help="that of the whole roster; without it, nothing is changed")
        subparser.add_argument("--roster", type=Path, default=Path("roster.yaml"), metavar="FILE", help="(roster.yaml)")
        add_common_options(subparser)


def run_command(options: argparse.Namespace) -> None:
    path = options.roster
    is_new = options.action in ("add", "accept") and not path.exists()
    current = Roster({}) if is_new else load_roster(path)
    match options.action:
        case "add" | "replace":
            roster = _set_keys(current, options.sites, is_replacement=options.action == "replace")
        case "remove":
            roster = _remove_sites(current, options.sites)
        case "accept":
            roster = _review_proposal(current, options.proposal, options.fingerprint)
        case _:
            roster = current
    if roster != current:
        if not is_new:
            print(f"the earlier {path} is kept as {archive_roster(path).name}", file=sys.stderr)
        save_roster(path, roster)
    site_fingerprints = _compute_site_fingerprints(roster)
    roster_fingerprint = compute_fingerprint(roster.digest)
    lines = [f"{fingerprint}  {name}" for name, fingerprint in site_fingerprints.items()]
    lines.append(f"{roster_fingerprint}  (the whole roster of {len(roster)})")
    print_result(options.json, {"sites": site_fingerprints, "fingerprint": roster_fingerprint}, "\n".join(lines))


def _set_keys(roster: Roster, public_key_paths: list[str], is_replacement: bool) -> Roster:
    new_keys: dict[str, bytes] = {}
    for path in public_key_paths:
        name, key = load_public_key(path)
        if new_keys.setdefault(name, key) != key:
            raise InputError(f"{path} has another key for {name!r} than an earlier file")
        if is_replacement and name not in roster:
            raise InputError(f"{name!r} is not on the roster: use `secagg roster add`")
        if not is_replacement and name in roster and roster.public_key(name) != key:
            raise InputError(f"{name!r} is on the roster with another key: use `secagg roster replace`")
    return Roster(_get_public_keys(roster) | new_keys)


def _remove_sites(roster: Roster, names: list[str]) -> Roster:
    public_keys = _get_public_keys(roster)
    for name in names:
        if public_keys.pop(name, None) is None:
            raise InputError(f"{name!r} is not on the roster")
    return Roster(public_keys)


def _review_proposal(current: Roster, proposal_path: Path, fingerprint: str | None) -> Roster:
    """Return the proposed roster if `fingerprint` is its own. Otherwise raise `InputError`, which lists the changes."""
    proposal = load_roster(proposal_path)
    expected = compute_fingerprint(proposal.digest)
    if fingerprint is None:
        changes = "\n".join(_list_changes(current, proposal)) or "no site or key differs"
        raise InputError(
            f"{proposal_path} is not accepted yet.\n{changes}\n{expected}  (the whole roster of {len(proposal)})\n"
            "By phone or in person, and not through the coordinator, confirm each new key with its site, and the "
            "whole roster's fingerprint with the other sites. Then pass that fingerprint as --fingerprint."
        )
    if _normalize_fingerprint(fingerprint) != _normalize_fingerprint(expected):
        raise InputError(
            f"{proposal_path} does not have the fingerprint {fingerprint!r:.80}, so it is not accepted: check for a "
            "typo, or ask the coordinator why your copy differs"
        )
    return proposal


def _list_changes(current: Roster, proposal: Roster) -> list[str]:
    before, after = _compute_site_fingerprints(current), _compute_site_fingerprints(proposal)
    # The label precedes the name, so that no name can imitate a label.
    changes = [
        f"{fingerprint}  {'new key' if name in before else 'added':<8} {name}"
        for name, fingerprint in after.items()
        if before.get(name) != fingerprint
    ]
    return changes + [f"{fingerprint}  removed  {name}" for name, fingerprint in before.items() if name not in after]


def _normalize_fingerprint(text: str) -> str:
    return re.sub(r"\W", "", text).lower()


def _compute_site_fingerprints(roster: Roster) -> dict[str, str]:
    return {name: compute_fingerprint(key) for name, key in _get_public_keys(roster).items()}


def _get_public_keys(roster: Roster) -> dict[str, bytes]:
    return dict(zip(roster.names, roster.public_keys, strict=True))
