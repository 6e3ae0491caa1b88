"""What a formula means: its gaps, lags, transforms, types, names and size."""

import pickle
import time
import tracemalloc

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from formulaic.transforms import stateful_transform
from numpy.testing import assert_allclose, assert_array_equal

from jaxlsq import Cluster, diagnose, ols
from tests.planted import lapack

pytestmark = pytest.mark.filterwarnings("error")
CONTAINERS = pytest.mark.parametrize("make", [dict, pd.DataFrame, pl.DataFrame, pa.table])
NAN, BIG = np.nan, 2**60


def close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


def by_hand(y, *columns):
    """The parameters and the number of the rows that have no NaN."""
    X, y = np.column_stack(columns).astype(float), np.asarray(y, float)
    whole = ~np.isnan(X).any(1) & ~np.isnan(y)
    return [*lapack(X[whole], y[whole]), whole.sum()]


def found(f):
    return [*f.params, f.nobs]


# Lags and groups

PANEL = {"g": list("abababab"), "y": [1.0, 1, 2, 3, 4, 9, 8, 27]}


@CONTAINERS
@pytest.mark.parametrize(
    "term",
    [
        "lag(y)",
        "lag(y, k=1)",
        "I(y.shift())",
        "I(y - y.diff())",
        "np.r_[np.nan, y.values[:-1]]",
        "earlier(y)",
    ],
)
def test_a_lag_stays_within_its_group(make, term):
    context = {"earlier": lambda y: np.r_[NAN, np.asarray(y)[:-1]]}
    f = ols(f"y ~ {term}", make(PANEL), by="g", context=context)
    close(f.params, [[0, 2], [0, 3]])
    assert_array_equal(f.nobs, [3, 3])
    close(f.residuals(make(PANEL)), [NAN, NAN, 0, 0, 0, 0, 0, 0])
    new = {"y": [5.0, 7, 0, 0]}
    close(f.predict(make(new | {"g": list("baba")})), [NAN, NAN, 15, 14])
    close(f.predict(make(new), groups=list("baba")), [NAN, NAN, 15, 14])
    close(f["b"].predict(make(new)), [NAN, 15, 21, 0])


def test_windows_targets_and_running_sums_stay_within_their_group():
    f = ols("y ~ lag(y)", PANEL, by="g", window=2)
    close(f.coef[:, 0], [NAN] * 4 + [2, 3, 2, 3])
    close(ols("lag(y, -1) ~ y", PANEL, by="g").params, [[0, 2], [0, 3]])
    # 1 + 2 + 4 = 2·4 − 1, and 1 + 3 + 9 = 1.5·9 − 0.5.
    close(ols("I(y.cumsum()) ~ y", PANEL, by="g").params, [[-1, 2], [-0.5, 1.5]])
    close(ols("y ~ center(lag(y))", PANEL, by="g").intercept, [2 * 20 / 6, 3 * 20 / 6])


# Gaps

X = np.array([1.0, 4, 2, NAN, 8, 3, 7, 5])
Z = np.array([2.0, 7, 1, 8, 2, 8, 1, 9])
Y = np.array([3.0, 1, 4, 1, 5, 9, 2, 6])
LAGGED, ABOVE = np.r_[NAN, X[:-1]], np.where(np.isnan(X), NAN, X > 3)
FUNCTIONS = {
    "filled": lambda x: x.fillna(0),
    "step": lambda x: np.where(x > 3, 1.0, 0.0),
    "earlier": lambda x: x.shift(),
}
GAPS = {
    "lag(x)": LAGGED,
    "lag(x, -2)": np.r_[X[2:], NAN, NAN],
    "earlier(x)": LAGGED,
    "center(lag(x))": LAGGED - np.nanmean(LAGGED),
    "center(lag(z))": np.r_[NAN, Z[:-1] - Z[:-1].mean()],
    "lag(center(x))": LAGGED - np.nanmean(X),
    "I(x.diff())": X - LAGGED,
    "I(lag(x) > 3)": np.r_[NAN, ABOVE[:-1]],
    "I(x != 4)": np.where(np.isnan(X), NAN, X != 4),
    "I(~(x > 3))": 1 - ABOVE,
    "I((x > 3).astype(int))": ABOVE,
    "I([v > 3 for v in x])": ABOVE,
    "np.greater(x, 3)": ABOVE,
    "np.where(x > 3, 1, 0)": ABOVE,
    "np.select([x > 3], [1.0])": ABOVE,
    "I(x.between(3.5, 99))": ABOVE,
    "step(x)": ABOVE,
    "I(g == 'high')": ABOVE,
    "I(g.str.startswith('h'))": ABOVE,
    "I(g.isin(['high']))": ABOVE,
    "I(g.map(lambda v: float(v == 'high')))": ABOVE,
    "C(x > 3)": ABOVE,
    "I(x.fillna(0))": np.nan_to_num(X),
    "np.nan_to_num(x)": np.nan_to_num(X),
    "filled(x)": np.nan_to_num(X),
    "I(x.isna())": np.isnan(X),
    "np.where(np.isnan(x), z, x)": np.where(np.isnan(X), Z, X),
    "C(g.fillna('low') == 'high')": X > 3,
}


