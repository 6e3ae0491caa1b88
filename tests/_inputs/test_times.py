"""Dates, durations and periods, in every unit and zone, as variables, labels and keys."""

import datetime
import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxlsq
from jaxlsq import fit, fit_groups, fit_rolling, ols

pytestmark = pytest.mark.filterwarnings("error")
DAY = 86400
DAYS = pd.date_range("2024-03-01", periods=4, unit="us")
TICKS = pd.Timestamp("2024-03-31 00:30", tz="Europe/Paris") + pd.to_timedelta(np.arange(4), "ns")
KINDS = {
    "dates": DAYS,
    "zoned": DAYS.tz_localize("Asia/Tokyo"),
    "durations": DAYS - pd.Timestamp("2024-02-20"),
    "periods": DAYS.to_period("D"),
}


def close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-7, atol=1e-7)


def forms(times):
    """The same times in every container and unit that can hold them."""
    found = [times, pd.Series(times), times.array, list(times), times.to_numpy()]
    if isinstance(times, pd.PeriodIndex):
        return found
    for unit in ("ns",) if times is TICKS else ("s", "ms", "ns"):
        arrow = pa.array(times.as_unit(unit))
        found += [times.as_unit(unit), arrow, pl.Series(arrow)]
        found.append(pd.Series(arrow, dtype=pd.ArrowDtype(arrow.type)))
    if times is DAYS:
        days = list(DAYS.date)
        found += [days, pl.Series(days), pa.array(days), np.array(days, "M8[D]")]
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_times_are_seconds_in_any_container(kind):
    for t in forms(KINDS[kind]):
        f = fit(t, [0, 1, 2, 3])
        close([f.coef[0] * DAY, *f.predict(KINDS[kind][2])], [1, 2])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "terms", ["poly(t, 2)", "center(t) + I(scale(t)**2)", "bs(t, df=2, degree=2)", "C(t)"]
)
def test_a_formula_means_the_same_in_every_unit(kind, terms):
    f = ols(f"y ~ {terms}", {"t": KINDS[kind], "y": [0, 1, 4, 9]})
    for t in forms(KINDS[kind]):
        close(f.predict({"t": t[2:3]}), [4])


def test_arithmetic_on_times():
    spans = pd.to_timedelta([1, 2, 4, 7], "s")
    frame = {"d": spans, "t": DAYS[0] + spans, "y": np.array([1.0, 2, 4, 7])}
    context = {"start": DAYS[0], "second": datetime.timedelta(seconds=1)}
    terms = ["I(3 * (d / 3))", "exp(log(d))", "I(t - start)", "I(d / second)", "np.sqrt(d**2)"]
    for term in terms:
        close(ols(f"y ~ {term}", frame, context=context).params, [0, 1])
    days = {"p": KINDS["periods"], "y": [0, DAY, 2 * DAY, 3 * DAY]}
    close(ols("y ~ I(p - p.min())", days).params, [0, 1])
    knot = {"knots": [DAYS[0] + spans[1]]}
    f = ols("y ~ bs(t, knots=knots, degree=1)", frame, context=knot)
    close(f.params, [1, 1, 6])


def test_nanoseconds_survive_a_transform_or_get_a_warning():
    frame = {"t": TICKS, "y": [0, 1, 4, 9]}
    close(ols("y ~ poly(t, 2)", frame).predict({"t": TICKS[2:3].tz_convert("UTC")}), [4])
    close(ols("y ~ center(t)", frame).params, [3.5, 3e9])
    with pytest.warns(RuntimeWarning) as caught:
        fit(TICKS, frame["y"])
    assert "float64 loses their differences" in str(caught[0].message)


def test_new_dates_are_read_in_the_zone_of_the_fit():
    t = pd.date_range("2024-03-01 05:00", periods=4, freq="h", tz="Asia/Tokyo")
    f = ols("y ~ I(t.dt.hour)", {"t": t, "y": [5, 6, 7, 8]})
    close(f.predict({"t": t.tz_convert("America/Lima")}), [5, 6, 7, 8])
    with pytest.raises(ValueError, match="time zone Asia/Tokyo"):
        f.predict({"t": t.tz_localize(None)})


@pytest.mark.parametrize("times", [*KINDS.values(), TICKS], ids=[*KINDS, "nanoseconds"])
def test_times_are_keys_in_any_container(times):
    every = forms(times)
    for groups, asked in zip(every, every[::-1], strict=True):
        f = fit_groups(None, [0, 1, 2, 3], groups)
        assert_array_equal(f.predict(None, groups=asked), [0, 1, 2, 3])
        assert f[times[2]].intercept == 2
        if times.dtype.kind != "m":
            assert f[str(times[2])].intercept == 2


@pytest.mark.parametrize("zone", ["Europe/Paris", "UTC", "+01:00"])
def test_keys_keep_their_zone_and_nanoseconds(zone):
    times, y = TICKS.tz_convert(zone), pd.Series([0.0, 1, 2, 3])
    fits = [
        fit_groups(None, y, times),
        fit_rolling(None, y, 1, time=times),
        fit_rolling(None, y.set_axis(times), 1),
    ]
    jaxlsq.save(file := io.BytesIO(), fits)
    for f in [*fits, *jaxlsq.load(io.BytesIO(file.getvalue()))]:
        assert list(map(str, f.keys)) == list(map(str, times))
        for key in (times[2], times[2].tz_convert("Asia/Tokyo"), str(times[2].tz_localize(None))):
            assert f[key].intercept == 2


def test_windows_tell_nanoseconds_apart_beside_a_missing_key():
    for time in forms(TICKS):
        assert_array_equal(fit_rolling(None, [0, 1, 2, 3], "2ns", time=time).nobs, [1, 2, 2, 2])
    groups = np.array([5, 5, "NaT", 6], "M8[ns]")
    f = fit_rolling(None, [0, 1, 2, 3], groups=groups)
    assert f[groups[1], 1].intercept == 0.5


@pytest.mark.parametrize("backend", ["pandas", "polars", "pyarrow"])
def test_a_table_shows_keys_in_their_zone(backend):
    table = fit_groups(None, [0, 1, 2, 3], {"day": TICKS}).to_frame(backend=backend)
    days = table["day"] if backend == "pandas" else table["day"].to_pandas()
    assert list(map(str, days)) == list(map(str, TICKS))


def test_a_duration_is_a_key_and_not_a_position():
    spans = np.array([3, 2, 5], "m8[ns]").cumsum()
    assert fit_rolling(None, [7, 8, 9], 1, time=spans)[spans[1]].intercept == 8
