"""Labels of groups and clusters, named axes, single new rows, and inputs that change later."""

import datetime

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxlsq import Cluster, Status, fit, fit_groups, fit_rolling, lstsq, ols
from jaxlsq._inputs.arguments import read
from jaxlsq._kernels import sizes
from jaxlsq._runners.buffers import aligned_empty

pytestmark = pytest.mark.filterwarnings("error")
Y = np.array([1.0, 3, 100, 6, 8, 13, 17])
TEXT, CODES = ["a", "a", None, "b", "b", "c", "c"], [0, 0, None, 1, 1, 2, 2]
GAP = np.arange(7) == 2


def with_gap(labels, gap):
    return [gap if label is None else label for label in labels]


LABELS = {
    "None": TEXT,
    "NaN among text": with_gap(TEXT, np.nan),
    "NA among text": with_gap(TEXT, pd.NA),
    "NA among objects": np.array(with_gap(CODES, pd.NA), object),
    "NaN among large integers": [np.nan if c is None else 2**60 + c for c in CODES],
    "NaT among dates": [pd.NaT if c is None else datetime.date(2020, 1, 1 + c) for c in CODES],
    "masked integers": np.ma.masked_array(with_gap(CODES, 0), GAP),
    "masked text": np.ma.masked_array(with_gap(TEXT, "z"), GAP),
    "NumPy's text": np.array(TEXT, np.dtypes.StringDType(na_object=None)),
    "pandas text": pd.Series(TEXT, dtype="string"),
    "pandas integers": pd.array(CODES, "Int64"),
    "pandas category": pd.Categorical(TEXT, ["c", "unused", "b", "a"]),
    "pandas sparse": pd.Series(pd.arrays.SparseArray(with_gap(CODES, np.nan))),
    "Polars text": pl.Series(TEXT),
    "Polars category": pl.Series(TEXT, dtype=pl.Categorical),
    "Polars NaN": pl.Series(with_gap(CODES, np.nan), dtype=float),
    "Arrow text": pa.array(TEXT),
    "Arrow views": pa.array(TEXT, pa.string_view()),
    "Arrow views in pandas": pd.Series(
        pd.arrays.ArrowExtensionArray(pa.array(TEXT, pa.string_view()))
    ),
    "Arrow dictionary": pa.array(TEXT).dictionary_encode(),
    "Arrow from Polars": pl.Series(TEXT, dtype=pl.Categorical).to_arrow(
        compat_level=pl.CompatLevel.newest()
    ),
}


@pytest.mark.parametrize("kind", LABELS)
def test_missing_is_never_a_label(kind):
    labels = LABELS[kind]
    f = fit_groups(None, Y, labels)
    assert_allclose(f.predict(None, groups=labels), [2, 2, np.nan, 7, 7, 15, 15])
    assert_array_equal(fit_rolling(None, Y, groups=labels).nobs, [1, 2, 0, 1, 2, 1, 2])
    assert_allclose(
        ols("y ~ C(g)", frame := {"y": Y, "g": labels}).predict(frame),
        f.predict(None, groups=labels),
    )
    with pytest.raises(ValueError, match=r"1 of the labels.*missing"):
        fit(None, Y, cov=Cluster(labels))
    # About the mean of 8, the clusters' residuals sum to −12, −2 and 14.
    expected, cov = np.sqrt(12**2 + 2**2 + 14**2) / 6, Cluster(labels, correction=False)
    assert_allclose(fit(None, np.where(GAP, np.nan, Y), cov=cov).stderr, [expected])
    assert_allclose(fit(None, Y, weights=~GAP, cov=cov).stderr, [expected])
    ones, both = np.where(GAP, np.nan, 1), Cluster(labels, labels, correction=False)
    assert_allclose(fit(ones, Y, intercept=False, cov=both).stderr, [expected])


def test_a_cluster_needs_its_label_if_any_target_keeps_the_row():
    with pytest.raises(ValueError, match="on rows that count"):
        fit(None, np.c_[Y, np.where(GAP, np.nan, Y)], cov=Cluster(TEXT))


# Named axes


class Labelled:
    """As much of xarray's DataArray as a fit can see."""

    def __init__(self, values, *dims, **coordinates):
        self.values, self._dims = np.asarray(values), dims
        self.indexes = {name: pd.Index(labels) for name, labels in coordinates.items()}

    @property
    def dims(self):
        return self._dims

    def __array__(self, dtype=None, copy=None):
        return self.values


def test_named_axes_must_agree():
    t = np.arange(30.0)
    x, pixels = Labelled(t, "time", time=t), np.outer(t, t)
    for X in (x, pd.Series(t, pd.Index(t, name="time"))):
        with pytest.raises(
            ValueError, match=r"'time' of \w with 'pixel'|'pixel' of \w with 'time'"
        ):
            fit(X, Labelled(pixels, "pixel", "time"))
        assert_allclose(fit(X, Labelled(pixels, "time", "pixel")).coef[0], t, atol=1e-12)
    with pytest.raises(ValueError, match=r"transpose\('time', \.\.\.\)"):
        lstsq(Labelled(pixels, "time", "band"), Labelled(t, "band"))
    with pytest.raises(ValueError, match="coordinates of 'time' differ"):
        fit(x, Labelled(t, "time", time=t[::-1]))
    with pytest.raises(ValueError, match="'row' of X with 'column' of y"):
        fit(
            Labelled(np.ones((2, 2, 5, 1)), "column", "row", "time", "band"),
            Labelled(np.ones((2, 2, 5)), "row", "column", "time"),
        )


# One new row

