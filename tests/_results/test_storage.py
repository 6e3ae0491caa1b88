"""Files, pickles and copies of results, and those that earlier formats left."""

import copy
import datetime
import decimal
import enum
import io
import json
import os
import pathlib
import pickle
import pickletools
import subprocess
import sys
import uuid
import zipfile
import zoneinfo

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from statsmodels.stats.diagnostic import het_breuschpagan

import jaxlsq
from tests._results.format0.make import (
    DAYS,
    FIRM,
    FRAME,
    MAKERS,
    OUTLYING,
    PENALTIES,
    ROWS,
    X,
    Y,
    w,
    y,
)

pytestmark = pytest.mark.filterwarnings("error", "ignore::jaxlsq.FitWarning")

HERE = pathlib.Path(__file__).parent
ONES = sm.add_constant(X)
# Float64 JAX arrays and the estimators have tests of their own.
SAVED = [name for name in MAKERS if name not in ("jax_float64", "estimators")]


def through_file(value, **options):
    jaxlsq.save(file := io.BytesIO(), value)
    file.seek(0)
    return jaxlsq.load(file, **options)


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


def old(name):
    return jaxlsq.load(HERE / "format0" / f"{name}.pickle", allow_pickle=True)


def attributes(value):
    """All that users can read from `value`, down to arrays and plain values."""
    if isinstance(value, list | tuple):
        return {i: attributes(item) for i, item in enumerate(value)} | {"type": type(value)}
    if not type(value).__module__.startswith("jaxlsq") or isinstance(value, enum.Enum):
        return value
    if isinstance(value, jaxlsq.RowSummary):
        return {"repr": repr(value), "fit": attributes((value + value).fit())}
    found = {"type": type(value)}
    for name in dir(value):
        if not name.startswith("_") and name not in ("solved", "about", "rows_given"):
            try:
                item = getattr(value, name)
            except ValueError as error:
                item = str(error)
            if not callable(item):
                found[name] = attributes(item)
    if isinstance(value, Exception):
        found["text"] = str(value)
    if isinstance(value, jaxlsq.Fit):
        found["summary"] = str(value.summary())
    return found


def assert_same(actual, expected, rtol=0.0, skip=(), path=""):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected.keys() - set(skip):
            assert_same(actual[key], expected[key], rtol, skip, f"{path}.{key}")
        return
    assert type(actual) is type(expected), path
    if not hasattr(expected, "dtype"):
        assert actual == expected, path
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
    if isinstance(actual, np.ndarray):
        assert actual.flags.writeable, path
    if expected.dtype.kind == "f":
        assert_allclose(actual, expected, rtol, rtol, err_msg=path)
    else:
        assert_array_equal(actual, expected, path)


def rewritten(data, change):
    """The file `data`, with `change` applied to its manifest."""
    with zipfile.ZipFile(io.BytesIO(data)) as source:
        members = {name: source.read(name) for name in source.namelist()}
    members["jaxlsq.json"] = change(members["jaxlsq.json"].decode())
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return io.BytesIO(file.getvalue())


def as_bytes(value):
    jaxlsq.save(file := io.BytesIO(), value)
    return file.getvalue()


# Round trips


@pytest.mark.parametrize("name", SAVED)
def test_files_pickles_and_copies_keep_every_attribute(name):
    result = MAKERS[name]()
    expected = attributes(result)
    for trip in (through_file, through_pickle, copy.copy, copy.deepcopy):
        assert_same(attributes(trip(result)), expected)


@pytest.mark.parametrize("name", MAKERS)
def test_pickles_name_no_private_module(name):
    result = MAKERS[name]()
    if isinstance(result, Exception):  # Once Dask is imported, tracebacks are pickled too.
        result.__traceback__ = result.__cause__ = result.__context__ = None
    for part in (result, getattr(result, "trace", None)):
        texts = [text for _, text, _ in pickletools.genops(pickle.dumps(part))]
        modules = [text for text in texts if isinstance(text, str)]
        assert not [text for text in modules if text.startswith(("jaxlsq._", "jax._", "formulaic"))]


def test_a_file_is_plain_arrays_and_json(tmp_path):
    fits = {"by firm": MAKERS["groups"](), ("a", 1): MAKERS["fit"]()}
    jaxlsq.save(path := tmp_path / "fits", fits)
    with np.load(path, allow_pickle=False) as archive:
        members = dict(archive)
    assert json.loads(members["jaxlsq.json"])["format"] == 1
    assert_array_equal(members["result.1.solved.coef"], fits["a", 1].coef.T)
    assert list(jaxlsq.load(path)) == list(fits)
    assert path.read_bytes() == as_bytes(fits)


