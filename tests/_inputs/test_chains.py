"""Chains of methods in a formula mean what they mean in pandas, and keep their gaps."""

import datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxlsq import ols
from tests.planted import lapack

pytestmark = pytest.mark.filterwarnings("error", "ignore:invalid value encountered in cast")
CONTEXT = {
    "pd": pd,
    "datetime": datetime,
    "start": pd.Timestamp("2020-02-01"),
    "scores": pd.Series({"a": 1.0, "b": 5.0, "c": 2.0}),
}


def table():
    random, n = np.random.default_rng(0), 30
    columns = {
        "y": random.normal(size=n),
        "x": random.uniform(1, 9, n),
        "i": random.integers(0, 9, n),
        "p": random.random(n) < 0.5,
        "g": random.choice(list("abc"), n),
        "t": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 90, n), unit="D"),
    }
    return pd.DataFrame(columns, index=random.permutation(n) + 100)


def by_pandas(expression, frame):
    values = eval(expression, {"np": np} | CONTEXT | dict(frame.items()))
    if isinstance(values, pd.Series):
        values = values.reindex(frame.index)
    X = np.asarray(values, float).reshape(len(frame), -1)
    whole = ~np.isnan(X).any(1)
    return lapack(X[whole], frame["y"].to_numpy()[whole])


@pytest.mark.parametrize(
    "expression",
    [
        "x[::-1].cumsum()[::-1]",
        "np.cumsum(x[::-1])[::-1]",
        "x.sort_values().diff()",
        "x.sort_values().rolling(3).mean() * i",
        "x[::-1].values",
        "x.clip(*np.percentile(x, [10, 90]))",
        "x.clip(*x.quantile([0.1, 0.9]))",
        "scores[g].values",
        "scores.loc[g].to_numpy()",
        "t.dt.date > datetime.date(2020, 2, 1)",
        "np.abs(t - start).dt.days",
        "(t - start).astype('timedelta64[s]').astype('int64')",
        "t.dt.as_unit('s').astype('int64') // 86400 - 18000",
    ],
)
def test_a_chain_gives_what_pandas_gives(expression):
    frame = table()
    f = ols(f"y ~ I({expression})", frame, context=CONTEXT)
    assert_allclose(f.params, by_pandas(expression, frame), rtol=1e-8)


def test_a_reversed_sum_stays_within_its_group():
    frame, expression = table(), "x[::-1].cumsum()[::-1]"
    f = ols(f"y ~ I({expression})", frame, by="g")
    assert_allclose(f.params, [by_pandas(expression, rows) for _, rows in frame.groupby("g")])


@pytest.mark.parametrize(
    "expression",
    [
        "x.values.astype(int)",
        "t.values.astype('datetime64[D]').astype(int)",
        "(t - start).astype('timedelta64[s]').astype('int64')",
        "x.sort_values().gt(4)",
        "pd.get_dummies(g, drop_first=True)",
        "x.apply(lambda v: 0 if v < 3 else 1 if v > 7 else 2)",
        "i.apply(lambda v: v % 2 == 0)",
        "p.apply(lambda v: 3 if v else 1)",
        "p.replace({True: 2.5, False: 7})",
    ],
)
def test_a_gap_never_becomes_a_value(expression):
    frame = table()
    gapped = frame.astype({"i": "Int64", "p": "boolean"})
    gapped.loc[105, ["x", "i", "p", "g", "t"]] = None
    f = ols(f"y ~ I({expression})", gapped, context=CONTEXT)
    assert f.nobs == len(frame) - 1
    assert_allclose(f.params, by_pandas(expression, frame.drop(105)), rtol=1e-8)


def test_a_gap_with_a_dummy_of_its_own_is_kept():
    frame = pd.DataFrame({"y": [1, 3, 7, 9, 4], "g": ["a", "a", "b", "b", None]})
    f = ols("y ~ pd.get_dummies(g, drop_first=True, dummy_na=True)", frame, context=CONTEXT)
    assert_allclose(f.params, [2, 6, 2])
