"""The thread executor."""

import numpy as np
import pytest

from secagg import Threads, simulate_round


@pytest.mark.parametrize("workers", [1, 3])
def test_map_preserves_order_and_bounds_tasks_in_flight(workers):
    tasks = iter(range(20))
    results = Threads(workers).map(str, tasks)
    assert next(results) == "0"
    first_unsubmitted = next(tasks)
    assert first_unsubmitted <= workers + 1
    assert list(results) == [str(task) for task in range(1, 20) if task != first_unsubmitted]


def test_executor_may_delegate_by_getattr():
    class Wrapper:
        def __getattr__(self, name):
            return getattr(Threads(2), name)

    inputs = [np.ones(2)] * 3
    np.testing.assert_allclose(simulate_round(inputs, bound=1.0, executor=Wrapper()).sum, 3, atol=1e-5)