FRAME = pd.DataFrame({"x": [0, 1, 2, 4], "z": [1, 0, 0, 3], "g": list("abab")})
FRAME["y"] = 1 + 2 * FRAME.x + 10 * FRAME.z


def test_predict_takes_one_row_or_records():
    new = pd.DataFrame({"g": ["b"], "z": [1], "x": [3], "y": [20]})
    record = new.to_dict("records")[0]
    for f in (ols("y ~ x + center(z) + g", FRAME), fit(FRAME[["x", "z"]], FRAME.y)):
        for row in (record, [record], new.iloc[0], next(new.itertuples()), new.to_dict("list")):
            assert_allclose(f.predict(row), [17])
            assert_allclose(f.residuals(row, 20), [3])
            assert f.predict_interval(row).shape == (1, 2)
        assert_allclose(f.predict([record, {"x": 0, "z": 0, "g": "a"}, {"x": 1}]), [17, 1, np.nan])
        assert_allclose(f.predict({"x": [0, 1], "z": 1, "g": "a"}), [11, 13])
        with pytest.raises(ValueError, match="no column 'x'"):
            f.predict({"z": 3, "g": "a"})


def test_a_row_is_matched_by_name_or_else_by_position():
    targets = FRAME[["y", "x"]]
    f, row = fit(FRAME[["x", "z"]], targets), FRAME.iloc[3]
    assert_allclose(f.residuals(row, row), [[0, 0]], atol=1e-12)
    unnamed = fit(FRAME[["x", "z"]].to_numpy(), FRAME.y)
    assert_allclose(unnamed.predict(row[["x", "z"]]), [39])
    with pytest.raises(TypeError, match="from an array with none"):
        unnamed.predict({"x": 1, "z": 2})


def test_predict_takes_a_single_number():
    line = pd.DataFrame({"x": [0, 1, 2], "y": [1, 3, 5]})
    for f in (ols("y ~ center(x)", line), fit(line.x, line.y), fit([0, 1, 2], [1, 3, 5])):
        for value in (3, np.float32(3), np.array(3), pd.Series([3], name="x")):
            assert_allclose(f.predict(value), [7])
    with pytest.raises(TypeError, match="give a dict"):
        ols("y ~ x + z", FRAME).predict(3)


def test_one_row_finds_its_group():
    frame = FRAME.assign(y=[1, 0, 5, -3])
    f = ols("y ~ x", frame, by="g")
    for row in ({"x": 3, "g": "b"}, [{"x": 3, "g": "b"}], frame.assign(x=3).iloc[1]):
        assert_allclose(f.predict(row), [-2])
    assert_allclose(f.predict(3), [[7], [-2]])
    assert_allclose(fit_groups(frame.x, frame.y, frame.g).predict([3, 4], groups="a"), [7, 9])


# Integers beside JAX arrays


def test_jax_integers_that_float32_would_ruin_are_flagged():
    i = np.arange(20)
    t, y = jnp.asarray(1700000000 + 60 * i), jnp.asarray(3.0 * i)
    with pytest.warns(RuntimeWarning, match="int32 to float32.*Subtract an offset"):
        assert fit(t, y).status == fit(y, t).status == Status.INVALID_DATA
    assert_allclose(fit(t - t[0], y).coef, [0.05], rtol=1e-5)
    batch = jnp.stack([t, t - t[0], t * 0 + (2**31 - 1), jnp.asarray(10**8 * i + 1)])[..., None]
    narrowed = jax.jit(lambda X: read(X, y)[0].X)(batch)
    assert_array_equal(np.isinf(narrowed).any((1, 2)), [True, False, False, False])


# Inputs that change after the call


def test_a_host_array_that_jax_could_read_late_is_copied():
    X = aligned_empty((4096, 2), np.dtype("float32"))
    X[:] = np.random.default_rng(0).normal(size=X.shape)
    y = jnp.asarray(X @ np.float32([2, 3]))
    assert not np.shares_memory(read(X, y)[0].X, X)
    solution = lstsq(X, y)
    X[:] = 0
    assert_allclose(solution.coef, [2, 3], rtol=1e-5)


def test_keys_do_not_follow_their_source():
    t, groups = np.arange(7.0), np.arange(7)
    y = pd.Series(Y, pd.Index(t, copy=False))
    fits = fit_rolling(None, Y, 2, time=t), fit_rolling(None, y, 2), fit_groups(None, Y, groups)
    t += 100
    groups += 100
    for f in fits:
        assert_array_equal(f.keys, np.arange(7))


def test_a_row_in_no_group_needs_no_cluster():
    groups, cov = np.where(GAP, np.nan, 0), Cluster(TEXT, correction=False)
    for f in (fit_groups(None, Y, groups, cov=cov), fit_rolling(None, Y, groups=groups, cov=cov)):
        assert_allclose(f.take(-1).stderr, [np.sqrt(12**2 + 2**2 + 14**2) / 6])


@pytest.mark.parametrize(
    "column",
    [
        pl.Series,
        lambda labels: pl.Series(labels, dtype=pl.Categorical),
        lambda labels: pa.chunked_array([labels[:40], labels[40:40], labels[40:]], pa.string()),
    ],
)
def test_a_long_column_keeps_the_labels_that_its_sample_lacks(column, monkeypatch):
    monkeypatch.setattr(sizes, "MANY_LABELS", 10)
    values = np.random.default_rng(0).integers(40, size=150)
    f = fit_groups(None, values, column([f"{value:02}" for value in values]))
    distinct, counts = np.unique(values, return_counts=True)
    assert f.keys.tolist() == [f"{value:02}" for value in distinct]
    assert_array_equal(f.nobs, counts)
    assert_allclose(f.intercept, distinct, rtol=1e-14)
