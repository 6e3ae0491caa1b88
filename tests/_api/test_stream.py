"""A stream's fit is that of all its rows, however they were cut."""

import itertools
import pickle
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import statsmodels.api as sm

import jaxlsq
from jaxlsq import ChunkError, FitWarning, RowSummary, Status, fit_stream
from tests.planted import lapack

close = np.testing.assert_allclose


def rows(n=600, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 2)) + np.linspace(0, 30, n)[:, None] * [1, -2]
    return X, 1 + X @ [2, 3] + rng.normal(size=n), rng.uniform(0.5, 2, n)


def cut(*arrays, edges=(0, 1, 3, 3, 200, 410, 600)):
    return [tuple(a[i:j] for a in arrays) for i, j in itertools.pairwise(edges)]


def test_stream_has_the_statistics_of_all_its_rows(capsys):
    X, y, w = rows()
    y[7], w[300] = np.nan, 0
    f = fit_stream(iter(cut(X, y, w)), progress=True)
    kept = ~np.isnan(y) & (w > 0)
    whole = sm.WLS(y[kept], sm.add_constant(X[kept]), w[kept]).fit()
    close(np.r_[f.params, f.stderr], np.r_[whole.params, whole.bse], rtol=1e-10)
    close([f.nobs, f.r2, f.log_likelihood], [598, whole.rsquared, whole.llf], rtol=1e-10)
    assert "6chunk" in capsys.readouterr().err


def test_summaries_pickle_and_merge_in_any_order():
    X, y, w = rows()
    parts = [pickle.loads(pickle.dumps(RowSummary.of(*chunk))) for chunk in cut(X, y, w)]
    total = sum(parts[1::2]) + sum(parts[-2::-2])
    assert total.nobs == 600
    close(total.fit().params, lapack(X, y, w), rtol=1e-11)
    A = np.vstack([np.sqrt(w)[:, None] * X, np.diag([3.0, 40])])
    expected = np.linalg.lstsq(A, np.r_[np.sqrt(w) * y, 0, 0])[0]
    close(total.fit(intercept=False, ridge=[9, 1600]).params, expected, rtol=1e-11)


def test_timestamps_and_nearly_collinear_columns_keep_the_digits_of_qr():
    rng = np.random.default_rng(0)
    t = 1.7e12 + 1000.0 * np.arange(600)
    X = np.c_[t, t + rng.normal(size=600)]
    y = 1e12 + (X - t[0]) @ [2, 3] + rng.normal(size=600) / 100
    exact = np.vectorize(Fraction)(np.c_[X, y])
    exact -= exact.mean(0)
    (a, b, u), (_, c, v) = exact[:, :2].T @ exact
    expected = [float(value / (a * c - b * b)) for value in (c * u - b * v, a * v - b * u)]
    # κ is 3e5, so the normal equations would leave five digits.
    close(fit_stream(cut(X, y, np.ones(600))).coef, expected, rtol=1e-9)


def test_rank_survives_thousands_of_merges():
    X, y, w = rows(3000)
    X[:, 1] = 3 * X[:, 0]
    with pytest.warns(FitWarning, match="RANK_DEFICIENT"):
        f = fit_stream(cut(X, y, w, edges=range(0, 3001, 2)))
    intercept, slope = lapack(X[:, :1], y, w)
    close(f.params, [intercept, slope / 10, 3 * slope / 10], rtol=1e-9)


def test_parquet_batches_with_named_targets_and_their_own_gaps(tmp_path):
    X, y, _ = rows()
    gappy = np.where(np.arange(600) > 500, np.nan, -y)
    spoilt = np.where(np.arange(600) == 9, np.inf, y)
    columns = {"a": X[:, 0], "b": X[:, 1], "y": y, "gappy": gappy, "spoilt": spoilt}
    pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
    batches = pq.ParquetFile(tmp_path / "rows.parquet").iter_batches(200)
    with pytest.warns(FitWarning, match="1 INVALID_DATA"):
        f = fit_stream((b.select(["a", "b"]), b.select(["y", "gappy", "spoilt"])) for b in batches)
    assert f.param_names == ("Intercept", "a", "b") and f["spoilt"].status == Status.INVALID_DATA
    close(f["y"].params, lapack(X, y), rtol=1e-11)
    close(f["gappy"].params, lapack(X[:501], gappy[:501]), rtol=1e-11)


