"""`jaxlsq.xarray.fit` against statsmodels, NumPy and xarray's own `polyfit`."""

import pathlib
import subprocess
import sys
import warnings

import dask
import dask.dataframe
import distributed
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import jaxlsq
from jaxlsq import HAC, Cluster, FitWarning, Status
from jaxlsq._kernels import sizes
from jaxlsq._runners import host
from jaxlsq.xarray import fit

pytestmark = pytest.mark.filterwarnings("error::jaxlsq.FitWarning")

TIME = pd.date_range("2001-01-01", periods=36, freq="MS", name="time")
DAYS = np.asarray((TIME - pd.Timestamp("1970-01-01")).days, float)
COORDS = {"time": TIME, "lat": [-30.0, 0.0, 30.0], "lon": [0, 90, 180, 270]}


def noise(seed, *dims, **more):
    coords = {dim: COORDS[dim] for dim in dims} | more
    values = np.random.default_rng(seed).normal(size=[len(own) for own in coords.values()])
    return xr.DataArray(values, coords, list(coords))


FULL = noise(0, "time", "lat", "lon") + 280
FULL.lat.attrs["units"] = "degrees_north"
Y = FULL.where(noise(1, "time", "lat", "lon") < 1)
INDEX = noise(2, "time").rename("index")
LOCAL = noise(3, "lon", "time", "lat").rename("local")
WEIGHTS = np.exp(noise(4, "lon", "time"))


def assert_each_pixel(result, model, y=Y, **arrays):
    """`model(frame)` is statsmodels' fit of one pixel's rows, with the reported terms first."""
    data, terms = xr.Dataset({"y": y, **arrays}), result.sizes["term"]
    for lat, lon in np.ndindex(3, 4):
        found = result.isel(lat=lat, lon=lon)
        expected = model(data.isel(lat=lat, lon=lon).to_dataframe().dropna().reset_index())
        assert_allclose(found.params, np.asarray(expected.params)[:terms], rtol=1e-8)
        assert_allclose(found.stderr, np.asarray(expected.bse)[:terms], rtol=1e-8)
        assert_allclose(found.pvalues, np.asarray(expected.pvalues)[:terms], rtol=1e-7)
        assert_allclose(found.r2, expected.rsquared, rtol=1e-8, atol=1e-12)
        assert (found.nobs, found.status) == (expected.nobs, Status.OK)


def ols(*columns, **options):
    return lambda d: sm.OLS(d.y, sm.add_constant(d[[*columns]])).fit(use_t=True, **options)


def in_memory(array):
    return array


def uneven(array):
    chunks = {"time": (20, 7, 9), "lat": (1, 2), "lon": (3, 1)}
    return array.chunk({dim: chunks[dim] for dim in array.dims if dim in chunks})


either_way = pytest.mark.parametrize("held", [in_memory, uneven])


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


# Regressors


@either_way
@pytest.mark.parametrize("order", [("time", "lat", "lon"), ("lon", "time", "lat")])
def test_trend_with_gaps(held, order):
    result = fit("time", held(Y.transpose(*order)), dim="time", time_unit="day").compute()
    assert result.params.dims == (*(dim for dim in order if dim != "time"), "term")
    assert result.term.values.tolist() == ["Intercept", "time"]
    assert_each_pixel(result, ols("days"), days=("time", DAYS))


def test_dates_are_seconds_since_1970_by_default():
    result = fit("time", Y.assign_coords(time=TIME.as_unit("ns")), dim="time")
    expected = Y.assign_coords(time=DAYS * 86400).polyfit("time", 1).polyfit_coefficients
    assert_allclose(result.params.transpose("term", ...), expected[::-1], rtol=1e-9)
    assert result.attrs == {"time_unit": "second", "time_origin": "1970-01-01"}


