"""Tables and plots of several fits."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from matplotlib import pyplot
from numpy.testing import assert_allclose

import jaxlsq

pytestmark = pytest.mark.filterwarnings("error", "ignore::jaxlsq.FitWarning")

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(30, 3)), columns=["a", "b", "y"])
FRAME = FRAME.assign(y=FRAME.y + 2 * FRAME.a, g=np.resize(list("pqr"), 30))
FITS = [jaxlsq.ols("y ~ a", FRAME), jaxlsq.ols("y ~ b + a + g", FRAME, cov="HC1")]
MODELS = [
    smf.ols("y ~ a", FRAME).fit(),
    smf.ols("y ~ b + a + g", FRAME).fit(cov_type="HC1", use_t=True),
]


def test_parameters_are_matched_by_name():
    table = jaxlsq.table(FITS, keep=["b", "a"])
    short, long = MODELS
    assert long.pvalues["b"] > 0.05 and long.pvalues["a"] < 0.001
    assert table.headings == [["", "(1)", "(2)"], ["Target", "y", "y"]]
    assert table.estimates == [
        ["b", "", f"{long.params['b']:#.4g}"],
        ["", "", f"({long.bse['b']:#.4g})"],
        ["a", f"{short.params['a']:#.4g}***", f"{long.params['a']:#.4g}***"],
        ["", f"({short.bse['a']:#.4g})", f"({long.bse['a']:#.4g})"],
    ]
    assert table.statistics == [
        ["Rows", "30", "30"],
        ["R-squared", *(f"{model.rsquared:.4f}" for model in MODELS)],
        ["Covariance", "classical", "HC1"],
    ]
    assert [row[0] for row in jaxlsq.table(FITS, "g").estimates[::2]] == ["g[T.q]", "g[T.r]"]
    assert [row[0] for row in jaxlsq.table(FITS).estimates[:6:2]] == ["Intercept", "a", "b"]


def test_a_batch_has_a_column_for_each_problem_and_target():
    groups = jaxlsq.ols("y ~ a", FRAME, by="g")
    targets = jaxlsq.fit(FRAME[["a"]], FRAME[["y", "b"]].to_numpy())
    table = jaxlsq.table({"by": groups, "all": targets}, "a", digits=6)
    assert table.headings[0][1:] == ["by p", "by q", "by r", "all y0", "all y1"]
    assert table.headings[1][1:] == ["y", "y", "y", "y0", "y1"]
    assert table.estimates[0][4] == f"{MODELS[0].params['a']:#.6g}***"


def test_what_a_fit_lacks_is_left_out_or_noted():
    X, y = FRAME[["a"]], FRAME.y
    fits = {
        "ridge": jaxlsq.fit(X, y, ridge=1.0),
        "bare": jaxlsq.fit(X, y, cov=None, intercept=False),
        "twice": jaxlsq.fit(X.assign(twice=2 * X.a), y),
        "empty": jaxlsq.fit(X, y * np.nan),
    }
    table = jaxlsq.table(fits, "a")
    assert "*" not in "".join(table.estimates[0])
    assert table.estimates[0][3:] == ["NaN", "NaN"]
    assert [bool(cell) for cell in table.estimates[1][1:]] == [True, False, False, False]
    for phrase in "(uncentred)", "estimates of ridge", "twice is RANK_DEFICIENT", "TOO_FEW_ROWS":
        assert phrase in repr(table)


def test_absorbed_terms_add_the_within_r2():
    within = FRAME[["a", "y"]] - FRAME.groupby("g")[["a", "y"]].transform("mean")
    f, dummies = jaxlsq.ols("y ~ a | g", FRAME), smf.ols("y ~ a + g", FRAME).fit()
    assert jaxlsq.table([FITS[0], f]).statistics[1:3] == [
        ["R-squared", f"{MODELS[0].rsquared:.4f}", f"{dummies.rsquared:.4f}"],
        ["Within R-squared", "", f"{1 - dummies.ssr / (within.y**2).sum():.4f}"],
    ]


def test_names_are_escaped():
    X = pd.DataFrame({r"[a_1] & 5% \input{x}": 1e9 * FRAME.a, "<b>$": FRAME.b})
    fits = {"<i>#~^": jaxlsq.fit(X, FRAME.y.rename("<u>")), "<s>_": jaxlsq.fit(X, FRAME.y, ridge=1)}
    table = jaxlsq.table(fits)
    html, latex = table._repr_html_(), table.to_latex()
    for tag in "bius":
        assert f"<{tag}>" not in html and f"&lt;{tag}&gt;" in html
    assert r"{[}a\_1{]} \& 5\% \textbackslash{}input\{x\} & $" in latex
    assert r"\textless{}i\textgreater{}\#\textasciitilde{}\textasciicircum{}" in latex
    assert r"estimates of \textless{}s\textgreater{}\_," in latex
    assert r"\times 10^{-9}{}^{***}$" in latex
    assert {line.count(" & ") for line in latex.splitlines()} == {0, 2}


def test_files_and_pickles():
    table = jaxlsq.table(FITS)
    jaxlsq.save(file := io.BytesIO(), table)
    assert jaxlsq.load(io.BytesIO(file.getvalue())) == pickle.loads(pickle.dumps(table)) == table


@pytest.mark.parametrize("show", [jaxlsq.table, jaxlsq.plot.coefficients])
def test_mistakes_are_named(show):
    for arguments, message in [
        (([],), "no fits"),
        ((FRAME,), "list or dict of fits"),
        (([FITS[0], MODELS[0]],), "result of fit or ols"),
        ((FITS, "d"), "no fit has a parameter or term 'd'"),
        ((FITS * 30,), "60 fits are too many"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            show(*arguments)


def test_the_plot_matches_parameters_by_name():
    pyplot.switch_backend("Agg")
    ax = jaxlsq.plot.coefficients({"_short": FITS[0], "long": FITS[1]}, level=0.9)
    pyplot.close(ax.figure)
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert names == ["a", "b", "g[T.q]", "g[T.r]"]
    assert [text.get_text() for text in ax.get_legend().texts] == ["_short", "long"]
    for model, marks, bars in zip(MODELS, ax.lines[:2], ax.collections, strict=True):
        assert_allclose(marks.get_xdata(), model.params.reindex(names))
        assert_allclose(bars.get_segments()[0][:, 0], model.conf_int(0.1).loc["a"])


def test_the_plot_leaves_out_what_the_data_do_not_determine():
    a, b, y = np.random.default_rng(0).normal(size=(3, 30))
    with pytest.warns(jaxlsq.FitWarning):
        f = jaxlsq.fit(np.column_stack([a, a, b]), y)
    points = np.concatenate([line.get_xdata() for line in jaxlsq.plot.coefficients(f).lines])
    slope = np.linalg.lstsq(np.column_stack([b, a, np.ones(30)]), y)[0][0]
    np.testing.assert_allclose(points[np.isfinite(points) & (points != 0)], [slope])
