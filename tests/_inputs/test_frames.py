"""Frames in and out, formulas, and summaries."""

import datetime
import decimal
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from jaxlsq import Cluster, fit, ols
from jaxlsq._inputs.conversion import as_array

N = 30
RNG = np.random.default_rng(0)
DATA = {name: RNG.uniform(1, 3, N).tolist() for name in ("a", "b", "c", "y", "z", "w")}
DATA |= {"g": ["p", "q", "r"] * 10, "firm": [i // 3 for i in range(N)]}
FRAME = pd.DataFrame(DATA)
LIBRARIES = pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])


def pick(make, *names, **changed):
    return make({name: (DATA | changed)[name] for name in names or DATA})


def holed(name, *rows):
    return [None if i in rows else value for i, value in enumerate(DATA[name])]


@LIBRARIES
def test_names_are_kept_and_matched(make):
    f = fit(pick(make, "a", "b", "c"), pick(make, "y", "z"))
    expected = smf.ols("z ~ a + b + c", FRAME).fit()
    assert f.param_names == tuple(expected.params.index)
    assert_allclose(f["z"].pvalues, expected.pvalues, 1e-9)
    assert f[1].target_names == f[["z"]].target_names == ("z",)
    assert_allclose(f.predict(pick(make, "g", "c", "b", "a"))[:, 1], expected.fittedvalues)
    assert_allclose(f.residuals(pick(make), pick(make, "z", "y"))[:, 1], expected.resid)
    table = f.to_frame()
    assert type(table) is type(pick(make))
    assert list(np.asarray(table["target"])) == ["y"] * 4 + ["z"] * 4
    assert list(np.asarray(table["term"])) == list(f.param_names) * 2
    assert_allclose(np.asarray(table["upper"])[4:], expected.conf_int()[1], 1e-9)
    with pytest.raises(ValueError, match=r"lacks.*'b'"):
        f.predict(pick(make, "a", "c"))
    with pytest.raises(KeyError, match="y, z"):
        f["x"]


@LIBRARIES
def test_column_types(make):
    day = datetime.date(1970, 1, 3)
    columns = {
        "integer": [1, None],
        "flag": [True, None],
        "money": [decimal.Decimal("1.25"), None],
        "date": [day, None],
        "time": [datetime.datetime(1970, 1, 1, 1, tzinfo=datetime.UTC), None],
        "span": [datetime.timedelta(minutes=2), None],
    }
    expected = [[1, 1, 1.25, 2 * 86400, 3600, 120], [np.nan] * 6]
    assert_array_equal(as_array("X", make(columns)), expected)
    if make is pd.DataFrame:
        assert_array_equal(as_array("X", make(columns).convert_dtypes()), expected)
        assert_array_equal(
            as_array("X", pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype)), expected
        )
    with pytest.raises(TypeError, match=r"column 'g' of X holds text"):
        fit(pick(make, "a", "g"), DATA["y"])


def test_pandas_arguments_must_share_their_index():
    X, backwards = FRAME[["a", "b", "c"]], FRAME[::-1]
    with pytest.raises(ValueError, match="indexes of X and y"):
        fit(X, backwards.y)
    with pytest.raises(ValueError, match="indexes of X and groups"):
        fit(X, FRAME.y, cov=Cluster(backwards.firm))
    with pytest.raises(ValueError, match="indexes of frame and weights"):
        ols("y ~ a", FRAME, weights=backwards.w)


def test_importing_loads_no_optional_library():
    code = "import sys, jaxlsq; print(*sorted(sys.modules))"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"narwhals", "pandas", "formulaic", "matplotlib"} & set(loaded.stdout.split())


@LIBRARIES
@pytest.mark.parametrize(
    "formula", ["y ~ a + C(g)", "np.log(y) ~ a * b", "y ~ a:g", "y ~ C(g, Sum) + I(a**2)"]
)
def test_formulas_agree_with_statsmodels(make, formula):
    f, expected = ols(formula, pick(make)), smf.ols(formula, FRAME).fit()
    assert_allclose(np.sort(f.pvalues), np.sort(expected.pvalues), 1e-9)
    new = {"a": [0.5, 4.0], "b": [1.0, 2.0], "g": ["r", "r"]}
    limits = expected.get_prediction(pd.DataFrame(new)).conf_int(obs=True)
    assert_allclose(pickle.loads(pickle.dumps(f)).predict_interval(make(new)), limits, 1e-9)
    assert_allclose(f.residuals(pick(make)), expected.resid, 1e-9)


def test_a_term_is_tested_as_a_whole():
    f = ols("y ~ a + g", FRAME)
    _, p, df = smf.ols("y ~ a + g", FRAME).fit().compare_f_test(smf.ols("y ~ a", FRAME).fit())
    assert_allclose([f.test("g").pvalue, f.test("g").df_num], [p, df], 1e-9)


def test_weights_and_clusters_by_name_stay_out_of_the_dot():
    frame = FRAME[["y", "a", "b", "c", "w", "firm"]]
    f = ols("y ~ . - 1", frame, weights="w", cov=Cluster("firm"))
    model = smf.wls("y ~ a + b + c - 1", frame, weights=frame.w)
    assert f.param_names == ("a", "b", "c")
    assert_allclose(f.stderr, model.fit(cov_type="cluster", cov_kwds={"groups": frame.firm}).bse)