@pytest.mark.parametrize(
    ("calendar", "year"),
    [("360_day", 360), ("365_day", 365), ("366_day", 366), ("standard", 365.2425)],
)
def test_a_year_is_that_of_the_calendar(calendar, year):
    time = xr.date_range("1970-01-01", periods=9, freq="100D", calendar=calendar, use_cftime=True)
    y = xr.DataArray(5 + 100.0 * np.arange(9), {"time": time})
    assert_allclose(fit("time", y, dim="time", time_unit="decade").params, [5, 10 * year])


@pytest.mark.parametrize(
    "time",
    [
        TIME.as_unit("s"),
        TIME.tz_localize("UTC").tz_convert("Asia/Tokyo"),
        TIME.to_period("M"),
        TIME - pd.Timestamp("1970-01-01"),
    ],
)
@pytest.mark.filterwarnings("error")
@either_way
def test_other_kinds_of_time(held, time):
    y = held(xr.DataArray(7 + 2 * DAYS, {"time": time}))
    assert_allclose(fit("time", y, dim="time", time_unit="day").params, [7, 2], rtol=1e-9)


@either_way
def test_dates_that_vary_by_pixel_and_have_gaps(held):
    offset = (5 * LOCAL).round().where(LOCAL < 1)
    seen = Y.time + offset * np.timedelta64(86400, "s")
    result = fit({"seen": held(seen)}, Y, dim="time", time_unit="day").compute()
    assert_each_pixel(result, ols("days"), days=offset + xr.DataArray(DAYS, dims="time"))


@either_way
@pytest.mark.parametrize(
    "form",
    [
        lambda a, b: [a, b],
        lambda a, b: {"index": a.rename("other"), "local": b},
        lambda a, b: xr.Dataset({"index": a, "local": b}),
        lambda a, b: xr.Dataset({"index": a, "local": b}).to_dataarray("driver"),
        lambda a, b: [a.to_series(), b],
    ],
)
def test_forms_of_x(held, form):
    result = fit(form(INDEX, held(LOCAL)), Y, dim="time").compute()
    assert result.term.values.tolist() == ["Intercept", "index", "local"]
    assert set(result.coords) == {"lat", "lon", "term"} and not result.attrs
    assert_each_pixel(result, ols("index", "local"), index=INDEX, local=LOCAL)


def test_no_feature_gives_the_mean():
    assert_allclose(fit(None, Y, dim="time").params.sel(term="Intercept"), Y.mean("time"))


def test_square_arrays_are_matched_by_name():
    t = np.arange(30.0)
    x, y = xr.DataArray(t, dims="time"), xr.DataArray(np.outer(t + 1, t), dims=("pixel", "time"))
    assert_allclose(fit(x, y, dim="time").params.sel(term="x0"), t + 1)
    with pytest.raises(ValueError, match=r"jaxlsq\.xarray\.fit\(X, y, dim='time'\)"):
        jaxlsq.fit(x, y)


def test_dimensions_that_y_lacks():
    result = fit([LOCAL], INDEX.assign_coords(lat=5.0), dim="time")
    slope = xr.cov(LOCAL, INDEX, "time") / LOCAL.var("time", ddof=1)
    xr.testing.assert_allclose(result.params.sel(term="local", drop=True), slope, rtol=1e-10)

    result = fit([LOCAL], INDEX, dim="time", feature_dim="lat", intercept=False)
    assert result.term.values.tolist() == ["local[-30.0]", "local[0.0]", "local[30.0]"]
    assert_allclose(result.params.sel(lon=90), np.linalg.lstsq(LOCAL.sel(lon=90), INDEX)[0])


@either_way
def test_several_dimensions_are_pooled(held):
    area = np.cos(np.deg2rad(Y.lat))
    result = fit(["lat", LOCAL], held(Y), dim=["lon", "lat"], weights=area).compute()
    d = xr.Dataset({"y": Y, "local": LOCAL, "w": area}).isel(time=5).to_dataframe()
    d = d.dropna().reset_index()
    expected = sm.WLS(d.y, sm.add_constant(d[["lat", "local"]]), d.w).fit()
    assert_allclose(result.params[5], expected.params, rtol=1e-9)
    assert_allclose(result.stderr[5], expected.bse, rtol=1e-9)