@pytest.mark.parametrize("term", GAPS)
def test_gaps_are_judged_after_the_transform(term):
    g = [None if np.isnan(x) else "high" if x > 3 else "low" for x in X]
    for make in (pd.DataFrame, pl.DataFrame):
        f = ols(f"y ~ {term}", make({"x": X, "y": Y, "z": Z, "g": g}), context=FUNCTIONS)
        close(found(f), by_hand(Y, GAPS[term]))


# Transforms

LINE = {"x": [1, 2, 3, 4], "y": [2, 4, 6, 8]}
LEARNING = [
    "center(x)",
    "scale(x)",
    "poly(x, 2)",
    "bs(x, df=4)",
    "bs(x, knots=[3])",
    "bs(x, df=4, lower_bound=0, upper_bound=9)",
    "cr(x, df=3)",
    "log(center(x) + 9)",
    "I(x - x.mean())",
    "I(x / np.max(x))",
    "I(x.rank())",
    "zscore(x)",
    "lag(x, -1)",
    "I(x.bfill())",
]


@pytest.mark.parametrize("term", LEARNING)
@pytest.mark.parametrize("option", [{"window": 7}, {"halflife": 3}])
def test_a_window_never_sees_later_rows(term, option):
    context = {"zscore": lambda x: (x - x.mean()) / x.std()}
    with pytest.raises(ValueError, match=r"later rows.*make it a column"):
        ols(f"y ~ {term}", {"x": X, "y": Y}, context=context, **option)


@pytest.mark.parametrize(
    "term",
    [
        "lag(x)",
        "I(x.cumsum())",
        "I(x.rolling(3).mean())",
        "scale(x, center=2, scale=3)",
        "poly(x, 2, raw=True)",
        "bs(x, knots=[0.1], degree=1, lower_bound=-9, upper_bound=9)",
    ],
)
def test_a_window_takes_transforms_that_learn_nothing(term):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), columns=["x", "y"])
    whole, early = (ols(f"y ~ {term}", part, window=12) for part in (frame, frame[:20]))
    assert np.isfinite(early.params[-1]).all()
    close(whole.params[:20], early.params)


@CONTAINERS
@pytest.mark.parametrize(
    "term",
    [
        "I(x - x.mean())",
        "I((x - np.median(x)) / x.std())",
        "I(x / x.iloc[-1])",
        "I(x - np.quantile(x, [0.2, 0.9])[1])",
        "center(`a b`)",
        "I(center(`a b`) + 0 * center(a_b))",
        "center(Q('a b'))",
        "own(x)",
    ],
)
def test_a_transform_keeps_what_it_learnt(make, term):
    @stateful_transform
    def own(x, _state=None):
        return x - _state.setdefault("least", x.min())

    columns = LINE | {"a b": LINE["x"], "a_b": [9, 1, 7, 3]}
    f = ols(f"y ~ {term}", make(columns), context={"own": own})
    close(f.predict(make({name: values[:2] for name, values in columns.items()})), [2, 4])
    close(f.predict(make({name: values[2:] for name, values in columns.items()})), [6, 8])


@pytest.mark.parametrize(
    "term", ["demean(x)", "above_least(x)", "I(x.rank())", "I(x / len(x))", "np.arange(len(x))"]
)
def test_a_function_that_would_learn_again_is_refused_on_other_rows(term):
    context = {"demean": lambda x: x - x.mean(), "above_least": lambda x: x - x.min()}
    frame = pd.DataFrame(LINE)
    f = ols(f"y ~ {term}", frame, context=context)
    close(f.predict(frame), frame.y)
    with pytest.raises(ValueError, match=r"depends on the other rows.*center"):
        f.predict(frame[2:])


