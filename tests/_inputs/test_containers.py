"""The same table gives the same fit and predictions, whatever holds it."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxlsq import Cluster, ols

N, START = 60, np.datetime64("2021-06-01T00:00:00")
ROLES = "number", "count", "flag", "text", "identifier", "time", "target", "cluster"
AWKWARD = [
    "0",
    "1",
    "C",
    "I",
    "np",
    "log",
    "class",
    "µg",
    "a b",
    "a_b",
    "a:b",
    "x.y",
    "~",
    "'",
    "\\",
]
NAMES = st.lists(
    st.sampled_from(AWKWARD)
    | st.text(
        st.characters(min_codepoint=32, max_codepoint=0x2FF, exclude_characters="`"),
        min_size=1,
        max_size=4,
    ),
    min_size=len(ROLES),
    max_size=len(ROLES),
    unique=True,
)
FORMULA = (
    "{target} ~ center({number}) + I({count}**2) + I(~{flag}) + {text} + C({identifier})"
    " + I(lag({number}) > 0) + poly({time}, 2)"
)


def nullable(table):
    types = {
        pa.int64(): "Int64",
        pa.bool_(): "boolean",
        pa.float64(): "Float64",
        pa.string(): "string",
    }
    return table.to_pandas(
        types_mapper={k: pd.api.types.pandas_dtype(v) for k, v in types.items()}.get
    )


def plain(table):
    return table.to_pandas(integer_object_nulls=True)


def sparse(table):
    frame = plain(table)
    return frame.astype({name: "Sparse[float]" for name in frame if frame[name].dtype == float})


def shuffled(table):
    return plain(table).set_axis(np.random.default_rng(0).permutation(len(table)))


CONTAINERS = [
    plain,
    nullable,
    sparse,
    shuffled,
    lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    lambda table: pl.DataFrame({name: pl.Series(table[name]) for name in table.column_names}),
    lambda table: table,
    pa.Table.to_pydict,
]


def draw(rng):
    """The columns by role, and which of their rows are null."""
    columns = {
        "number": rng.normal(size=N),
        "count": rng.integers(1, 10, N) * 10**9,
        "flag": rng.permutation(N) % 2 == 0,
        "text": np.array(["p", "q", "r"])[rng.permutation(N) % 3],
        "identifier": 2**60 + rng.permutation(N) % 2,
        "time": START + rng.integers(0, 10**7, N).astype("m8[s]"),
        "target": rng.normal(size=N),
        "cluster": np.array(list("abcdefgh"))[np.arange(N) % 8],
    }
    nulls = {role: rng.random(N) < 0.03 for role in ROLES}
    return columns, nulls | {"cluster": nulls["target"]}


def design(columns, nulls):
    """Columns with the span of the formula's, the first two of them the same but for a shift."""
    days = (columns["time"] - START) / np.timedelta64(100, "D")
    earlier = np.where(nulls["number"], np.nan, columns["number"] > 0)
    parts = [columns["number"], (columns["count"] / 1e9) ** 2, columns["flag"], days, days**2]
    parts += [columns["text"] == "q", columns["text"] == "r", columns["identifier"] % 2]
    A = np.column_stack([*parts, np.r_[np.nan, earlier[:-1]], np.ones(N)])
    A[np.any([nulls[role] for role in ROLES[:6]], 0)] = np.nan
    return A


@pytest.mark.filterwarnings("error")
@settings(max_examples=12)
@given(
    st.integers(0, 2**32),
    NAMES,
    st.permutations(["s", "ms", "us", "ns"]),
    st.sampled_from([None, "UTC", "America/Lima"]),
)
def test_every_container_gives_the_fit_of_the_table(seed, names, units, zone):
    rng, name = np.random.default_rng(seed), dict(zip(ROLES, names, strict=True))
    (columns, nulls), (new, new_nulls) = draw(rng), draw(rng)

    def table(columns, nulls, unit):
        arrays = {role: pa.array(columns[role], mask=nulls[role]) for role in ROLES}
        arrays["time"] = arrays["time"].cast(pa.timestamp(unit, zone))
        return pa.table({name[role]: array for role, array in arrays.items()})

    A = design(columns, nulls)
    whole = ~np.isnan(A).any(1) & ~nulls["target"]
    inverse, y = np.linalg.pinv(A[whole]), columns["target"][whole]
    coef = inverse @ y
    sums = pd.Series(inverse[0] * (y - A[whole] @ coef)).groupby(columns["cluster"][whole]).sum()
    expected = [whole.sum(), coef[0], coef[1], np.linalg.norm(sums)]

    formula = FORMULA.format(**{role: f"`{own}`" for role, own in name.items()})
    cov = Cluster(name["cluster"], correction=False)
    for make, other in zip(CONTAINERS, rng.permutation(CONTAINERS), strict=True):
        f = ols(formula, make(table(columns, nulls, units[0])), cov=cov)
        assert_allclose([f.nobs, f.coef[0], f.coef[1] * 1e18, f.stderr[1]], expected, 1e-8)
        predicted = f.predict(other(table(new, new_nulls, units[1])))
        assert_allclose(predicted, design(new, new_nulls) @ coef, 1e-8, 1e-10)
