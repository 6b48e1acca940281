import random
from dataclasses import replace

import pytest

from secagg import Identity, InputError, Roster, StorageError
from secagg.fl.audit.comparison import compare_logs
from secagg.fl.audit.log import AuditFailure, AuditLog, AuditLogReader, compute_entry_hash
from secagg.fl.audit.recorder import build_announcement_fields
from secagg.fl.audit.schema import ROUND_RECORD_KEYS
from secagg.fl.audit.verification import VerifiedLog
from secagg.fl.cli import main
from secagg.fl.storage.files import format_json_line
from secagg.protocol import messages
from secagg.protocol.rounds import derive_public_round
from tests.support.deployment import COORDINATOR, NAMES


@pytest.fixture(scope="module")
def run(in_process, tmp_path_factory):
    run = in_process(tmp_path_factory.mktemp("run"))
    run.summary = run.train()
    return run


@pytest.fixture
def verify_bytes(run, tmp_path):
    def write_and_verify(data, **options):
        (tmp_path / "copy.jsonl").write_bytes(data)
        return VerifiedLog(tmp_path / "copy.jsonl", [run.roster], **options)

    return write_and_verify


def rehash_log(path, change):
    """Return the log in `path` after `change(entries)`, with a recomputed hash chain."""
    entries = list(AuditLogReader(path))
    change(entries)
    head = ""
    lines = []
    for entry in entries:
        signature = entry.pop("signature")
        del entry["hash"]
        head = compute_entry_hash(head, entry)
        lines.append(format_json_line(entry | {"hash": head, "signature": signature}) + "\n")
    return "".join(lines).encode()


def find_entry(entries, kind):
    return next(entry for entry in entries if entry["kind"] == kind)


def test_logs_of_one_run_agree(run, secagg, capsys):
    arguments = "audit", *map(run.get_log_path, (COORDINATOR, *NAMES)), "--roster", run.directory / "roster.yaml"
    result = secagg(*arguments)
    assert result["shared_rounds"] == 3
    assert [log["site"] for log in result["logs"]] == [None, *NAMES]
    for log in result["logs"]:
        assert (log["announced"], log["certified"], log["charges"], log["ending"]) == (3, 3, 3, "finished")
        assert (log["model"], log["epsilon"]) == (run.summary.model_digest, run.summary.epsilon)
    assert main(list(map(str, arguments))) == 0
    assert "the logs agree on the 3 rounds" in capsys.readouterr().out


def test_site_log_contains_no_secret_or_share(run):
    expected_keys = {
        "kind",
        "time",
        "hash",
        "signature",
        "round_id",
        "number",
        "cohort",
        "encoding",
        "context",
        "message",
    }
    expected_keys |= {"sharers", "survivors", "signers", "signatures", "model", "rounds", "epsilon", "delta", "outcome"}
    assert {key for entry in list(AuditLogReader(run.get_log_path("a")))[1:] for key in entry} == expected_keys
    assert run.identities["a"].secret.hex() not in run.get_log_path("a").read_text()


@pytest.mark.parametrize("party", [COORDINATOR, "a"])
def test_audit_detects_any_modified_byte(run, verify_bytes, party):
    data = run.get_log_path(party).read_bytes()
    rng = random.Random(0)
    for index in rng.sample(range(len(data) - 1), 150):
        with pytest.raises(AuditFailure, match=r"line \d+"):
            verify_bytes(data[:index] + bytes([data[index] ^ 1 << rng.randrange(8)]) + data[index + 1 :])


def test_audit_detects_removed_repeated_or_swapped_lines(run, verify_bytes):
    lines = run.get_log_path(COORDINATOR).read_bytes().splitlines(keepends=True)
    for index in range(len(lines) - 1):
        for middle in (lines[index + 1 : index + 2], [lines[index]] * 2, [lines[index + 1], lines[index]]):
            with pytest.raises(AuditFailure, match="chain is broken"):
                verify_bytes(b"".join([*lines[:index], *middle, *lines[index + 2 :]]))


def drop_survivor(entries):
    find_entry(entries, "survivors")["survivors"].pop()
    find_entry(entries, "round")["record"]["included"].pop()


