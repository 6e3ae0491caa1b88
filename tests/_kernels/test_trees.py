"""The package's own walk of a result agrees with JAX's."""

import jax
import numpy as np

import jaxlsq
from jaxlsq._kernels import trees
from tests.planted import planted


def test_leaves_and_maps_agree_with_those_of_jax():
    X, y, _ = planted()
    tree = {"a": [jaxlsq.fit(X, y, cov="HC1"), None], "b": (jaxlsq.ridge_cv(X, y), 3)}
    ours, theirs = trees.leaves(tree), jax.tree.leaves(tree)
    assert len(ours) > 30
    assert all(a is b for a, b in zip(ours, theirs, strict=True))
    assert jax.tree.structure(trees.map(np.copy, tree)) == jax.tree.structure(tree)
    assert jax.tree.leaves(trees.with_leaves(tree, range(len(ours)))) == list(range(len(ours)))
