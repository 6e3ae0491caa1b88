"""Degenerate sizes, unusual arrays, threads and JAX's strict modes."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlsq import Status, fit, lstsq
from tests.planted import N, assert_close, lapack, planted

quiet = pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")
both_kinds = pytest.mark.parametrize("xp", [np, jnp], ids=["numpy", "jax"])
X, y, COEF = planted((N, 2))


@both_kinds
def test_an_empty_batch(xp):
    data = xp.ones((0, N, 2)), xp.ones((0, N))
    assert lstsq(*data).coef.shape == (0, 2)
    assert fit(*data).params.shape == (0, 3)


@quiet
@both_kinds
def test_no_rows(xp):
    f = fit(xp.ones((0, 2)), xp.ones(0))
    assert (f.status, f.nobs) == (Status.TOO_FEW_ROWS, 0)
    assert np.isnan(f.params).all()
    assert lstsq(xp.ones((0, 2)), xp.ones(0)).status != Status.OK


@both_kinds
def test_no_columns(xp):
    solution = lstsq(xp.ones((N, 0)), xp.ones(N))
    assert (solution.coef.shape, solution.rank, solution.status) == ((0,), 0, Status.OK)


@quiet
def test_one_row():
    solution, f = lstsq([[3, 4]], [25]), fit([[3, 4]], [25])
    assert_close(solution.coef, [3, 4])
    assert_close(f.params, [25, 0, 0])
    assert solution.status == f.status == Status.RANK_DEFICIENT


@pytest.mark.parametrize(
    ("dtype", "solved_in"),
    [
        (bool, "float64"),
        ("uint8", "float64"),
        ("int32", "float64"),
        (">f8", "float64"),
        ("float16", "float32"),
        (jnp.bfloat16, "float32"),
    ],
)
def test_other_dtypes(dtype, solved_in):
    rounded = [(np.maximum(a, 0) * 50).astype(dtype) for a in (X, y)]
    f = fit(*rounded)
    assert f.params.dtype == solved_in
    assert_close(f.params, lapack(*(a.astype(float) for a in rounded)))


def test_half_precision_jax_arrays_are_solved_in_single():
    rounded = jnp.bfloat16(X), jnp.bfloat16(y)
    f = fit(*rounded)
    assert f.params.dtype == "float32"
    assert_close(f.params, lapack(*(np.asarray(a, float) for a in rounded)))


@pytest.mark.parametrize(
    "layout",
    [
        np.asfortranarray,
        lambda a: a.repeat(2, axis=-1)[..., ::2],
        lambda a: a[::-1].copy()[::-1],
        lambda a: np.broadcast_to(a, a.shape),
        np.ndarray.tolist,
    ],
    ids=["fortran", "strided", "reversed", "read-only", "list"],
)
def test_memory_layouts(layout):
    assert_close(lstsq(layout(X), layout(y)).coef, COEF)
    assert_close(fit(layout(X), layout(y)).coef, COEF)


@pytest.mark.parametrize("dtype", [float, int])
def test_masked_entries_are_missing(dtype):
    values = (100 * y).astype(dtype)
    f = fit(X, np.ma.masked_array(values, np.arange(N) < 2))
    assert f.nobs == N - 2
    assert_close(f.params, lapack(X[2:], values[2:]))


def test_inputs_are_not_modified():
    data = np.column_stack([X, y, np.arange(N)])
    data[3, 0] = np.nan
    parts = [np.ascontiguousarray(a) for a in (data[:, :2], data[:, 2], data[:, 3])]
    fit(*parts[:2], weights=parts[2])
    np.testing.assert_array_equal(np.column_stack(parts), data)


THREADS = """
from concurrent.futures import ThreadPoolExecutor
import jax, numpy as np
jax.config.update("jax_disable_most_optimizations", True)
settings = dict(jax.config.values)
import jaxlsq

rng = np.random.default_rng(0)
X, coef = rng.normal(size=(200, 64, 32)), rng.normal(size=(4, 200, 32))
X[::2, :, 0] = X[::2, :, 1] + 1e-9 * X[::2, :, 0]
def work(coef):
    y = np.einsum("bnp,bp->bn", X, coef)
    return [jaxlsq.lstsq(X, y).coef for _ in range(3)]
with ThreadPoolExecutor(4) as pool:
    together = np.array(list(pool.map(work, coef)))
assert (together == together[:, :1]).all()
assert np.abs(together[:, 0] - coef).max() < 1e-4
assert settings.items() <= jax.config.values.items()
"""


def test_threads_finish_and_agree_and_no_setting_changes(pytestconfig):
    """In a process of its own, so that a deadlock fails the test and not the run."""
    subprocess.run(
        [sys.executable, "-c", THREADS], cwd=pytestconfig.rootpath, timeout=120, check=True
    )


@pytest.mark.parametrize("method", ["auto", "cholesky", "qr", "pinv", "gd", "cg", "precise"])
def test_strict_promotion_traces(method):
    def loss(X, y, weights):
        f = fit(X, y, weights=weights, ridge=0.5, missing="drop", method=method)
        return f.residuals(X, y).sum() + f.r2.sum() + f.params.sum()

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.enable_x64():
        data = [jax.ShapeDtypeStruct(s, "float32") for s in ((3, N, 2), (3, N), (N,))]
        assert jax.eval_shape(jax.grad(loss), *data).dtype == "float32"


@pytest.mark.parametrize("method", ["auto", "gd"])
@both_kinds
def test_healthy_data_pass_every_strict_mode(xp, method):
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_nans(True),
    ):
        f = fit(xp.asarray(X, "float32"), xp.asarray(y, "float32"), method=method)
    assert_close(f.coef, COEF, method)
