"""Fuzz targets for files: settings, keys, certificates, a site's store, arrays and a site's audit log."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from secagg import Identity, InputError, MemoryStore, SecAggError, dp
from secagg.crypto.primitives import Primitives
from secagg.fl import keyfiles
from secagg.fl.audit.comparison import compare_logs
from secagg.fl.audit.log import AuditLog, build_head_statement, compute_entry_hash
from secagg.fl.audit.recorder import ClientRecorder
from secagg.fl.audit.schema import HASH_KEY, SIGNATURE_KEY
from secagg.fl.audit.verification import VerifiedLog
from secagg.fl.certificates import Credentials, create_authority
from secagg.fl.config.coordinator import load_config
from secagg.fl.config.site import load_site_settings
from secagg.fl.storage import arrays
from secagg.fl.storage.files import format_json_line
from secagg.testing import Scenario
from secagg.transport.hub.listener import _read_certificate
from specs.fuzz import FORMAT_1_DIRECTORY, Target, create_file_target, create_temp_directory, load_json
from specs.fuzz.rounds import CLIENT_NAME, ONE_MESSAGE_SCENARIO, SCENARIO, get_snapshots

_IDENTITY = SCENARIO.identities[CLIENT_NAME]
_COORDINATOR_SETTINGS = {
    "aggregation": {"algorithm": "fedavg", "fraction_fit": 0.8},
    "compression": {"bits": 16},
    "output": "run",
    "study": "trial",
    "security": {"differential_privacy": {"enabled": True, "noise_multiplier": 1.2, "target_delta": 1e-5}},
}
_SITE_SETTINGS = {
    "identity": "a.key",
    "policy": {"weight_range": [1, 9], "privacy": {"unit": "group", "epsilon": 3, "max_groups": 9}},
    "table": {"columns": {"age": "number", "died": "event"}, "group": "id", "encoding": "latin-1"},
}


def create_array_file_target(file_name: str) -> Target:
    values = np.ones((2, 3), np.float32) if file_name.endswith(".npy") else {"w": np.ones(2), "n": np.arange(3)}
    return create_file_target(file_name, arrays.read_arrays, arrays.pack_arrays(Path(file_name), values))


def create_store_file_target() -> Target:
    def read_ledger(path: Path) -> object:
        if account := dp.Ledger.read(dp.SqliteStore(path)):
            return account
        raise InputError("the store has no ledger")

    return create_file_target("store.db", read_ledger, (FORMAT_1_DIRECTORY / "record_ledger.db").read_bytes())


def create_certificate_target() -> Target:
    key_path = create_temp_directory() / "key.pem"
    return create_file_target(
        "certificate.pem",
        lambda path: Credentials.load(path, key_path),
        lambda path: create_authority().save(path, key_path),
    )


def create_certificate_key_target() -> Target:
    certificate_path = create_temp_directory() / "certificate.pem"
    return create_file_target(
        "key.pem", partial(Credentials.load, certificate_path), partial(create_authority().save, certificate_path)
    )


def _write_certificate(path: Path) -> None:
    create_authority().save(path, path.with_name("key.pem"))


def strip_hashes(log_path: Path) -> bytes:
    """Return the entries of an audit log as one JSON array, without their hashes and signatures."""
    entries = [json.loads(line) for line in log_path.read_bytes().splitlines()]
    for entry in entries:
        del entry[HASH_KEY], entry[SIGNATURE_KEY]
    return json.dumps(entries).encode()


def write_rehashed_log(log_path: Path, data: bytes, identity: Identity | None = None) -> None:
    """Write the entries from `strip_hashes` with a valid hash chain, so that a reader reaches their fields."""
    head_hash = ""
    lines = []
    try:
        for entry in load_json(data):
            head_hash = compute_entry_hash(head_hash, entry)
            signature = Primitives().sign(identity.secret, build_head_statement(head_hash)).hex() if identity else None
            lines.append(f"{format_json_line(entry | {HASH_KEY: head_hash, SIGNATURE_KEY: signature})}\n".encode())
    except TypeError, ValueError, RecursionError:
        raise InputError("the input is not an array of entries") from None
    log_path.write_bytes(b"".join(lines))


def _write_site_log(scenario: Scenario, path: Path) -> None:
    client: Any = scenario.client(CLIENT_NAME, MemoryStore())
    digest = "0" * 64
    with AuditLog(path, scenario.roster, _IDENTITY) as log:
        log.start()
        recorder = ClientRecorder(log)
        for phase, snapshot in get_snapshots(scenario).items():
            recorder(client, phase, snapshot.request, client.receive(snapshot.request, scenario.updates[CLIENT_NAME]))
        log.append("model", round_id=client.round.id.hex(), model=digest)
        log.append("charge", round_id=client.round.id.hex(), rounds=1, epsilon=0.5, delta=1e-5)
        log.end("finished", "1" * 64, digest)


def _verify_log(path: Path) -> VerifiedLog:
    return VerifiedLog(path, [SCENARIO.roster])


def create_site_log_target(scenario: Scenario) -> Target:
    """Sign the entries as their site could. Then reopen the log, verify it and compare it with the original."""
    path = create_temp_directory() / "audit.jsonl"
    _write_site_log(scenario, path)
    original_log = _verify_log(path)

    def read_log(data: bytes) -> object:
        write_rehashed_log(path, data, _IDENTITY)
        with suppress(SecAggError), AuditLog(path, scenario.roster, _IDENTITY):
            pass
        log = _verify_log(path)
        return log.as_json(), compare_logs([log, original_log])

    return Target(read_log, [strip_hashes(path)])


TARGETS = {
    **{
        file_name: partial(create_file_target, file_name, read_file, seed)
        for file_name, read_file, seed in [
            # JSON is YAML, and `mutate_document` can parse it.
            ("config", load_config, json.dumps({"coordinator": _COORDINATOR_SETTINGS}).encode()),
            ("site", load_site_settings, json.dumps({"site": _SITE_SETTINGS}).encode()),
            ("identity", keyfiles.load_identity, partial(keyfiles.save_identity, identity=_IDENTITY)),
            ("roster", keyfiles.load_roster, partial(keyfiles.save_roster, roster=SCENARIO.roster)),
            (
                "public",
                keyfiles.load_public_key,
                keyfiles.format_public_line(CLIENT_NAME, _IDENTITY.public_key).encode(),
            ),
            ("audit", _verify_log, partial(_write_site_log, SCENARIO)),
        ]
    },
    **{f"arrays{suffix}": partial(create_array_file_target, f"arrays{suffix}") for suffix in arrays.SUFFIXES},
    "store": create_store_file_target,
    "certificate": create_certificate_target,
    "certificate-key": create_certificate_key_target,
    "front-certificate": partial(create_file_target, "front.pem", _read_certificate, _write_certificate),
    "audit-rehashed": partial(create_site_log_target, SCENARIO),
    "audit-one-message": partial(create_site_log_target, ONE_MESSAGE_SCENARIO),
}