@LIBRARIES
def test_each_target_keeps_its_own_gaps(make):
    changed = {"y": holed("y", 0, 1), "z": holed("z", 2), "g": holed("g", 3)}
    f = ols("y + z ~ a + C(g)", pick(make, **changed))
    assert_array_equal(f.nobs, [N - 3, N - 2])
    for name in "yz":
        expected = smf.ols(f"{name} ~ a + C(g)", pick(pd.DataFrame, **changed)).fit()
        assert_allclose(f[name].stderr, expected.bse[list(f.param_names)], 1e-9)
    assert "3 of 30 rows were dropped" in str(f["y"].summary())


@LIBRARIES
def test_a_missing_or_new_level_is_not_the_reference_level(make):
    f = ols("y ~ a + C(g)", pick(make))
    with pytest.warns(RuntimeWarning, match="never saw.*'s'") as caught:
        found = f.predict(make({"a": [1.0] * 3, "g": ["p", None, "s"]}))
    assert caught[0].filename == __file__
    assert_array_equal(np.isnan(found), [False, True, True])
    with pytest.raises(ValueError, match=r"outside its levels.*'r'"):
        ols("y ~ C(g, levels=['p', 'q'])", pick(make))


def test_a_level_without_rows_gets_no_column_and_order_is_kept():
    g = pd.Categorical(["s", *DATA["g"][1:]], ["s", "r", "unused", "q", "p"])
    f = ols("y ~ a + g", FRAME.assign(g=g, y=holed("y", 0)))
    assert f.feature_names == ("a", "g[T.q]", "g[T.p]")


@pytest.mark.parametrize("terms", ["bs(a, df=3)", "poly(a, 3)", "scale(a) + I(b > 2) + c"])
def test_transforms_learn_from_whole_rows_and_keep_gaps(terms):
    frame = pick(pd.DataFrame, a=holed("a", 4), b=holed("b", 4))
    f, whole = ols(f"y ~ {terms}", frame), ols(f"y ~ {terms}", frame.dropna())
    assert_allclose(f.params, whole.params)
    assert_allclose(f.predict(frame[:6]), np.insert(whole.predict(frame.dropna())[:5], 4, np.nan))


def test_a_comparison_keeps_its_gap_and_integers_do_not_wrap():
    big = (np.array(DATA["a"]) * 1e7).astype(int)
    frame = pick(pl.DataFrame, a=big, b=holed("b", 7))
    f = ols("y ~ I(a**3) + I(b > 2) + half(c)", frame, context={"half": lambda x: x / 2})
    X = np.column_stack([big**3.0, FRAME.b > 2, FRAME.c / 2])
    assert_allclose(f.params, fit(np.delete(X, 7, 0), FRAME.y.drop(7)).params, 1e-9)


@pytest.mark.parametrize(
    ("formula", "options", "words"),
    [
        ("y ~ a + C(firm):g", {"max_columns": 20}, r"C\(firm\):g would expand to 30"),
        ("y ~ nothing", {}, "no column 'nothing'"),
        ("y ~ log(nothing)", {}, "nothing"),
        ("g ~ a", {}, "target g"),
        ("y ~ (a", {}, "parse"),
        ("y ~ (a | g)", {}, "parse"),
        ("y ~ a | g | firm", {}, "one '.', before its fixed effects"),
        ("a + b", {}, "targets"),
        ("y ~ a", {"intercept": False}, "- 1"),
    ],
)
def test_a_bad_formula_is_named(formula, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        ols(formula, FRAME, **options)


def test_identifiers_are_refused_by_default():
    frame = pl.DataFrame({"y": np.ones(50_000), "id": np.arange(50_000).astype(str)})
    with pytest.raises(ValueError, match="term id would expand to 50000"):
        ols("y ~ id", frame)


def test_a_summary_shows_the_statistics():
    text, expected = (
        str(ols("y ~ a + b + c", FRAME).summary()),
        smf.ols("y ~ a + b + c", FRAME).fit(),
    )
    shown = next(line for line in text.splitlines() if line.startswith("b ")).split()[1:7]
    columns = (
        expected.params,
        expected.bse,
        *expected.conf_int().T.to_numpy(),
        expected.tvalues,
        expected.pvalues,
    )
    assert_allclose(np.array(shown, float), np.array(columns)[:, 2], atol=5e-3)
    assert f"R-squared: {expected.rsquared:.4f}, adjusted: {expected.rsquared_adj:.4f}" in text
    assert "on 3 and 26 degrees of freedom" in text


def test_names_stay_text_in_html():
    X = FRAME[["a", "b", "c"]].set_axis(["<script>", "$a$", "&"], axis=1)
    for y in (FRAME.y.rename("<b>"), FRAME[["y", "z"]].set_axis(["<b>", "z"], axis=1)):
        page = fit(X, y).summary()._repr_html_()
        assert "&lt;script&gt;" in page
        assert not any(markup in page for markup in ("<script>", "<b>", "$a$"))
    assert "2 OK" in page


def test_500_genes_against_tissue(reference):
    frame = pd.read_csv(reference / "real" / "tissue_gene_expression.csv")
    genes = frame.filter(like="x.")
    table = ols("~ y", frame, targets=genes.columns).test("y").to_frame()
    expected = stats.f_oneway(*(rows for _, rows in genes.groupby(frame.y)))
    assert list(table.target) == list(genes.columns)
    assert_allclose(table.statistic, expected.statistic, 1e-9)
    assert_allclose(table.adjusted_pvalue, stats.false_discovery_control(expected.pvalue), 1e-9)