def test_a_function_that_works_in_place_leaves_the_frame_alone():
    def doubled(x):
        x *= 2
        return x

    frame = pd.DataFrame(LINE, dtype=float)
    close(ols("y ~ doubled(x)", frame, context={"doubled": doubled}).params, [0, 1])
    assert_array_equal(frame.x, LINE["x"])


# Types


@pytest.mark.parametrize(
    "make", [dict, pl.DataFrame, pa.table, lambda c: pd.DataFrame(c, dtype="Int64")]
)
def test_large_integers_stay_exact_beside_a_null(make):
    frame = make({"i": [BIG + 1, BIG + 1, BIG + 2, BIG + 2, None], "y": [1, 3, 6, 8, 0]})
    for term in (
        "C(i)",
        f"I(i - {BIG + 1})",
        f"I(i == {BIG + 2})",
        "I(1 - i % 2)",
        "I(i - i.min())",
    ):
        f = ols(f"y ~ {term}", frame)
        close(f.params, [2, 5])
        close(f.predict(make({"i": [BIG + 2, None, BIG + 1]})), [7, NAN, 2])
    close(ols("y ~ center(i)", frame).params, [4.5, 5])
    assert ols("y ~ 1", frame, by="i").keys.tolist() == [BIG + 1, BIG + 2]
    with pytest.warns(RuntimeWarning) as caught:
        ols("y ~ i", frame)
    assert "float64 loses their differences" in str(caught[0].message)


@pytest.mark.parametrize(
    "term",
    ["I(t**2)", "I(t * t)", "np.square(t)", "I(t.pow(2))", "square(t)", "square(t.values)", "t:u"],
)
@pytest.mark.parametrize(
    ("dtype", "scale"), [("i8", 1.7e18), ("u8", 4e18), ("i4", 1e8), ("u1", 60)]
)
def test_integers_never_wrap(term, dtype, scale):
    t = (scale * np.array([1, 1.5, 2, 3.5])).astype(dtype)
    frame = {"t": t, "u": t, "y": 1 + 2 * (t / scale) ** 2}
    f = ols(f"y ~ {term}", frame, context={"square": lambda t: t * t})
    close(f.params * [1, scale**2], [1, 2])
    close(ols("y ~ I(u - t - 1) - 1", frame).params, [-frame["y"].mean()])


@pytest.mark.parametrize(
    "dtype", [pd.SparseDtype(float, 0), pd.SparseDtype(int), object, "Float64"]
)
def test_numbers_stay_numbers_in_any_storage(dtype):
    frame = pd.DataFrame({"x": pd.Series([0, 1, 2, 3]).astype(dtype), "y": [1, 3, 5, 7]})
    close(ols("y ~ x", frame).params, [1, 2])
    close(ols("y ~ I(2 * x)", frame).params, [1, 1])


@pytest.mark.parametrize(
    "make", [dict, pl.DataFrame, pa.table, lambda c: pd.DataFrame(c).astype({"g": "category"})]
)
def test_text_behaves_as_in_pandas(make):
    frame = make({"g": ["a", "bb", "ccc", "a", None], "y": [1, 3, 5, 1, 9]})
    scores = {"a": 0, "bb": 1, "ccc": 2}
    for table in (scores, pd.Series(scores)):
        close(ols("y ~ I(g.map(scores))", frame, context={"scores": table}).params, [1, 2])
    close(ols("y ~ I(g.str.len())", frame).params, [-1, 2])


@CONTAINERS
@pytest.mark.parametrize("last", [False, None])
def test_booleans_behave_as_in_pandas(make, last):
    p, q = [False, True, False, True, last], [False, False, True, True, False]
    frame = make({"p": p, "q": q, "y": [1, 3, 3, 3, 1]})
    for term in ("I(p + q)", "I(p | q)", "I(~(~p & ~q))"):
        close(found(ols(f"y ~ {term}", frame)), [1, 2, 4 if last is None else 5])


@CONTAINERS
def test_text_that_looks_like_numbers_gets_a_warning(make):
    frame = make({"x": ["1.5", "2", "1,000", "n/a"] * 2, "y": list(Y)})
    with pytest.warns(RuntimeWarning, match=r"looks like numbers.*C\(x\)") as caught:
        ols("y ~ x", frame)
    assert caught[0].filename == __file__
    assert len(ols("y ~ C(x)", frame).params) == 4