def change_context(entries):
    entry = find_entry(entries, "announcement")
    entry.update(message=entry["message"].replace(entry["context"], "0" * 64), context="0" * 64)


def make_entry_remover(*kinds):
    def remove_entries(entries):
        for kind in kinds:
            entries.remove(find_entry(entries, kind))

    return remove_entries


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (drop_survivor, "did not confirm"),
        (change_context, "differs from its own message"),
        (lambda entries: find_entry(entries, "announcement")["cohort"].pop(), "differs from its own message"),
        (lambda entries: find_entry(entries, "round")["record"]["included"].pop(), "not the survivors"),
        (lambda entries: find_entry(entries, "survivors").update(signers=[], signatures=""), "0 confirmed"),
        (lambda entries: find_entry(entries, "end").update(model="0" * 64), "final model"),
        (lambda entries: find_entry(entries, "survivors").update(sharers=7), "malformed"),
        (lambda entries: entries[0].update(version=3), "has format 3"),
        (lambda entries: find_entry(entries, "charge").update(epsilon=10**400), "malformed"),
        (lambda entries: find_entry(entries, "charge").update(epsilon="nan"), "no valid ε"),
        (lambda entries: find_entry(entries, "round")["record"].update(model_digest=[1]), "must be a string"),
        (make_entry_remover("survivors"), "not the survivors"),
        (make_entry_remover("announcement", "charge", "survivors", "round"), "round 1 is missing"),
        (make_entry_remover("start"), "does not begin"),
    ],
)
def test_audit_detects_rehashed_coordinator_log(run, verify_bytes, change, cause):
    with pytest.raises(AuditFailure, match=cause):
        verify_bytes(rehash_log(run.get_log_path(COORDINATOR), change))


@pytest.mark.parametrize(("plaintext", "cause"), [(False, "not the survivors"), (True, "changes its threat model")])
def test_audit_detects_fabricated_last_round(run, verify_bytes, plaintext, cause):
    def fabricate_round(entries):
        end = entries.pop()
        last = entries[-1]
        record = last["record"] | {"round": 4, "model_digest": "e" * 64}
        if plaintext:
            entries.append(entries[0] | {"secure": False, "rounds": 3, "model": end["model"]})
            record["number"] += 1
        else:  # Duplicate the last announcement, so that the last survivors appear to belong to the new round.
            original = find_entry(entries[::-1], "announcement")
            duplicate = replace(messages.decode(bytes.fromhex(original["message"]))[0], context_digest=bytes(32))
            entries.append(
                original | build_announcement_fields(derive_public_round(messages.encode(duplicate), run.roster))
            )
        entries += [last | {"record": record}, end | {"model": "e" * 64}]

    with pytest.raises(AuditFailure, match=cause):
        verify_bytes(rehash_log(run.get_log_path(COORDINATOR), fabricate_round))


def test_site_may_join_another_run_between_rounds(in_process, tmp_path):
    run = in_process(tmp_path, private=False)
    output = run.get_log_path(COORDINATOR).parent
    for name in ("paused", "other"):
        run.train("aggregation.num_rounds=1")
        output.rename(tmp_path / name)
    (tmp_path / "paused").rename(output)
    run.train("aggregation.num_rounds=2")
    audits = [
        VerifiedLog(log, [run.roster])
        for log in (run.get_log_path("a"), run.get_log_path(COORDINATOR), tmp_path / "other/audit.jsonl")
    ]
    assert compare_logs(audits) == 3
    with pytest.raises(AuditFailure, match="pass that coordinator's log too"):
        compare_logs(audits[:2])


def test_audit_detects_rehashed_site_log(run, verify_bytes):
    assert verify_bytes(rehash_log(run.get_log_path("a"), lambda entries: None)).site == "a"
    with pytest.raises(AuditFailure, match="'a' did not sign"):
        verify_bytes(
            rehash_log(run.get_log_path("a"), lambda entries: find_entry(entries, "charge").update(epsilon=0.1))
        )


def change_model_file(entries):
    entries[-1].update(sent_model=entries[-1]["model"], model="0" * 64)


def change_last_model(entries):
    entries[-2]["record"]["model_digest"] = entries[-1]["model"] = "0" * 64


