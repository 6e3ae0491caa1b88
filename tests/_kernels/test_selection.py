"""The median, against a sort."""

import jax
import numpy as np
import pytest

from jaxlsq._kernels.selection import middle_values


@pytest.mark.parametrize("find", [middle_values, jax.jit(middle_values)], ids=["numpy", "jit"])
def test_middle_values_equal_those_of_a_sort(find):
    rng = np.random.default_rng(0)
    sizes = np.exp(rng.normal(size=(600, 30)) * rng.choice([0, 1, 20], (600, 1)), dtype=np.float32)
    sizes[::3] = np.floor(sizes[::3])  # Ties, and zeros.
    count, guess = rng.integers(1, 31, 600), rng.choice([0, 1, 1e30, np.inf, np.nan], 600)
    sizes[np.arange(30) >= count[:, None]] = np.inf
    found = find(sizes, count, guess)
    for values, rank in zip(found, [(count - 1) // 2, count // 2], strict=True):
        np.testing.assert_array_equal(values, np.sort(sizes)[np.arange(600), rank])