# Names

CORNERS = np.array([[0, 0, 1], [1, 0, 3], [0, 1, 4], [1, 1, 6]])
NAMES = [
    "1",
    "0",
    "yield",
    "µg",
    "a b",
    "a-b",
    ".",
    "~",
    "it's",
    'a"b',
    "a\\",
    "in",
    "C",
    "np",
    "é²",
    "",
]


def test_the_dot_takes_columns_that_are_named_by_numbers():
    frame = pd.DataFrame(CORNERS, columns=[0, 1, "y"])
    f = ols("y ~ .", frame)
    assert f.param_names == ("Intercept", "0", "1")
    close(f.params, [1, 2, 3])
    close(f.predict(frame.iloc[3]), [6])
    close(ols("`1` ~ .", frame).params, [-1 / 3, -2 / 3, 1 / 3])


@pytest.mark.parametrize("name", NAMES)
def test_any_name_works_in_backticks(name):
    frame = {name: np.exp(CORNERS[:, 0]), "g": list("aabb"), "y": CORNERS[:, 2]}
    f = ols(f"y ~ np.log(`{name}`) + C(g)", frame)
    close([*f.params, *f.predict(frame)], [1, 2, 3, 1, 3, 4, 6])
    slope = 2 / (np.e - 1)
    for formula in (f"y ~ `{name}` + g", "y ~ ."):
        close(ols(formula, frame).params, [1 - slope, slope, 3])
    close(ols(f"log(`{name}`) ~ .", frame).params, [-0.5, -1.5, 0.5])


def test_a_column_hides_no_function_and_no_term():
    a, b, y = CORNERS.T
    frame = {"y": y, "a": a, "b": b, "scale": a, "Sum": a, "contr": a, "µg": np.exp(a), "log": a}
    for term in ("scale(scale, False, False)", "log(µg)", "I(log)"):
        close(ols(f"y ~ {term} + C(b)", frame).params, [1, 2, 3])
    for contrast in ("Sum", "contr.sum"):
        close(ols(f"y ~ a + C(b, {contrast})", frame).params, [2.5, 2, -1.5])
    for name, term, column in [("a:b", "a:b", a * b), ("I(a)", "I(a)", a), ("Intercept", "a", a)]:
        f = ols(f"y ~ `{name}` + {term}", frame | {name: b})
        close(found(f), by_hand(y, b, column))
        assert f.param_names == ("Intercept", f"`{name}`", term)


def test_only_a_repeated_name_that_is_used_is_refused():
    names, columns = ["a", "b", "y", "z", "z"], [*CORNERS.T, Z[:4], Z[4:]]
    frames = pd.DataFrame(np.transpose(columns), columns=names), pa.table(columns, names=names)
    for frame in frames:
        f = ols("y ~ a + b", frame)
        close([*f.params, *f.predict(frame)], [1, 2, 3, 1, 3, 4, 6])
        with pytest.raises(ValueError, match="2 columns named 'z'"):
            ols("y ~ a + z", frame)


@pytest.mark.parametrize("terms", ["x + x**2", "x^2", "x*x", "x + x:x", "I(x^2)"])
def test_a_power_that_would_vanish_is_refused(terms):
    with pytest.raises(ValueError, match=r"I\(x\*\*2\)"):
        ols(f"y ~ {terms}", LINE)


def test_powers_of_sums_and_of_ten():
    frame = dict(zip("abcy", np.random.default_rng(0).normal(size=(4, 20)), strict=True))
    assert ols("y ~ (a + b + c)**2", frame).feature_names == ("a", "b", "c", "a:b", "a:c", "b:c")
    assert len(ols("y ~ (a + b + c)^1000", frame).coef) == 7
    close(ols("y ~ exp10(x)", {"x": [0, 1, 2], "y": [1, 10, 100]}).params, [0, 1])
    with pytest.warns(RuntimeWarning, match=r"no such term.*I\(\.\.\. - b\)"):
        ols("y ~ a - b", frame)
    assert ols("y ~ . - b - y", frame).feature_names == ("a", "c")


# The index


