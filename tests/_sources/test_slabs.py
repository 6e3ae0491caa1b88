"""Batches that are cut into slabs or tiles, however their axes lie, against the pseudo-inverse."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlsq import Status, fit, lstsq
from jaxlsq._kernels import sizes
from tests.placement import compile_tiles

pytestmark = pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")

ROWS, FEATURES = 10, 2
# The leading axes of X, those of Y, and the number of targets.
LAYOUTS = {
    "many targets": ((), (), 1001),
    "one design": ((1,), (1001,), 1),
    "shared along the first axis": ((1, 101), (3, 101), 3),
    "shared along two axes": ((1, 1, 1), (2, 3, 211), 2),
    "shared in the middle": ((2, 1, 2), (2, 301, 2), 2),
    "shared y": ((31, 1), (1, 31), 29),
}


def with_tiles_of(size, monkeypatch):
    monkeypatch.setattr(sizes, "CPU", sizes.CPU._replace(tile_bytes=size))
    monkeypatch.setitem(sizes.BY_PLATFORM, "cpu", sizes.CPU)


def problems(layout):
    designs, batch, k = LAYOUTS[layout]
    rng = np.random.default_rng(0)
    return rng.normal(size=(*designs, ROWS, FEATURES)), rng.normal(size=(*batch, ROWS, k))


def by_pseudo_inverse(X, Y):
    A = np.concatenate([np.ones_like(X[..., :1]), X], -1)
    inverse = np.linalg.pinv(A)
    rss = ((Y - A @ inverse @ Y) ** 2).sum(-2, keepdims=True)
    variances = (inverse**2).sum(-1, keepdims=True) * rss / (ROWS - FEATURES - 1)
    return inverse @ Y, np.sqrt(variances)


def check(f, X, Y):
    params, stderr = by_pseudo_inverse(X, Y)
    np.testing.assert_allclose(f.params, params, rtol=1e-10, atol=1e-12)
    np.testing.assert_allclose(f.stderr, stderr, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("missing", ["flag", "drop"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_slabs_join_up_around_bad_and_exact_targets(layout, missing, monkeypatch):
    with_tiles_of(8000, monkeypatch)
    X, Y = problems(layout)
    first, last = (0,) * (Y.ndim - 2), (-1,) * (Y.ndim - 2)
    Y[*first, :, 0], Y[*last, :, -1] = np.nan, 0
    f = fit(X, Y, missing=missing)
    check(f, X, Y)
    assert f.status[*first, 0] == (
        Status.INVALID_DATA if missing == "flag" else Status.TOO_FEW_ROWS
    )


def test_a_singular_design_has_one_rank_in_all_its_slabs(monkeypatch):
    with_tiles_of(8000, monkeypatch)
    X, Y = problems("many targets")
    X[:, 1] = 2 * X[:, 0]
    solution = lstsq(X, Y)
    assert (solution.rank == 1).all()
    np.testing.assert_allclose(solution.coef, np.linalg.pinv(X) @ Y, rtol=1e-10, atol=1e-12)


def test_compiled_slabs_from_numpy(monkeypatch):
    with_tiles_of(8000, monkeypatch)
    compile_tiles(monkeypatch)
    X, Y = problems("shared along the first axis")
    check(fit(X, Y), X, Y)


def test_traced_slabs(x64, monkeypatch):
    with_tiles_of(8000, monkeypatch)
    X, Y = problems("one design")
    each = jax.vmap(lambda y: lstsq(jnp.asarray(X[0]), y, method="qr").coef)
    np.testing.assert_allclose(each(Y), np.linalg.pinv(X) @ Y, rtol=1e-10, atol=1e-12)


def test_tiles_of_a_batch_that_cannot_be_flattened(monkeypatch):
    with_tiles_of(20_000, monkeypatch)
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(FEATURES, ROWS, 7, 5, 6)).T, rng.normal(size=(6, 1, 7, ROWS, 1))
    check(fit(X, Y), X, Y)


def test_no_copy_of_y_is_made(monkeypatch):
    with_tiles_of(2**16, monkeypatch)
    monkeypatch.setattr(sizes, "MAX_THREADS", 1)
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(1, 200, 2)), rng.normal(size=(1000, 200, 2))
    tracemalloc.start()
    try:
        lstsq(X, Y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < Y.nbytes / 4