@either_way
def test_float32(held):
    y, x = Y.astype("float32"), INDEX.astype("float32")
    dated, single = fit("time", held(y), dim="time", time_unit="day"), fit(x, held(y), dim="time")
    for result, dtype in [(dated, np.float64), (single, np.float32)]:
        assert result.params.dtype == dtype
        assert result.dtypes == result.compute().dtypes
    assert_each_pixel(dated.compute(), ols("days"), y.astype(float), days=("time", DAYS))


# Options


@either_way
def test_weights_and_counts(held):
    result = fit(INDEX, held(Y), dim="time", weights=WEIGHTS).compute()
    assert_each_pixel(
        result, lambda d: sm.WLS(d.y, sm.add_constant(d.x), d.w).fit(), x=INDEX, w=WEIGHTS
    )
    result = fit(INDEX, held(Y), dim="time", counts="time.quarter").compute()
    assert_each_pixel(result, lambda d: ols("x")(d.loc[d.index.repeat(d.time.dt.quarter)]), x=INDEX)


@either_way
def test_covariances_with_labels(held):
    def clustered(d):
        return ols("x", cov_type="cluster", cov_kwds={"groups": pd.factorize(d.g)[0]})(d)

    for labels in (Y["time.season"], (LOCAL > 0) + 2 * (WEIGHTS > 1)):
        result = fit(INDEX, held(Y), dim="time", cov=Cluster(held(labels))).compute()
        assert_each_pixel(result, clustered, x=INDEX, g=labels)

    shuffled = {"time": np.random.default_rng(0).permutation(36)}
    result = fit(INDEX[shuffled], held(FULL[shuffled]), dim="time", cov=HAC(2, time="time"))
    newey_west = ols("x", cov_type="HAC", cov_kwds={"maxlags": 2, "use_correction": False})
    assert_each_pixel(result.compute(), newey_west, FULL, x=INDEX)


@either_way
def test_absorb_and_controls(held):
    def with_dummies(d):
        return sm.OLS(d.y, d[["x", "c"]].join(pd.get_dummies(d.time.dt.quarter, dtype=float))).fit()

    result = fit(INDEX, held(Y), dim="time", absorb="time.quarter", controls=LOCAL).compute()
    assert result.term.values.tolist() == ["index"]
    assert_each_pixel(result, with_dummies, x=INDEX, c=LOCAL)


@either_way
def test_ridge_by_pixel_term_and_a_new_dimension(held):
    X = noise(5, "time", band=["red", "blue"])
    ridge = np.exp(noise(6, "lon", band=["blue", "red"], strength=[1, 2, 3]))
    result = fit(X, held(FULL), dim="time", ridge=ridge, intercept=False).compute()
    for lon, strength in [(0, 3), (180, 1)]:
        penalty = np.diag(ridge.sel(lon=lon, strength=strength, band=["red", "blue"]))
        expected = np.linalg.solve(
            X.values.T @ X.values + penalty, X.values.T @ FULL.sel(lon=lon).values
        )
        assert_allclose(result.params.sel(lon=lon, strength=strength).T, expected, rtol=1e-9)


@either_way
def test_side_conditions(held):
    def slopes(X, **options):
        return fit(X, held(FULL), dim="time", **options).params.compute().drop_sel(term="Intercept")

    free = xr.cov(FULL, INDEX, "time") / INDEX.var(ddof=1)
    floor = noise(7, "lon") / 10
    for lower in (floor, {"index": floor}, [floor]):
        assert_allclose(slopes(INDEX, bounds=(lower, None))[..., 0], np.maximum(free, floor))
    shrunk = np.sign(free) * np.maximum(abs(free) - 3 / (2 * 36 * INDEX.var()), 0)
    assert_allclose(slopes(INDEX, lasso={"index": 3})[..., 0], shrunk)
    assert_allclose(slopes([INDEX, LOCAL], constraints="index + local = 1").sum("term"), 1)
    total = slopes([INDEX, LOCAL], constraints=([1, 1], floor)).sum("term")
    assert_allclose(total, floor.broadcast_like(total))


