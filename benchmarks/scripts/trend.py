"""The trend in each pixel of 20 years of monthly maps, with gaps and with land masked out."""

import numpy as np

MONTHS, LATITUDES, LONGITUDES = 240, 180, 360
GAP_SHARE, LAND_SHARE = 0.1, 0.3
# `polyfit` counts dates in nanoseconds. Slopes are compared per decade, where they are near 1.
DECADE = 10 * 365.2425 * 86400e9


def data(dtype="float64"):
    import xarray as xr

    rng = np.random.default_rng(0)
    time = (np.datetime64("2000-01") + np.arange(MONTHS).astype("m8[M]")).astype("M8[ns]")
    values = rng.standard_normal((MONTHS, LATITUDES, LONGITUDES), dtype)
    values += np.linspace(287, 289, MONTHS, dtype=dtype)[:, None, None]
    values[rng.random(values.shape, np.float32) < GAP_SHARE] = np.nan
    values[:, :, : int(LAND_SHARE * LONGITUDES)] = np.nan
    return xr.DataArray(values, {"time": time}, ("time", "lat", "lon"))


def our_slopes(cube):
    import jaxlsq.xarray

    found = jaxlsq.xarray.fit("time", cube, dim="time", time_unit="decade").compute()
    return found.params.sel(term="time").values.reshape(-1, 1)


def their_slopes(cube):
    found = cube.polyfit("time", 1).compute()
    return DECADE * found.polyfit_coefficients.sel(degree=1).values.reshape(-1, 1)


def ours():
    return our_slopes(data())


def peer():
    return their_slopes(data())