def test_a_deep_copy_shares_no_memory_and_works_while_tracing():
    fit = jaxlsq.fit(X, y)
    assert not np.shares_memory(copy.deepcopy(fit).coef, fit.coef)
    doubled = jax.jit(lambda f: 2 * copy.deepcopy(f).coef)(fit)
    assert_allclose(doubled, 2 * fit.coef, 1e-6)


def test_a_loaded_summary_takes_more_rows():
    first = through_file(jaxlsq.RowSummary.of(X[:10], y[:10], w[:10]))
    fit = (first + jaxlsq.RowSummary.of(X[10:], y[10:], w[10:])).fit()
    reference = sm.WLS(y, ONES, w).fit()
    assert_allclose([*fit.params, fit.log_likelihood], [*reference.params, reference.llf], 1e-12)


@pytest.mark.parametrize("trip", [jaxlsq.save, pickle.dump])
def test_float64_jax_arrays_are_never_narrowed(trip):
    result, file = MAKERS["jax_float64"](), io.BytesIO()
    trip(file, result) if trip is jaxlsq.save else trip(result, file)
    with pytest.warns(RuntimeWarning, match="jax_enable_x64") as caught:
        loaded = jaxlsq.load(io.BytesIO(file.getvalue()), allow_pickle=True)
    assert [warning.filename for warning in caught] == [__file__]
    assert {type(a) for a in (loaded.coef, loaded.stderr)} == {np.ndarray}
    assert_allclose(loaded.stderr, sm.OLS(y, ONES).fit().bse, 1e-12)
    with jax.enable_x64():
        loaded = jaxlsq.load(io.BytesIO(file.getvalue()), allow_pickle=True)
        assert_same(attributes(loaded), attributes(result))


def test_a_traced_result_is_refused():
    with pytest.raises(TypeError, match="return the result from the transformation"):
        jax.jit(as_bytes)(jaxlsq.fit(X, y))


# Labels

PARIS = zoneinfo.ZoneInfo("Europe/Paris")
LABELS = {
    "text": ["", "naïve", 'a "b"\n\x00\ud800'],
    "bytes": [b"\x00", b"a", b"\xff"],
    "floats": [-np.inf, 0.1, 2],
    "long integers": [-(2**70), 3, 2**70],
    "booleans": [False, True, True],
    "dates": [datetime.date(1, 1, 1), datetime.date(2020, 2, 29), datetime.date(9999, 1, 1)],
    "zoned": [datetime.datetime(2020, 10, 25, h, 30, 1, 7, PARIS, fold=1) for h in (1, 2, 3)],
    "times": [datetime.time(h, 5) for h in (1, 2, 3)],
    "durations": [datetime.timedelta(days, 5, 7) for days in (-1, 0, 10**6)],
    "decimals": [decimal.Decimal(text) for text in ("0.10", "0.2", "1e30")],
    "identifiers": [uuid.UUID(int=i) for i in range(3)],
    "tuples": [(1, "a"), (1, "b"), (2, "a")],
    "NumPy's": [np.float32(0.1), np.int8(3), np.uint64(2**63 + 1)],
    "NumPy's dates": [
        np.datetime64("2020"),
        np.datetime64("2021-03-04"),
        np.datetime64(2**61, "ns"),
    ],
    "stamps": list(pd.date_range("2020-03-28 00:00:00.000000001", periods=3, tz="Europe/Paris")),
    "offset stamps": list(pd.date_range("2020-01-01T00:00+05:30", periods=3)),
    "spans": list(pd.to_timedelta([1, 2, 3], "ns")),
    "periods": list(pd.period_range("2020Q1", periods=3, freq="Q-JAN")),
    "intervals": list(pd.interval_range(0.5, 3.5, closed="left")),
}


@pytest.mark.parametrize("kind", LABELS)
def test_keys_keep_their_types(kind):
    labels = np.fromiter(LABELS[kind], object)
    fit = jaxlsq.fit_groups(X, y, {"key": labels[ROWS % 3]})
    loaded = through_file(fit)
    assert [(type(key), str(key)) for key in loaded.keys] == [(type(k), str(k)) for k in fit.keys]
    assert list(loaded.keys) == list(fit.keys)
    groups = {"key": labels[ROWS % 3]}
    assert_array_equal(loaded.predict(X, groups=groups), fit.predict(X, groups=groups))


