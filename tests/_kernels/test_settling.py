"""Iteration whose cost follows the problems that have not settled."""

from typing import NamedTuple

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxlsq._kernels import sizes
from jaxlsq._kernels.settling import settle


class Count(NamedTuple):
    value: np.ndarray
    going: np.ndarray


@pytest.mark.parametrize("traced", [False, True])
def test_a_few_slow_problems_do_not_hold_up_the_batch(traced, monkeypatch):
    monkeypatch.setattr(sizes, "LEAST_SETTLED", 1)
    goals, visited = np.ones((8, 100), np.int32), []
    goals[3, 7], goals[0, 0] = 20, 0

    def step(goal, state):
        visit = jax.debug.callback if traced else lambda function: function()
        visit(lambda: visited.append(len(goal)))
        return Count(state.value + 1, state.value + 1 < goal)

    def run(goals):
        return settle(step, goals, Count(0 * goals, goals > 0), columns=1).value

    assert_array_equal((jax.jit(run) if traced else run)(goals), goals)
    jax.effects_barrier()
    assert sum(visited) < 20 * goals.size / 3