def test_a_series_in_the_context_shares_the_index_of_the_frame():
    frame = pd.DataFrame({"x": [1, 2, 3, 4], "y": [4, 6, 6, 4]}, index=[3, 2, 1, 0])
    s = pd.Series([4, 3, 2, 1], frame.index)
    context = {"s": s, "product": lambda a, b: a * b, "resorted": lambda a: a.sort_index()}
    for term in ("I(x*s)", "x:s", "np.multiply(x, s)", "product(x, s)", "resorted(x*s)"):
        close(ols(f"y ~ {term}", frame, context=context).params, [0, 1])
    for term in ("I(x*s)", "x:s", "log(s)"):
        with pytest.raises(ValueError, match="indexes of frame and"):
            ols(f"y ~ {term}", frame, context={"s": s.sort_index()})
    with pytest.raises(ValueError, match=r"indexes of column 'x' and column 'y'"):
        ols("y ~ x", {"x": frame.x, "y": frame.y.sort_index()})


def test_levels_of_the_index_serve_as_columns():
    frame = pd.DataFrame(PANEL | {"t": [0, 0, 1, 1, 2, 2, 4, 4], "firm": list("ppqqrrss")})
    indexed = frame.set_index(["g", "t", "firm"])
    close(found(ols("y ~ t + g", indexed)), by_hand(frame.y, frame.t, frame.g == "b"))
    f = ols("y ~ lag(y)", indexed, by="g")
    close(f.predict(indexed), [NAN, NAN, *PANEL["y"][2:]])
    assert_array_equal(
        ols("y ~ 1", indexed, by="g", time="t", window=2).nobs, [1, 1, 2, 2, 2, 2, 1, 1]
    )
    sums = (frame.y - frame.y.mean()).groupby(frame.firm).sum()
    stderr = ols("y ~ .", indexed, cov=Cluster("firm", correction=False)).stderr
    close(stderr, [np.sqrt(sums @ sums) / 8])


def test_predict_checks_the_index_of_its_groups():
    frame = pd.DataFrame(PANEL | {"x": Z})
    f = ols("y ~ x", frame, by="g")
    for method in (f.predict, f.residuals, f.predict_interval):
        with pytest.raises(ValueError, match="indexes of X and groups"):
            method(frame, groups=frame.g[::-1])


# Size


@pytest.mark.parametrize(
    "terms",
    [
        "bs(x0, df=10000)",
        "cr(x0, 10000)",
        "poly(x0, 10**6)",
        "log(poly(x0, degree=5000, raw=True))",
        "hashed(x0, levels=10**7)",
        "({all})**3",
        "({all})**40",
        ".^3",
        "({all}):({all}):({all})",
        "*".join(f"x{j}" for j in range(40)),
    ],
)
def test_an_absurd_formula_is_refused_before_it_is_built(terms):
    x, names = np.linspace(1, 2, 100_000), [f"x{j}" for j in range(40)]
    frame, start = dict.fromkeys([*names, "y"], x), time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="raise max_columns"):
            ols("y ~ " + terms.format(all=" + ".join(names)), frame)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    assert time.process_time() - start < 1


# What a fit keeps


def test_equal_fits_have_equal_structure():
    def structure(formula, **changed):
        frame = {"x": Z, "y": Y, "g": PANEL["g"]} | changed
        return jax.tree.structure(ols(formula, frame, context={"knots": np.array([5.0])}))

    formula = "y ~ bs(x, knots=knots, degree=1) + g"
    assert structure(formula) == structure(formula) == structure(formula, y=-Y)
    assert hash(structure(formula)) == hash(structure(formula))
    assert structure(formula) != structure(formula, x=Z + 1)
    f = ols("y ~ center(x)", LINE)
    assert jax.tree.structure(pickle.loads(pickle.dumps(f))) == jax.tree.structure(f)


def test_a_fit_keeps_copies_of_only_the_context_that_it_uses():
    shift = np.array([1.0])
    f = ols("y ~ I(x + shift)", LINE, context={"shift": shift, "unused": lambda: 0, "pd": pd})
    shift += 5
    close(pickle.loads(pickle.dumps(f)).predict(LINE), LINE["y"])


def test_a_lagged_fit_can_be_diagnosed():
    leverage = diagnose(ols("y ~ lag(x)", frame := {"x": X, "y": Y}), frame).leverage
    close(np.nansum(leverage), 2)


@pytest.mark.parametrize("formula", ["y ~ a", "y ~ a | g"])
def test_an_option_that_ols_would_ignore_is_refused(formula):
    frame = dict.fromkeys("yag", (1, 2, 4))
    with pytest.raises(TypeError, match=r"ols takes no option 'groups'; .* by"):
        ols(formula, frame, groups=[0, 0, 1])