def test_no_covariance_leaves_out_what_needs_it():
    assert set(fit("time", Y, dim="time", cov=None)) == {"params", "r2", "nobs", "status"}


@either_way
@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        ("depth", {}, "'depth', in X, is not a coordinate"),
        ("lat", {}, "X must vary along 'time'"),
        ("time.season", {}, "X must hold numbers or dates"),
        (INDEX.rename(time="t"), {}, "X must vary along 'time'"),
        (INDEX[1:], {}, "y and X differ in .* 'time'"),
        (INDEX[::-1], {}, "y and X differ in .* 'time'"),
        (INDEX.to_series()[::-1], {}, "y and X differ in .* 'time'"),
        (LOCAL.assign_coords(lon=[0, 90, -180, -90]), {}, "y and X differ in .* 'lon'"),
        (LOCAL.rename(lat="a", lon="b"), {}, "feature_dim="),
        (LOCAL.values, {}, "X must be a DataArray"),
        ([INDEX, INDEX], {}, "distinct names"),
        (INDEX, {"feature_dim": "band"}, "feature_dim='band' is not"),
        (LOCAL, {"feature_dim": "lat"}, "dimension of y too"),
        (INDEX, {"dim": "t"}, "dim must be"),
        (INDEX, {"time_unit": "month"}, "time_unit must be"),
        (INDEX, {"weights": WEIGHTS[::-1]}, "y and weights differ in .* 'lon'"),
        (INDEX, {"weights": WEIGHTS.values}, "weights must be a DataArray"),
        (INDEX, {"cov": Cluster(Y["time.year"][::-1])}, "y and cov differ"),
        (INDEX, {"cov": HAC(1), "dim": ["time", "lat"]}, "give HAC time="),
        (INDEX, {"cov": "HC9"}, "cov must be"),
        (INDEX, {"ridge": WEIGHTS}, "ridge cannot vary along 'time'"),
        (INDEX, {"ridge": np.ones((4, 1))}, "ridge must be a DataArray"),
        (INDEX, {"lasso": {"other": 1}}, "'other', in lasso, is not among"),
        (INDEX, {"constraints": (Y.lat, 1)}, "constraints must be"),
        (INDEX, {"min_obs": Y.lon}, "min_obs cannot be a DataArray"),
        ([INDEX, LOCAL], {"bounds": [(0, 1), (0, 2)]}, "bounds must be a pair"),
        (INDEX, {"absorb": [("time.year", LOCAL > 0)]}, "interaction in absorb"),
        (INDEX, {"skipna": True}, "skipna"),
    ],
)
def test_mistakes_raise_at_once(held, X, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(X, held(Y), **{"dim": "time"} | options)


@either_way
def test_an_empty_selection_raises(held):
    with pytest.raises(ValueError, match="'time' is empty"):
        fit("time", held(Y).sel(time=slice("2050", None)), dim="time")


def test_a_masked_entry_drops_its_row():
    x = np.ma.array([1.0, 2, 99, 4], mask=[False, False, True, False])
    assert_allclose(fit(x, xr.DataArray([3.0, 5, 7, 9], dims="t"), dim="t").params, [1, 2])


def test_coordinates_without_an_index_must_match_too():
    y = xr.DataArray([1.0, 2, 4], {"station": ("row", ["a", "b", "c"])}, "row")
    with pytest.raises(ValueError, match="'station'"):
        fit(y[::-1], y, dim="row")


# The result


def test_empty_pixels_get_a_status_and_other_failures_one_warning():
    y = Y.where(Y.lon != 90)
    sea = fit("time", y, dim="time").sel(lon=90)
    assert (sea.status == Status.TOO_FEW_ROWS).all() and (sea.nobs == 0).all()
    assert sea[["params", "stderr", "pvalues", "r2"]].to_dataarray().isnull().all()

    y[0, 0, 0] = np.inf
    with pytest.warns(FitWarning, match="1 of 9 problems.* INVALID_DATA") as caught:
        fit("time", y, dim="time")
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.warns(FitWarning, match="12 of 12 problems"):
        fit("time", Y * np.nan, dim="time")
    with warnings.catch_warnings(action="error"):
        assert fit("time", uneven(y), dim="time").status[0, 0] == Status.INVALID_DATA


def test_coordinates_are_kept_and_survive_netcdf(tmp_path):
    y = Y.assign_coords(height=2.0, area=noise(8, "lat", "lon"), year=Y["time.year"])
    point = LOCAL.sel(lat=0, lon=90).assign_coords(height=10.0)
    result = fit(["time", point], y, dim="time")
    xr.testing.assert_identical(result.r2.coords, y.isel(time=0, drop=True).coords)
    result.to_netcdf(tmp_path / "trend.nc", engine="scipy")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "trend.nc", engine="scipy"), result)