def test_keys_of_several_columns_with_gaps():
    firm = np.where(ROWS == 9, None, FIRM.astype(object))
    fit = jaxlsq.fit_rolling(X, y, 5, time=DAYS, groups={"firm": firm})
    loaded = through_file(fit)
    assert loaded.keys[9] == (None, DAYS[9])
    assert_array_equal(loaded["cask", DAYS[-1]].coef, fit.coef[-1])
    assert_array_equal(loaded.predict(X, lag=1), fit.predict(X, lag=1))


class Size(enum.IntEnum):
    SMALL, LARGE = range(2)


def test_labels_of_other_classes_are_refused_by_save_but_pickle(tmp_path):
    fit = jaxlsq.fit_groups(X, y, np.array(list(Size), object)[ROWS % 2])
    with pytest.raises(TypeError, match=r"keys.*Size.*pickle"):
        jaxlsq.save(tmp_path / "fit", fit)
    assert not list(tmp_path.iterdir())
    assert through_pickle(fit).keys[1] is Size.LARGE


# Formulas

TABLE = FRAME.assign(
    band=pd.cut(FRAME.a, 3),
    grade=pd.Categorical(FIRM, ["cask", "unused", "acme", "bolt"], ordered=True),
    day=DAYS[ROWS % 3],
    flag=ROWS % 2 == 0,
    share=np.float32([0.1, 0.2])[ROWS % 2],
    **{"odd name": X[:, 0] ** 2},
)


@pytest.mark.parametrize("trip", [through_file, through_pickle])
@pytest.mark.parametrize(
    "formula",
    [
        "y ~ 1",
        "y + I(z**2) ~ a + b - 1",
        "y ~ center(a) + scale(b) + 2:w",
        "y ~ poly(a, 3) + bs(b, df=4)",
        "y ~ cr(a, df=3) + cc(b, df=3) - 1",
        "y ~ firm * a",
        "y ~ C(firm, contr.treatment('bolt')) + C(w, contr.helmert):b",
        "y ~ C(firm, contr.poly) + C(w, levels=[3, 1, 2])",
        "y ~ band + grade + C(day) + C(flag)",
        "y ~ C(share) + center(`odd name`) + np.exp(a)",
    ],
)
def test_formulas_take_new_frames_after_loading(formula, trip):
    fit = jaxlsq.ols(formula, TABLE, weights="w")
    # These rows lack most levels, and have means and ranges of their own.
    new = TABLE.iloc[[20, 17, 23]].assign(b=[2.0, np.nan, 2.5])
    loaded = trip(trip(fit))
    assert np.isfinite(loaded.predict(new)[[0, 2]]).all()
    assert_array_equal(loaded.predict(new), fit.predict(new))
    assert_array_equal(loaded.predict_interval(new), fit.predict_interval(new))
    assert_array_equal(loaded.residuals(new), fit.residuals(new))
    assert_array_equal(*(jaxlsq.diagnose(f, TABLE).leverage for f in (loaded, fit)))


def test_a_new_level_still_warns_after_loading():
    loaded = through_file(jaxlsq.ols("y ~ firm", FRAME))
    with pytest.warns(RuntimeWarning, match="never saw.*'dent'"):
        assert_allclose(loaded.predict({"firm": ["dent", "bolt"]}), [np.nan, y[8:16].mean()], 1e-12)


def cube(values):
    return values**3


def test_a_file_keeps_the_values_of_a_context_and_asks_for_its_functions():
    context = {"cube": cube, "knot": 0.2, "np": np, "df": FRAME, "a": cube, "secret": "hunter2"}
    fit = jaxlsq.ols("y ~ cube(a) + np.maximum(a, knot) + bs(b, df=4)", FRAME, context=context)
    assert b"hunter2" not in as_bytes(fit)
    loaded = through_file(through_file(fit))
    assert str(loaded.summary()) == str(fit.summary())
    with pytest.raises(ValueError, match=r"context=\{'cube': \.\.\.\}"):
        loaded.predict(FRAME)
    for whole in (through_file(loaded, context={"cube": cube}), through_pickle(fit)):
        assert_array_equal(whole.predict(FRAME), fit.predict(FRAME))


def test_a_context_that_gives_other_columns_is_refused():
    def powers(*exponents):
        return {"f": lambda a: {str(k): a**k for k in exponents}}

    fit = jaxlsq.ols("y ~ f(a)", FRAME, context=powers(1, 2))
    with pytest.raises(ValueError, match="now gives the columns"):
        through_file(fit, context=powers(2, 1)).predict(FRAME)