def test_a_long_memory_map_is_read_in_slices(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxlsq._kernels.sizes.STREAM_BYTES", 1)
    monkeypatch.setattr("jaxlsq._kernels.sizes.LEAF_ROWS", 255)
    X, y, w = rows(256 * 70 + 200)
    np.save(tmp_path / "X.npy", X)
    f = fit_stream([(np.load(tmp_path / "X.npy", mmap_mode="r"), y, w)])
    close(f.params, lapack(X, y, w), rtol=1e-11)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda X, y, w: (X, y[1:], w), "210 rows but y"),
        (lambda X, y, w: (X, y, -w), "negative weight"),
        (lambda X, y, w: (X[None], y, w), r"X \[1, n, 2\]"),
        (lambda X, y, w: X, r"must be \(X, y\)"),
        (lambda X, y, w: {}["file"], "KeyError"),
    ],
)
def test_a_bad_chunk_is_named_and_the_rows_before_it_are_kept(spoil, message):
    X, y, w = rows()
    chunks = cut(X, y, w)
    with pytest.raises(ChunkError, match=f"chunk 4 .*{message}") as caught:
        fit_stream(spoil(*chunk) if i == 4 else chunk for i, chunk in enumerate(chunks))
    error = pickle.loads(pickle.dumps(caught.value))
    resumed = fit_stream([error.summary, *chunks[error.index :]])
    close(resumed.params, lapack(X, y, w), rtol=1e-11)


@pytest.mark.parametrize("option", [{"cov": "HC0"}, {"method": "gd"}, {"method": "precise"}])
def test_options_that_need_the_rows_again_are_refused_before_any_is_read(option):
    ((name, value),) = option.items()
    with pytest.raises(ValueError, match=f"^{name}='{value}'"):
        fit_stream(map(pytest.fail, ["a chunk was read"]), **option)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_a_coefficient_beyond_float32_is_flagged(scale):
    x = np.arange(1, 9, dtype=np.float32)
    with pytest.warns(jaxlsq.FitWarning, match="ILL_CONDITIONED"):
        jaxlsq.fit_stream([(x / np.float32(scale), x * x * np.float32(scale))])


@pytest.mark.parametrize("named", ["X", "y"])
def test_names_that_first_appear_in_a_later_chunk_still_bind(named):
    X, y, _ = rows(12)
    frames = {"X": pa.table({"a": X[:, 0], "b": X[:, 1]}), "y": pa.table({"u": y, "v": -y})}
    first = frames | {named: np.asarray(frames[named])}
    swapped = frames | {named: frames[named].select([1, 0])}
    chunks = [(chunk["X"], chunk["y"]) for chunk in (first, frames, swapped)]
    f = fit_stream(chunks[:2])
    assert (f.feature_names, f.target_names) == (("a", "b"), ("u", "v"))
    with pytest.raises(ChunkError, match=r"chunk 2 .*differ from the earlier"):
        fit_stream(chunks)


@pytest.mark.parametrize("method", ["qr", "pinv"])
def test_qr_on_a_stream_never_forms_the_normal_equations(method, monkeypatch):
    monkeypatch.setattr("jaxlsq._methods.summarise._of_moments", None)
    chunks = [([1, 2, 3, 4], [2, 4, 5, 9])]
    np.testing.assert_allclose(jaxlsq.fit_stream(chunks, method=method).params, [-0.5, 2.2])
    with pytest.raises(jaxlsq.ChunkError):
        jaxlsq.fit_stream(chunks)


def test_a_stream_counts_past_the_range_of_int32():
    summary = jaxlsq.RowSummary.of([1, 2, 3, 4], [2, 4, 5, 9])
    for _ in range(31):
        summary = summary + summary
    f = summary.fit()
    assert (f.nobs, f.df_resid) == (2**33, 2**33 - 2)
    assert "dropped" not in str(f.summary())