@pytest.mark.parametrize(
    "change", [lambda entries: entries[0].update(model="0" * 64), change_last_model, change_model_file]
)
def test_comparison_with_site_log_detects_unsigned_changes(run, verify_bytes, change):
    forged = verify_bytes(rehash_log(run.get_log_path(COORDINATOR), change))
    with pytest.raises(AuditFailure, match=r"differ on the (final )?model"):
        compare_logs([VerifiedLog(run.get_log_path("a"), [run.roster]), forged])


def test_truncated_log_has_no_outcome_and_lacks_recorded_head(run, verify_bytes):
    data = run.get_log_path("a").read_bytes()
    head = verify_bytes(data).head
    assert verify_bytes(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"), heads=[head.upper()]).outcome == "finished"
    truncated = verify_bytes(data[:-20])
    assert truncated.outcome is None
    assert truncated.truncated_bytes == len(data.splitlines()[-1]) - 19
    with pytest.raises(AuditFailure, match="truncated or rewritten"):
        verify_bytes(data[:-20], heads=[head])


def test_audit_log_recovers_from_truncated_line(run, tmp_path):
    data = run.get_log_path("a").read_bytes()
    path = tmp_path / "log"
    path.write_bytes(data + data[:100])
    with AuditLog(path, run.roster, run.identities["a"]) as log:
        log.start()
    assert VerifiedLog(path, [run.roster]).entry_count == data.count(b"\n") + 1


@pytest.mark.parametrize("is_replaced", [False, True])
def test_audit_log_rejects_entry_after_file_was_moved(run, tmp_path, is_replaced):
    with AuditLog(tmp_path / "log", run.roster) as log:
        log.start()
        log.path.rename(tmp_path / "moved")
        if is_replaced:
            log.path.touch()
        with pytest.raises(StorageError, match="moved, replaced or deleted"):
            log.start()


def test_audit_rejects_second_sum_of_one_round(run, verify_bytes):
    def replace_round_with_sums(entries, sum_count):
        round_entry = find_entry(entries, "round")
        fields = {key: round_entry["record"][key] for key in ("number", "included")}
        sum_entry = {"kind": "sum", **fields, "hash": "", "signature": None}
        entries[entries.index(round_entry) :] = [dict(sum_entry) for _ in range(sum_count)]

    path = run.get_log_path(COORDINATOR)
    verify_bytes(rehash_log(path, lambda entries: replace_round_with_sums(entries, 1)))
    with pytest.raises(AuditFailure, match="not the survivors"):
        verify_bytes(rehash_log(path, lambda entries: replace_round_with_sums(entries, 2)))


def test_audit_log_rejects_log_of_other_site(run, tmp_path):
    path = tmp_path / "log"
    path.write_bytes(run.get_log_path("a").read_bytes())
    with pytest.raises(InputError, match="is the log of a"), AuditLog(path, run.roster, run.identities["b"]):
        pass


def test_audit_log_rejects_modified_line(run, tmp_path):
    path = tmp_path / "log"
    changed = run.get_log_path("a").read_bytes().replace(b"charge", b"change", 1)
    path.write_bytes(changed)
    with pytest.raises(AuditFailure, match="chain"), AuditLog(path, run.roster, run.identities["a"]):
        pass
    assert path.read_bytes() == changed


@pytest.mark.parametrize("data", [b"", b"text", b"[1]\n", b"{}\n", b"\xff\n", b"[" * 10**5 + b"\n"], ids=range(6))
def test_audit_rejects_file_that_is_not_a_log(verify_bytes, data):
    with pytest.raises(AuditFailure, match="entry"):
        verify_bytes(data)


def test_audit_log_counts_only_rounds_under_its_roster(run, tmp_path):
    path = tmp_path / "audit.jsonl"
    path.write_bytes(run.get_log_path(COORDINATOR).read_bytes())
    last = max(VerifiedLog(path, [run.roster]).round_numbers.values())
    other = Roster.of([Identity.generate(name) for name in NAMES])
    for roster, expected in ((run.roster, last), (other, 0)):
        with AuditLog(path, roster) as log:
            assert log.last_announced_round == expected


def test_audit_rejects_other_roster(run):
    for party, cause in ((COORDINATOR, "another roster"), ("a", "with the roster's key")):
        with pytest.raises(AuditFailure, match=cause):
            VerifiedLog(run.get_log_path(party), [Roster.of(map(Identity.generate, NAMES))])


@pytest.mark.parametrize(
    ("settings", "policy", "counts"),
    [
        (["security.secure_aggregation.enabled=false"], "allow_plaintext=true", (0, 0, 3)),
        (["security.secure_aggregation.server=curious"], "server=curious", (3, 0, 0)),
        (["aggregation={selection: PowerOfChoice, num_rounds: 3}"], "allow_reweighting=true", (3, 3, 0)),
    ],
)
def test_only_rounds_with_quorum_count_as_certified(in_process, tmp_path, settings, policy, counts):
    run = in_process(tmp_path, private=False)
    run.site_overrides = [f"policy.{policy}"]
    run.train(*settings)
    audits = [VerifiedLog(run.get_log_path(party), [run.roster]) for party in (COORDINATOR, "a")]
    assert compare_logs(audits) == counts[0]
    for audit in audits:
        assert (audit.counts["announced"], audit.counts["certified"], audit.counts["plaintext"]) == counts


@pytest.mark.parametrize(
    ("kind", "fields"), [("end", {"renamed": 1}), ("round", {"record": {"renamed": 1}}), ("renamed", {})]
)
def test_audit_log_rejects_entry_outside_schema(tmp_path, kind, fields):
    path = tmp_path / "audit.jsonl"
    with AuditLog(path, Roster({})) as log, pytest.raises(ValueError, match="renamed"):
        log.append(kind, **fields)
    assert path.read_bytes() == b""


def test_round_entry_has_every_key_of_schema(run):
    assert find_entry(AuditLogReader(run.get_log_path(COORDINATOR)), "round")["record"].keys() == set(ROUND_RECORD_KEYS)


@pytest.fixture(scope="module")
def one_message_run(in_process, tmp_path_factory):
    run = in_process(tmp_path_factory.mktemp("one_message_run"))
    run.train("security.secure_aggregation.dropouts=0")
    return run


def test_one_message_rounds_are_logged_as_uncertified(one_message_run, capsys):
    paths = [one_message_run.get_log_path(name) for name in (COORDINATOR, *NAMES)]
    logs = [VerifiedLog(path, [one_message_run.roster]) for path in paths]
    assert compare_logs(logs) == 3
    for log in logs:
        assert [log.counts[key] for key in ("announced", "one_message", "certified", "charges")] == [3, 3, 0, 3]
        assert find_entry(AuditLogReader(log.path), "announcement")["has_certificate"] is False
    assert main(["audit", str(paths[1]), f"--roster={one_message_run.roster_path}"]) == 0
    assert "3 of one message, which have no certificate" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda entries: find_entry(entries, "announcement").pop("has_certificate"), "differs from its own message"),
        (lambda entries: find_entry(entries, "round")["record"]["included"].pop(), "not the survivors"),
        (lambda entries: find_entry(entries, "announcement").update(evaluated_model="0" * 64), "not the survivors"),
    ],
)
def test_audit_detects_rehashed_one_message_round(one_message_run, tmp_path, change, cause):
    (tmp_path / "log").write_bytes(rehash_log(one_message_run.get_log_path(COORDINATOR), change))
    with pytest.raises(AuditFailure, match=cause):
        VerifiedLog(tmp_path / "log", [one_message_run.roster])


def test_site_log_refutes_one_message_round_without_its_upload(one_message_run, tmp_path):
    run = one_message_run
    entries = list(AuditLogReader(run.get_log_path("a")))
    omitted_round_id = [entry for entry in entries if entry["kind"] == "announcement"][1]["round_id"]
    with AuditLog(tmp_path / "log", run.roster, run.identities["a"]) as log:
        for entry in entries:
            if entry.get("round_id") != omitted_round_id:
                log.append(**{key: entry[key] for key in entry if key not in ("time", "hash", "signature")})
    with pytest.raises(AuditFailure, match=f"completed round {omitted_round_id}, but .* has no upload"):
        compare_logs([VerifiedLog(path, [run.roster]) for path in (run.get_log_path(COORDINATOR), log.path)])
