"""The checker passes on the unmodified code, and detects injected faults and incomplete searches."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import reduce
from itertools import combinations
from operator import xor
from pathlib import Path
from random import Random

import numpy as np
import pytest

from secagg import Phase, Primitives
from secagg.crypto.masks import Mask
from secagg.planning.sizing import Sizes
from secagg.protocol import messages
from specs.checker import search
from specs.checker.checks import (
    create_honest_check,
    create_malicious_check,
    create_recovery_scenario,
    create_ring_scenario,
)
from specs.checker.claims import explore_claims
from specs.checker.invariants import SECRECY, UploadFact, find_derivable_sums
from specs.checker.malicious import ProductSearch, explore_malicious
from specs.checker.mutants import NAMED_MUTANTS
from specs.checker.mutation import replace_source
from specs.checker.replay import replay_trace
from specs.checker.reports import run_task
from specs.checker.scenario import SearchScenario
from specs.checker.search import Coverage, Inconclusive, Violation, iterate_outcomes
from specs.checker.sessions import MaskedInput, iterate_minimal_sums
from specs.checker.unfolding import Unfolding

ROOT = Path(__file__).parents[2]
MUTANTS = {mutant.name: mutant for mutant in NAMED_MUTANTS}
ONE_COLLUDER = create_recovery_scenario(3, 1, (1,))
NO_COLLUDER = create_recovery_scenario(3, 0, (1,))


def list_runs(scenario, colluders=()):
    """Return the term registry, and the facts and trace of every run under a malicious server."""
    with scenario.patch_plan_sizes():
        unfolding = Unfolding(scenario, frozenset(colluders), Coverage())
    return unfolding.registry, list(ProductSearch(Coverage()).iterate_runs(unfolding.roots))


def test_checker_passes_all_checks_and_kills_all_mutants():
    process = subprocess.run([sys.executable, "-m", "specs", "--json"], cwd=ROOT, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stdout + process.stderr
    totals = json.loads(process.stdout.splitlines()[-1])
    assert totals["violations"] == totals["mutants_survived"] == totals["errors"] == 0
    assert totals["states"] > 50_000
    assert totals["replays"] > 100
    assert totals["mutants"] > len(NAMED_MUTANTS) + 30


def test_run_task_reports_error_when_state_limit_is_exceeded(monkeypatch):
    monkeypatch.setattr(search, "MAX_STATES", 10)
    scenario = ONE_COLLUDER
    for task in (
        create_malicious_check(scenario),
        create_honest_check(scenario),
        MUTANTS["quorum"],
        MUTANTS["key age"],
    ):
        line, counts = run_task(task)
        assert counts == {"errors": 1}
        assert "limit of 10 states" in line


@pytest.mark.parametrize(
    "changes", [{"old": "no such text"}, {"old": "round"}, {"function": "secagg.protocol.client:Missing.method"}]
)
def test_run_task_reports_error_for_inapplicable_mutant(changes):
    _, counts = run_task(replace(MUTANTS["quorum"], **changes))
    assert counts == {"errors": 1}


def test_equivalent_mutant_survives_and_original_code_is_restored():
    mutant = MUTANTS["quorum"]
    assert run_task(mutant)[1] == {"mutants": 1}
    assert run_task(replace(mutant, new=mutant.old))[1] == {"mutants": 1, "mutants_survived": 1}
    assert not run_task(mutant.check)[1]["violations"]


def test_run_task_reports_violation_for_faulty_code():
    mutant = MUTANTS["quorum"]
    with mutant.install():
        line, counts = run_task(mutant.check)
    assert counts["violations"] == 1
    assert "answers unmask" in line


@pytest.mark.parametrize(
    ("scenario", "colluders"), [(SearchScenario(3, 0, 1), []), (create_recovery_scenario(3, 1, (1, 1)), [0])]
)
def test_dominance_reduction_covers_every_run(monkeypatch, scenario, colluders):
    _, reduced_runs = list_runs(scenario, colluders)
    monkeypatch.setattr(ProductSearch, "_is_dominant", lambda *_: False)
    _, all_runs = list_runs(scenario, colluders)
    all_fact_sets = {facts for facts, _ in all_runs}
    assert len(all_fact_sets) > 2 * len(reduced_runs)
    assert all(any(facts <= reduced_facts for reduced_facts, _ in reduced_runs) for facts in all_fact_sets)


def test_complete_mask_graph_is_symmetric_in_colluder_index():
    state_counts = [explore_malicious(replace(ONE_COLLUDER, colluders=(index,))).states for index in range(3)]
    assert state_counts[0] == state_counts[1] == state_counts[2]


def test_search_is_inconclusive_when_reply_is_usable_in_same_stage():
    early_decryption = "primitives.open(peers[0].receive_key, SEED_SHARE_NONCE, view, sealed[0]); xs = ["
    with (
        replace_source(
            "secagg.protocol.client_states:AwaitingUploadRequest.handle_request", "xs = [", early_decryption
        ),
        pytest.raises(Inconclusive, match="cannot be ordered"),
    ):
        explore_malicious(NO_COLLUDER)


def test_search_detects_secret_leaked_in_new_field():
    leaking_reply = "messages.encode(reply) + self.mask_secret"
    with (
        replace_source(
            "secagg.protocol.client_states:AwaitingShareRequest.handle_request", "messages.encode(reply)", leaking_reply
        ),
        pytest.raises(Violation, match=SECRECY),
    ):
        explore_malicious(ONE_COLLUDER)


def test_replay_trace_detects_mismatch_with_real_primitives(monkeypatch):
    scenario = NO_COLLUDER
    _, runs = list_runs(scenario)
    ((_, trace),) = runs
    with scenario.patch_plan_sizes():
        replay_trace(scenario, trace)
        with pytest.raises(Inconclusive, match="before it is sent"):
            replay_trace(scenario, trace[:2] + trace[3:])
        monkeypatch.setattr(Primitives, "open", lambda *_: None)
        with pytest.raises(Inconclusive, match="a different reply"):
            replay_trace(scenario, trace)


def test_secrecy_counterexample_recovers_real_input():
    mutant = MUTANTS["masking despite an unopened share"]
    with mutant.install():
        registry, runs = list_runs(ONE_COLLUDER, [0])
    recovered_inputs = {}
    for facts, trace in runs:
        known_terms = registry.compute_closure(fact for fact in facts if isinstance(fact, bytes))
        upload_steps = {step.client_index: step for step in trace if step.request.message.phase is Phase.UPLOAD}
        for fact in facts:
            if not (isinstance(fact, UploadFact) and known_terms >= set(fact.mask_keys)):
                continue
            step = upload_steps[fact.client_index]
            secure_round = step.request.secure_round
            vector = np.frombuffer(messages.decode(step.reply)[1], secure_round.lane_dtype).copy()
            masks = [Mask(key, added=False) for key in fact.mask_keys]
            Primitives().add_masks(vector, masks, secure_round.codec.words)
            recovered_inputs[fact.client_index] = secure_round.codec.decode(vector, ["victim"]).sum.tolist()
    assert recovered_inputs == {1: [0, 1, 0], 2: [0, 0, 1]}


def test_window_rule_mutant_violates_secrecy_on_dropout_tolerant_ring():
    mutant = MUTANTS["window rule"]
    with mutant.install(), pytest.raises(Violation, match=SECRECY):
        explore_claims(create_ring_scenario(9, 0, 4, window_size=2))


def test_colluder_sets_respect_limit_on_two_windows():
    scenario = SearchScenario(9, 2, 3, sizes=Sizes(4, 3, 9, 6, window_survivors=3))
    set_counts = []
    for window_survivors in (3, 2):
        scenario = replace(scenario, sizes=scenario.sizes._replace(window_survivors=window_survivors))
        with scenario.patch_plan_sizes():
            set_counts.append(len(scenario.list_colluder_sets(*scenario.create_rounds())))
    assert set_counts == [1 + 9 + 36, 1 + 9]  # Any two clients fit in two disjoint windows.


def test_iterate_minimal_sums_agrees_with_enumeration_of_subsets():
    rng = Random(0)
    minimal_sum_count = 0
    for _ in range(100):
        inputs = list(
            {MaskedInput(rng.randrange(4), rng.randrange(2), b"", frozenset(rng.sample("abcde", 2))) for _ in range(8)}
        )
        subsets = [set(subset) for size in range(1, 9) for subset in combinations(inputs, size)]
        sums = [
            subset
            for subset in subsets
            if len({item[:2] for item in subset}) == len(subset)
            and not reduce(xor, [item.unknown_masks for item in subset])
        ]
        minimal_sums = [subset for subset in sums if not any(other < subset for other in sums)]
        found_sums = [set(summands) for summands in iterate_minimal_sums(inputs, Coverage())]
        assert all(subset in found_sums for subset in minimal_sums)
        assert all(subset in sums for subset in found_sums)
        minimal_sum_count += len(minimal_sums)
    assert minimal_sum_count > 100


@pytest.mark.parametrize(
    ("known_masks", "expected_sums"),
    [("", []), ("abc", [[0, 1, 2]]), ("abcy", [[0, 1], [2]]), ("aby", [[0, 1]]), ("axy", [[0]])],
)
def test_find_derivable_sums_returns_sums_whose_masks_cancel(known_masks, expected_sums):
    uploads = [UploadFact(index, 1, None, tuple(masks)) for index, masks in enumerate(["ax", "bxy", "cy"])]
    sums = find_derivable_sums(uploads, set(known_masks))
    assert [[upload.client_index for upload in summands] for summands in sums] == expected_sums


def test_iterate_outcomes_visits_each_branch_once():
    outcomes = iterate_outcomes(lambda choose_option: [choose_option(2) for _ in range(choose_option(3))])
    assert sorted(outcomes) == [[], [0], [0, 0], [0, 1], [1], [1, 0], [1, 1]]
