"""Offline verification of one audit log, against its hash chain, its signatures and its certificates."""

from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from secagg.crypto.primitives import SIGNATURE_BYTES, Primitives
from secagg.errors import InputError, ProtocolViolation
from secagg.fl.audit.log import AuditFailure, AuditLogReader, Entry, build_head_statement
from secagg.fl.audit.recorder import build_announcement_fields, verify_survivors
from secagg.fl.audit.schema import HASH_KEY, KIND_KEY, SIGNATURE_KEY, EntryKind
from secagg.fl.keyfiles import compute_fingerprint
from secagg.protocol.identity import Roster
from secagg.protocol.rounds import PublicRound, derive_public_round


class Claim(StrEnum):
    """What a log states about a round. The logs of one run must agree on it."""

    ANNOUNCEMENT = "announcement"
    MODEL = "model"
    SURVIVORS = "survivors"
    FINAL_MODEL = "final model"


class _CompletedRound(NamedTuple):
    round_number: int
    server_kinds: set[str]  # of its groups' threat models; empty for a plaintext round


class VerifiedLog:
    """One log, verified on construction.

    Args:
        path: The log file.
        rosters: The auditor's own copies of the rosters under which the rounds ran.
        heads: Entry hashes that were recorded earlier. Each must be in the log, which detects truncation.

    Attributes:
        site: The site that signed the log, or None for a coordinator.
        last_signing_key: The public key that signed the last entry of a site's log.
        rosters: The rosters under which rounds were announced, in order.
        counts: The numbers of announced, certified, one-message and plaintext rounds, of charges, and of changes to a
            coordinator's model digest outside a round.
        first_round: The first training round that a coordinator's log covers.
        rounds: The last training round that a coordinator completed.
        model: The digest of the latest model, or of its file if the party saved one.
        sent_models: The digests of all models in the log, in the form that is sent.
        saved_models: For each of those that the party saved, the digest of the file.
        uncertified_uploads: The sites in each sum that a coordinator completed in a one-message round, by round id.
        epsilon: ε after the last charge.
        outcome: The outcome in the final "end" entry, or None if the last process wrote none.
        round_numbers: The round number of each secure round, by round id.
        claims: What the log states about each round, by round id and type of claim.
        entry_count: The number of entries.
        head: The hash of the last entry.
        truncated_bytes: The size of an incomplete last line.

    Raises:
        AuditFailure: An entry is invalid, the log is empty, or one of `heads` is missing.
    """

    def __init__(self, path: Path, rosters: Iterable[Roster], heads: Iterable[str] = ()) -> None:
        self.path = path
        self.site: str | None = None
        self.last_signing_key: bytes | None = None
        self.rosters: list[Roster] = []
        self.counts = dict.fromkeys(
            ("announced", "certified", "one_message", "plaintext", "charges", "model_changes"), 0
        )
        self.first_round = 1
        self.rounds = 0
        self.model: str | None = None
        self.sent_models: set[str] = set()
        self.saved_models: dict[str, str] = {}
        self.uncertified_uploads: dict[str, list[str]] = {}
        self.epsilon: float | None = None
        self.outcome: str | None = None
        self.round_numbers: dict[str, int] = {}
        self.claims: dict[tuple[str, Claim], Any] = {}
        self._rosters_by_digest = {roster.digest.hex(): roster for roster in rosters}
        self._roster: Roster | None = None
        self._current_rounds: dict[str, PublicRound] = {}  # by id: a site's latest, or a coordinator's unfinished ones
        self._evaluated_models: dict[str, str] = {}  # by id, for the evaluations among `_current_rounds`
        self._sent_model: str | None = None
        self._last_completed: _CompletedRound | None = None
        self._charged_round_count = 0
        self._has_started = False
        self._is_secure = True

        reader = AuditLogReader(path)
        missing_heads = {head.strip().lower() for head in heads}
        for entry in reader:
            try:
                self._verify_entry(entry)
            except (ProtocolViolation, InputError) as error:
                raise reader.build_failure(str(error)) from None
            except LookupError, TypeError, ValueError, AttributeError, OverflowError:
                raise reader.build_failure("the entry is malformed, or belongs to no announced round") from None
            missing_heads.discard(reader.head)
        if not reader.line_count:
            raise AuditFailure(f"{path} contains no entry")
        if missing_heads:
            raise AuditFailure(f"{path} has no entry with hash {min(missing_heads):.64}: it was truncated or rewritten")
        self.entry_count = reader.line_count
        self.head = reader.head
        self.truncated_bytes = reader.truncated_bytes

    def as_json(self) -> dict[str, object]:
        """Return the fields that `secagg audit --json` prints for this log."""
        return {
            "log": str(self.path),
            **self.counts,
            "site": self.site,
            "rosters": [compute_fingerprint(roster.digest) for roster in self.rosters],
            "entries": self.entry_count,
            "first_round": self.first_round,
            "rounds": self.rounds,
            "epsilon": self.epsilon,
            "model": self.model,
            "ending": self.outcome,
            "torn_bytes": self.truncated_bytes,
            "head": self.head,
        }

    def _verify_entry(self, entry: Entry) -> None:
        kind = entry[KIND_KEY]
        self.outcome = None
        if kind == EntryKind.START:
            self._verify_start(entry)
        _require(self._has_started, "the log does not begin with a start entry")
        self._verify_signature(entry)
        match kind:
            case EntryKind.START:
                pass
            case EntryKind.ANNOUNCEMENT:
                self._verify_announcement(entry)
            case EntryKind.SURVIVORS:
                self._verify_survivors(entry)
            case EntryKind.CHARGE:
                self._verify_charge(entry)
            case EntryKind.MODEL if self.site:
                logged_round = self._current_rounds[entry["round_id"]]
                self.claims[logged_round.id.hex(), Claim.MODEL] = self._set_model(entry["model"])
            case EntryKind.MODEL:
                self._set_model(entry["model"])
                self.counts["model_changes"] += 1
            case EntryKind.PLAINTEXT if self.site:
                self.counts["plaintext"] += 1
            case EntryKind.ROUND if not self.site:
                self._verify_round_record(entry["record"])
            case EntryKind.SUM if not self.site:
                self._verify_included_sites(entry)
                self._current_rounds.clear()
            case EntryKind.END:
                self._verify_end(entry)
            case _:
                party = "site" if self.site else "coordinator"
                raise ProtocolViolation(f"a {party} writes no entry of kind {kind!r:.40}")

    def _verify_start(self, entry: Entry) -> None:
        is_first = not self._has_started
        self._has_started = True
        site = entry["site"]
        _require(is_first or site == self.site, f"start entry has site={site!r:.80}; expected {self.site!r:.80}")
        # An unknown roster is an error only once a round is announced: a process may have exited before that.
        self._roster = self._rosters_by_digest.get(entry["roster"])
        self.site = site
        self._is_secure = entry.get("secure", True)
        if "rounds" in entry:
            self._current_rounds.clear()
            rounds = entry["rounds"]
            model = _validate_digest(entry["model"])
            is_continuation = rounds == self.rounds and (model == self._sent_model or not rounds)
            _require(
                is_first or is_continuation,
                f"start entry has rounds={rounds!r:.20} and model={model:.64}; "
                f"expected rounds={self.rounds!r:.20} and model={self._sent_model!s:.64}",
            )
            self.rounds = rounds
            self._set_model(model)
            if is_first:
                self.first_round = rounds + 1

    def _verify_signature(self, entry: Entry) -> None:
        if self.site is None:
            _require(entry[SIGNATURE_KEY] is None, "a coordinator's entry must have a null signature")
            return
        signature = bytes.fromhex(entry[SIGNATURE_KEY] or "")
        statement = build_head_statement(entry[HASH_KEY])
        # A replaced key may be stolen, so it is not valid under a later roster.
        rosters = [self._roster] if self._roster else self._rosters_by_digest.values()
        keys = [roster.public_key(self.site) for roster in rosters if self.site in roster]
        is_well_formed = len(signature) == SIGNATURE_BYTES and signature.hex() == entry[SIGNATURE_KEY]
        valid_keys = (key for key in keys if is_well_formed and Primitives().verify(key, statement, signature))
        self.last_signing_key = next(valid_keys, None)
        _require(self.last_signing_key, f"{self.site!r} did not sign this entry with the roster's key")

    def _verify_announcement(self, entry: Entry) -> None:
        if self._roster is None:
            raise ProtocolViolation("the round ran under another roster: pass that roster too")
        logged_round = derive_public_round(bytes.fromhex(entry["message"]), self._roster)
        round_id = logged_round.id.hex()
        _require(
            build_announcement_fields(logged_round).items() <= entry.items(), "the entry differs from its own message"
        )
        _require(round_id not in self.round_numbers, f"round {round_id} was already announced")
        if self.site:
            self._current_rounds.clear()
        self._current_rounds[round_id] = logged_round
        self.round_numbers[round_id] = logged_round.number
        self.claims[round_id, Claim.ANNOUNCEMENT] = True
        if not self.site:
            if "evaluated_model" in entry:
                self._evaluated_models[round_id] = _validate_digest(entry["evaluated_model"])
            self.claims[round_id, Claim.MODEL] = self._evaluated_models.get(round_id, self._sent_model)
        if logged_round.plan.is_one_message:
            self.counts["one_message"] += 1
        if self.rosters[-1:] != [self._roster]:
            self.rosters.append(self._roster)
        self.counts["announced"] += 1

    def _verify_survivors(self, entry: Entry) -> None:
        round_id = entry["round_id"]
        logged_round = self._current_rounds[round_id]
        _require(
            not logged_round.plan.is_one_message, f"round {round_id} is a one-message round, which has no survivors"
        )
        verify_survivors(logged_round, entry)
        _require((round_id, Claim.SURVIVORS) not in self.claims, f"round {round_id} already has a survivors entry")
        self.claims[round_id, Claim.SURVIVORS] = entry["survivors"]
        if logged_round.plan.quorum:
            self.counts["certified"] += 1

    def _verify_charge(self, entry: Entry) -> None:
        if self.site:
            _require(
                entry["rounds"] > self._charged_round_count,
                f"charge entry has rounds={entry['rounds']!r:.20}; expected more than {self._charged_round_count}, "
                "so the ledger was rolled back",
            )
            self._charged_round_count = entry["rounds"]
        self.counts["charges"] += 1
        self.epsilon = float(entry["epsilon"])
        _require(self.epsilon >= 0, f"charge entry has no valid ε: epsilon={self.epsilon}")

    def _verify_round_record(self, record: Entry) -> None:
        _require(record["round"] == self.rounds + 1, f"round {self.rounds + 1} is missing")
        if record["aborted"] is None:
            self._verify_included_sites(record)
            self._verify_round_order(record["number"])
            if not self._is_secure:
                self.counts["plaintext"] += 1
            self.rounds = record["round"]
            self._set_model(record["model_digest"])
        self._current_rounds.clear()
        self._evaluated_models.clear()

    def _verify_round_order(self, round_number: int) -> None:
        """Reject a fabricated round that reuses the previous certificate, or claims a threat model without one."""
        groups = self._get_groups(round_number) if self._is_secure else {}
        server_kinds = {group.plan.server for group in groups.values()}
        previous = self._last_completed
        if previous:
            _require(
                round_number > previous.round_number,
                f"round number {round_number} is not after {previous.round_number}, that of the last completed round",
            )
            _require(
                server_kinds == previous.server_kinds,
                f"the run changes its threat model from {sorted(previous.server_kinds)} to {sorted(server_kinds)}",
            )
        self._last_completed = _CompletedRound(round_number, server_kinds)

    def _verify_included_sites(self, result: Entry) -> None:
        """Check that `included` is a union of complete survivor sets: one, or one for each group that finished."""
        included = set(result["included"])
        survivors: set[str] = set()
        for round_id, group in self._get_groups(result["number"]).items():
            names = self._get_survivors(group)
            if included.issuperset(names):
                survivors.update(names)
                if group.plan.is_one_message and not self._is_repeat(group):
                    self.uncertified_uploads[round_id] = names
        if self._is_secure:
            _require(included and included == survivors, "the included sites are not the survivors")

    def _is_repeat(self, group: PublicRound) -> bool:
        """Whether `group` repeats a sum of its cohort with wider lanes. If it aborts, that sum is used instead."""
        earlier_rounds = [other for other in self._current_rounds.values() if other.number < group.number]
        return any(self._get_survivors(other) == group.names for other in earlier_rounds)

    def _get_survivors(self, group: PublicRound) -> list[str]:
        """A one-message round completes with its whole cohort or not at all."""
        return group.names if group.plan.is_one_message else self.claims.get((group.id.hex(), Claim.SURVIVORS), [])

    def _verify_end(self, entry: Entry) -> None:
        self.outcome = str(entry["outcome"])
        model = entry.get("model")
        if not model:
            return
        sent_model = entry.get("sent_model", model)
        _require(
            self.site or sent_model == self._sent_model, "the final model differs from the model of the last round"
        )
        sent_digest = self._set_model(sent_model)
        self.model = self.saved_models[sent_digest] = _validate_digest(model)
        if self.site and self._current_rounds:
            self.claims[next(iter(self._current_rounds)), Claim.FINAL_MODEL] = sent_model

    def _set_model(self, digest: object) -> str:
        self.model = self._sent_model = _validate_digest(digest)
        self.sent_models.add(self.model)
        return self.model

    def _get_groups(self, round_number: int) -> dict[str, PublicRound]:
        """Return the current secure rounds with `round_number`, by round id, unless they are evaluations."""
        return {
            round_id: group
            for round_id, group in self._current_rounds.items()
            if group.number == round_number and round_id not in self._evaluated_models
        }


def _validate_digest(digest: object) -> str:
    if not isinstance(digest, str):
        raise ProtocolViolation(f"a model digest must be a string, not {type(digest).__name__}")
    return digest


def _require(condition: object, cause: str) -> None:
    if not condition:
        raise ProtocolViolation(cause)