def test_only_a_frame_makes_a_loaded_formula_run(capsys):
    data = as_bytes(jaxlsq.ols("y ~ I(a + 1)", FRAME))
    loaded = jaxlsq.load(rewritten(data, lambda s: s.replace("I(a + 1)", "I(print(77) or a + 1)")))
    assert "print" in str(loaded.summary()) and len(loaded.to_frame()) == 2
    assert not capsys.readouterr().out
    loaded.predict(FRAME)
    assert capsys.readouterr().out == "77\n"


def test_loading_needs_no_formulaic_no_pandas_and_no_device(tmp_path):
    fit = MAKERS["formula"]()
    jaxlsq.save(path := tmp_path / "fit", fit)
    script = (
        "import sys; sys.modules.update(formulaic=None, pandas=None); import jaxlsq; "
        "print(jaxlsq.load(sys.argv[1]).summary())"
    )
    # Starting a backend would fail with this setting.
    settings = os.environ | {"JAX_PLATFORMS": "none", "PYTHONPATH": str(HERE.parent.parent)}
    command = [sys.executable, "-c", script, path]
    assert subprocess.check_output(command, env=settings, text=True) == f"{fit.summary()}\n"


# Bad files


def test_no_cut_or_changed_byte_gives_a_wrong_result():
    result = jaxlsq.lstsq(X, y)
    data, expected, refused = as_bytes(result), attributes(result), 0
    for at in range(len(data)):
        with pytest.raises(ValueError, match=r"damaged|empty"):
            jaxlsq.load(io.BytesIO(data[:at]))
        changed = data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]
        try:
            loaded = jaxlsq.load(io.BytesIO(changed))
        except ValueError as error:
            assert "damaged" in str(error)
            refused += 1
        else:  # A zip has dates and other bytes that nothing reads.
            assert_same(attributes(loaded), expected)
    assert refused > len(data) / 2


def test_foreign_files_are_named(tmp_path):
    np.savez(arrays := tmp_path / "arrays.npz", X=X)
    (text := tmp_path / "table.csv").write_text("a,b\n1,2\n")
    for path in (arrays, text):
        with pytest.raises(ValueError, match=rf"{path.name}.* not written by jaxlsq\.save"):
            jaxlsq.load(path)
    with pytest.raises(ValueError, match="does not open as a pickle"):
        jaxlsq.load(text, allow_pickle=True)
    with pytest.raises(FileNotFoundError):
        jaxlsq.load(tmp_path / "nothing")


def test_a_manifest_that_makes_no_sense_is_damage():
    data = as_bytes(jaxlsq.fit(X, y))
    for before, after in [('"Fit"', '"eval"'), ('"rss"', '"ssr"'), ("{", "["), ("result.", "x.")]:
        with pytest.raises(ValueError, match="damaged"):
            jaxlsq.load(rewritten(data, lambda text, a=before, b=after: text.replace(a, b)))


def test_a_newer_format_asks_for_an_upgrade(monkeypatch):
    fit, estimator = jaxlsq.fit(X, y), MAKERS["estimators"]()[0]
    with monkeypatch.context() as later:
        later.setattr("jaxlsq._results.state.FORMAT", 2)
        later.setattr("jaxlsq.sklearn.FORMAT", 2)
        files = as_bytes(fit), pickle.dumps(fit), pickle.dumps(estimator)
    for data in files:
        with pytest.raises(ValueError, match=r"^the \w+ has format 2.*up to 1; upgrade"):
            jaxlsq.load(io.BytesIO(data), allow_pickle=True)


class Noisy:
    def __reduce__(self):
        return print, ("unpickled",)


def test_nothing_is_unpickled_without_permission(capsys):
    with pytest.raises(ValueError, match="allow_pickle=True"):
        jaxlsq.load(io.BytesIO(pickle.dumps(Noisy())))
    manifest = json.dumps({"format": 1, "value": {"type": "array", "name": "a"}})
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("jaxlsq.json", manifest)
        with archive.open("a.npy", "w") as member:
            np.save(member, np.array([Noisy()]))
    with pytest.raises(ValueError, match="damaged"):
        jaxlsq.load(io.BytesIO(file.getvalue()))
    assert not capsys.readouterr().out


# Writing


