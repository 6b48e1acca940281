"""Checks that a coordinator observes the same from a site on two neighbouring data sets."""

import asyncio
import copy
from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest

from secagg.errors import InputError
from secagg.fl.client.site import Site
from secagg.fl.config.site_policy import SitePolicy
from secagg.fl.data import Data
from secagg.fl.normalization import find_normalization
from secagg.fl.site_check.coordinator import Observation, observe_site
from secagg.fl.site_check.scripts import Script, create_statistic_script, generate_scripts
from secagg.fl.task import Task
from secagg.testing.scenario import Counterexample
from secagg.validation import validate_int

__all__ = ["check_site_privacy"]


def check_site_privacy(
    task: Task,
    neighbour: Data | Task,
    policy: SitePolicy,
    *,
    make_site: Callable[..., Site] = Site,
    max_examples: int = 10,
    seed: int = 0,
) -> None:
    """Run a site on `task.train` and on `neighbour` against the same coordinators, and compare what they observe.

    The coordinators choose layouts, weights, settings and aborts. They observe the number and sizes of the messages,
    refusals, pongs and reply times on an injected clock and, at the record level, each gradient call's shape.

    Args:
        task: The model, which is not modified, and the first data set.
        neighbour: The second data set or, to give it `groups`, a task with it as `train`.
        policy: The site's policy, with a budget.
        make_site: Called like `Site`, with a new store and the keyword `clock`.
        max_examples: How many random coordinators follow the fixed ones.
        seed: Selects those coordinators.

    Raises:
        Counterexample: An observation differs, or the site reads its data in a round that it had to refuse.
        InputError: The site does not start, or accepts no round.
    """
    if policy.budget is None:
        raise InputError("check_site_privacy needs a policy with a budget: a site without one promises nothing")
    neighbour_task = neighbour if isinstance(neighbour, Task) else replace(task, train=neighbour)
    has_uploaded = False
    scripts = list(generate_scripts(validate_int(max_examples, "max_examples"), seed))
    for statistic, is_offered in (("evaluate", task.test is not None), ("normalize", find_normalization(task.model))):
        if is_offered and policy.budget.unit == "record":
            scripts.append(create_statistic_script(statistic))
    for script in scripts:
        first, second = (
            asyncio.run(observe_site(make_site, replace(site_task, model=copy.deepcopy(task.model)), policy, script))
            for site_task in (task, neighbour_task)
        )
        _compare_observations(script, first, second)
        has_uploaded |= any("upload reply" in observation for observation in first)
    if not has_uploaded:
        raise InputError(
            "the site refused every round or left, so nothing was checked: raise its budget or step_seconds"
        )


def _compare_observations(script: Script, first: list[Observation], second: list[Observation]) -> None:
    for index, (request, one, other) in enumerate(zip(script, first, second, strict=False)):
        location = f"in round {index + 1} of {list(script[: index + 1])}"
        if request.must_be_refused and ("model calls" in one or "model calls" in other):
            raise Counterexample(f"{location}, the site read its data, although it had to refuse the round")
        for key in ("model calls", *one, *other):
            if one.get(key) != other.get(key):
                values = _shorten_lists(one.get(key), other.get(key))
                raise Counterexample(f"{location}, {key}: {values[0]} on task.train, but {values[1]} on neighbour")


def _shorten_lists(one: object, other: object) -> tuple[object, object]:
    if not (isinstance(one, list) and isinstance(other, list)):
        return one, other
    index, items = next((index, pair) for index, pair in enumerate(zip_longest(one, other)) if pair[0] != pair[1])
    return f"{len(one)} in all, with {items[0]} at index {index}", f"{len(other)} in all, with {items[1]}"