def test_stacked_pixels_unstack():
    result = fit(INDEX, Y.stack(pixel=["lat", "lon"]), dim="time").unstack()
    assert_each_pixel(result, ols("x"), x=INDEX)


def test_the_import_error_names_the_extra():
    code = "import sys; sys.modules['xarray'] = None; import jaxlsq; jaxlsq.xarray"
    root = pathlib.Path(jaxlsq.__file__).parent.parent
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=root)
    assert "ImportError: jaxlsq.xarray needs xarray: pip install 'jaxlsq[xarray]'" in done.stderr


# Dask


def test_nothing_is_computed_and_chunks_are_kept():
    def refuse(*args, **kwargs):
        raise AssertionError("computed")

    y = uneven(Y.assign_coords(area=noise(8, "lat", "lon"))).chunk(time=-1)
    with dask.config.set(scheduler=refuse):
        result = fit(["time", LOCAL.chunk(lon=2)], y, dim="time", weights=abs(y))
    assert result.params.chunks == ((1, 2), (3, 1), (3,))


def test_joining_the_rows_keeps_chunks_small():
    with dask.config.set({"array.chunk-size": 4 * 36 * 8}):
        chunks = fit("time", Y.chunk(time=6), dim="time").chunksizes
    assert max(chunks["lat"]) * max(chunks["lon"]) <= 4


@either_way
def test_nothing_is_compiled_however_large(held, monkeypatch):
    monkeypatch.setattr(sizes, "MODEST_BYTES", 0)
    monkeypatch.setattr(host, "compiled", type("Refused", (), {"is_forked": False})())
    assert_each_pixel(fit(INDEX, held(Y), dim="time").compute(), ols("x"), x=INDEX)


def test_on_a_cluster():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 3)), columns=["a", "b", "y"])
    frame.loc[::7, "y"] = np.nan
    parts = dask.dataframe.from_pandas(frame.assign(row=range(500)), npartitions=5)
    parts = parts[parts.row >= 130]  # The first partition is empty, and the second is short.

    def summarise(part):
        return jaxlsq.RowSummary.of(part[["a", "b"]], part["y"])

    no_dashboard = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    loopback = {"host": "127.0.0.1", "scheduler_kwargs": no_dashboard}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        distributed.Client(cluster),
    ):
        trend = fit("time", uneven(Y), dim="time", time_unit="day").compute()
        total = dask.delayed(sum)([dask.delayed(summarise)(p) for p in parts.to_delayed()])
        pooled = total.compute().fit()

    assert_each_pixel(trend, ols("days"), days=("time", DAYS))
    expected = ols("a", "b")(frame[130:].dropna())
    assert_array_equal(pooled.param_names, ["Intercept", "a", "b"])
    assert_allclose(pooled.params, expected.params, rtol=1e-10)
    assert_allclose(pooled.stderr, expected.bse, rtol=1e-10)