@pytest.mark.parametrize("failure", [OSError("the disk is full"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch, failure):
    jaxlsq.save(path := tmp_path / "fit", jaxlsq.fit(X, y))
    before = path.read_bytes()

    def fail(*arguments, **options):
        raise failure

    monkeypatch.setattr(np.lib.format, "write_array", fail)
    with pytest.raises(type(failure)):
        jaxlsq.save(path, jaxlsq.fit(X, Y))
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_saving_over_a_file_keeps_its_links_and_mode(tmp_path):
    (target := tmp_path / "fit").touch(0o600)
    (link := tmp_path / "latest").symlink_to(target)
    jaxlsq.save(link, jaxlsq.fit(X, y))
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert jaxlsq.load(target).nobs == len(y)


def test_mistakes_in_the_arguments_of_save_are_named(tmp_path):
    fit = jaxlsq.fit(X, y)
    with pytest.raises(TypeError, match="first argument must be a path"):
        jaxlsq.save(fit, tmp_path / "fit")
    with pytest.raises(TypeError, match="binary file"):
        jaxlsq.save(io.StringIO(), fit)
    with pytest.raises(FileNotFoundError, match=r"fit.*folder"):
        jaxlsq.save(tmp_path / "absent" / "fit", fit)


# Earlier files


@pytest.mark.parametrize("name", SAVED)
def test_format_0_has_what_a_new_result_has(name):
    # An iteration stops within √eps of its limit, after a number of steps that rounding can change.
    rtol = {"jax": 1e-4, "descent": 1e-7, "robust": 1e-6}.get(name, 1e-10)
    expected, skip = attributes(MAKERS[name]()), ("rung", "steps")
    assert_same(attributes(old(name)), expected, rtol, skip)
    assert_same(attributes(through_file(old(name))), attributes(old(name)))


def test_format_1_has_what_format_0_had():
    """The file was `save` of every `old(name)`. If this fails, the format has changed."""
    stored = jaxlsq.load(HERE / "format1.npz")
    assert list(stored) == SAVED
    for name, result in stored.items():
        assert_same(attributes(result), attributes(old(name)))
    assert_array_equal(stored["formula"].predict(FRAME), old("formula").predict(FRAME))


def assert_like(fit, reference, rtol=1e-10):
    found = fit.params, fit.stderr, fit.sigma, fit.r2, fit.aic, fit.df_resid, fit.rank
    names = "params", "bse", "scale", "rsquared", "aic", "df_resid"
    expected = {name: getattr(reference, name) for name in names}
    expected |= {"scale": reference.scale**0.5, "rank": reference.model.rank}
    for value, (name, wanted) in zip(found, expected.items(), strict=True):
        assert_allclose(value, wanted, rtol, err_msg=name)


def test_format_0_solutions():
    exact = np.linalg.lstsq(X, Y[:, [0, 1, 0]])[0]
    solution, descent = old("solution"), old("descent")
    assert_allclose(solution.coef, exact, 1e-12)
    assert_array_equal([solution.rank, solution.rung], [[2] * 3, [-1] * 3])
    assert_allclose(descent.coef, exact[:, 0], 1e-7)
    assert descent.rank == -1 and descent.trace.steps > 0 and np.isnan(descent.cond)


def test_format_0_fits():
    for j in range(2):
        assert_like(old("fit")[j], sm.WLS(Y[:, j], ONES, w).fit(cov_type="HC1"))
        assert_like(old("row_summary").fit()[j], sm.WLS(Y[:, j], ONES, w).fit())
        assert_like(old("jax")[j], sm.OLS(Y[:, j], ONES).fit(), 1e-4)
    reference = sm.OLS(y, ONES).fit()
    assert isinstance(old("jax").coef, jax.Array)
    assert_allclose(old("no_covariance").predict(X), reference.fittedvalues, 1e-10)
    assert_allclose(old("collinear").stderr, [*reference.bse[:2], np.nan, np.nan], 1e-10)
    assert_allclose(old("test").pvalue, reference.f_test("x1 = 1.5").pvalue, 1e-10)
    assert f"R-squared: {reference.rsquared:.4f}" in str(old("report"))
    assert_allclose(old("mean_summary").fit().params, [y.mean()], 1e-12)
    error = old("chunk_error")
    assert error.index == 1 and str(error).startswith("chunk 1")
    assert_like(jaxlsq.fit_stream([error.summary, (X[10:], y[10:])]), reference)


def test_format_0_in_float64():
    with pytest.warns(RuntimeWarning, match="jax_enable_x64"):
        fit = old("jax_float64")
    assert {type(leaf) for leaf in jax.tree.leaves(fit)}.isdisjoint([type(jnp.zeros(()))])
    assert_like(fit, sm.OLS(y, ONES).fit())
    with jax.enable_x64():
        assert isinstance(old("jax_float64").coef, jax.Array)
        assert_like(old("jax_float64"), sm.OLS(y, ONES).fit())


def test_format_0_formula_predicts():
    # A cubic spline with one knot at the median, and dummies, span the same columns.
    a = X[:, 0]
    spline = [a, a**2, a**3, np.maximum(a - np.median(a), 0) ** 3]
    design = np.column_stack([*(name == FIRM for name in set(FIRM)), *spline, X[:, 1]])
    reference = sm.WLS(y, design, w).fit(cov_type="cluster", cov_kwds={"groups": ROWS % 6})
    fit, rows = old("formula"), [20, 17, 23]
    assert_allclose(fit.predict(FRAME.iloc[rows]), reference.fittedvalues[rows], 1e-9)
    assert_allclose(fit.stderr[-1], reference.bse[-1], 1e-9)
    assert jaxlsq.diagnose(fit, FRAME).leverage.sum() == pytest.approx(8, 1e-9)


def test_format_0_groups_and_windows():
    groups, windows = old("groups"), old("windows")
    reference = sm.OLS(Y[8:16, 1], ONES[8:16, :2]).fit()
    assert_like(groups["bolt", "z"], reference)
    assert_allclose(groups.predict(FRAME)[8:16, 1], reference.fittedvalues, 1e-10)
    assert_like(windows["2020-01-21"], sm.OLS(y[5:11], ONES[5:11]).fit())
    assert_array_equal(windows.keys, DAYS)
    assert_array_equal(windows.status[3:5], [jaxlsq.Status.TOO_FEW_ROWS, jaxlsq.Status.OK])


def test_format_0_robust_fit():
    fit = old("robust")
    reference = sm.RLM(OUTLYING[:, 1], ONES).fit(conv="coefs", tol=1e-13, maxiter=500)
    assert_allclose(fit.params[:, 1], reference.params, 1e-6)
    assert_allclose(fit.weights[:, 1], reference.weights, 1e-6)
    assert_allclose([fit.scale[1], fit.sigma[1]], reference.scale, 1e-6)
    assert_allclose(fit.solved.residual[1] ** 2, reference.weights @ reference.resid**2, 1e-6)


def test_format_0_diagnostics():
    found, reference = old("diagnostics"), sm.OLS(Y[:, 1], ONES).fit()
    assert_allclose(found.cooks_distance[:, 1], reference.get_influence().cooks_distance[0], 1e-10)
    assert_allclose(found.heteroscedasticity.pvalue[1], het_breuschpagan(reference.resid, ONES)[3])
    assert len(found.to_frame()) == Y.size
    assert old("gradient_check").ok and list(old("gradient_check").given) == [2, 4]


def test_format_0_ridge_path_and_estimators():
    peers = (
        linear_model.LinearRegression(),
        linear_model.Ridge(2.0),
        linear_model.RidgeCV(PENALTIES),
    )
    pickled = (HERE / "format0" / "estimators.pickle").read_bytes()
    for estimators in (old("estimators"), through_pickle(pickle.loads(pickled))):
        for estimator, peer in zip(estimators, peers, strict=True):
            assert_allclose(estimator.predict(X), peer.fit(X, y).predict(X), 1e-10)
        assert_allclose(estimators[0].singular_, peers[0].singular_, 1e-10)
    path = old("ridge_path")
    assert path.penalty == peers[2].alpha_
    assert_allclose(
        [*path.fit.coef, path.loo.min()], [*peers[2].coef_, -peers[2].best_score_], 1e-10
    )


def test_format_0_converts_results_inside_other_objects():
    """The pickle is that of `[fit, {"again": fit}]`, put together from opcodes."""
    whole = (HERE / "format0" / "fit.pickle").read_bytes()
    framed = next(at for op, _, at in pickletools.genops(whole) if op.name == "SHORT_BINUNICODE")
    remember, recall = pickle.BINPUT + b"\xff", pickle.BINGET + b"\xff"
    again = pickle.MARK + pickle.UNICODE + b"again\n" + recall + pickle.DICT
    data = whole[:2] + pickle.MARK + whole[framed:-1] + remember + again + pickle.LIST + pickle.STOP
    fit, holder = jaxlsq.load(io.BytesIO(data), allow_pickle=True)
    assert type(fit) is jaxlsq.Fit and holder["again"] is fit
