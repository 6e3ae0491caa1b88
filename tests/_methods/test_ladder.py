"""Each problem climbs only as far as it must, and `rung` says how far that was.

The normal equations lose κ²·eps. That is nothing at κ = 2; at κ = 1000 it is six digits, which one
Newton step wins back; and at κ = 1e10 it is everything, so that only QR will do.
"""

import jax
import numpy as np
import pytest

import jaxlsq
from jaxlsq import Status

pytestmark = pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")

N, P = 32, 4
EASY, MIDDLING, HARD, SINGULAR = 2, 1e3, 1e10, np.inf
RUNGS = {EASY: 1, MIDDLING: 2, HARD: 3, SINGULAR: 3}
# The first and last are flagged, since a gather that pads its indexes would repair one of those.
MIXED = (HARD, *[EASY] * 9, MIDDLING, MIDDLING, EASY, SINGULAR, *[EASY] * 9, MIDDLING)
BATCHES = {
    "mixed": MIXED,
    "easy": (EASY,) * len(MIXED),
    "middling": (MIDDLING,) * len(MIXED),
    "hard": (HARD,) * len(MIXED),
    "one of each inside": (*[EASY] * 7, HARD, MIDDLING, *[EASY] * (len(MIXED) - 9)),
}
COEF = np.array([1.0, -1.0, 1.5, 2.0])


def planted(conds, intercept=0):
    """Centred columns of these condition numbers, and a small residual orthogonal to them.

    Every coefficient is far from 0, since a small one is refined whatever the columns are.
    """
    rng = np.random.default_rng(0)
    basis = np.concatenate(
        [np.ones((len(conds), N, 1)), rng.normal(size=(len(conds), N, P + 1))], -1
    )
    Q = np.linalg.qr(basis).Q
    # Under Hadamard's rotation all columns have one length, so that scaling them leaves κ alone.
    rotation = np.kron([[1, 1], [1, -1]], [[1, 1], [1, -1]]) / 2
    conds = np.array(conds)
    singular = np.isinf(conds)
    values = np.geomspace(1, 1 / np.where(singular, EASY, conds), P, axis=-1)
    X = Q[..., 1:-1] * values[:, None] @ rotation
    X[singular, :, -1] = X[singular, :, 0]
    return X, intercept + X @ COEF + 0.2 * Q[..., -1]


def assert_rungs(result, conds):
    status = np.where(np.isinf(conds), Status.RANK_DEFICIENT, Status.OK)
    np.testing.assert_array_equal(result.status, status)
    assert result.rung.shape == result.status.shape
    assert np.issubdtype(result.rung.dtype, np.integer)
    np.testing.assert_array_equal(result.rung, [RUNGS[cond] for cond in conds])


TRANSFORMS = {"numpy": lambda solve: solve, "jit": jax.jit, "vmap": lambda f: jax.jit(jax.vmap(f))}


@pytest.mark.parametrize(
    ("driver", "route"), [("lstsq", "numpy"), ("fit", "numpy"), ("lstsq", "jit"), ("fit", "vmap")]
)
def test_only_the_flagged_climb(driver, route):
    solve = TRANSFORMS[route](getattr(jaxlsq, driver))
    for conds in BATCHES.values():
        with jax.enable_x64(route != "numpy"):
            result = solve(*planted(conds, intercept=driver == "fit"))
        assert_rungs(result, conds)


@pytest.mark.parametrize("cond", RUNGS)
def test_a_problem_alone_climbs_as_it_does_in_a_batch(cond):
    (X,), (y,) = planted([cond], intercept=1)
    f = jaxlsq.fit(X, y)
    assert np.shape(f.rung) == ()
    assert f.rung == RUNGS[cond]


def test_each_target_has_a_rung_and_keeps_it_when_picked():
    X, y = planted(MIXED, intercept=1)
    f = jaxlsq.fit(X, np.stack([y, -2 * y], axis=-1))
    assert f.rung.shape == (len(MIXED), 2)
    assert_rungs(f[:, 0], MIXED)
    assert_rungs(f[:, 1], MIXED)


@pytest.mark.parametrize(
    ("method", "rung"),
    [("cholesky", 1), ("qr", 3), ("pinv", 3), ("precise", 3), ("gd", 0), ("cg", 0)],
)
def test_a_named_method_has_one_rung(method, rung):
    result = jaxlsq.lstsq(*planted(MIXED), method=method)
    np.testing.assert_array_equal(result.rung, np.full(len(MIXED), rung))
