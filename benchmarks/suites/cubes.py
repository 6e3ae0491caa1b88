"""A trend for each pixel of an xarray cube with gaps, in memory and in uneven Dask chunks.

jaxlsq's time includes standard errors and p-values, which `polyfit` does not give.
"""

from benchmarks.harness import Bench, Contestant, Role
from benchmarks.scripts import trend

OURS, PEER = "jaxlsq", "xarray polyfit"
CASE = f"trend {trend.MONTHS}x{trend.LATITUDES}x{trend.LONGITUDES}"
CHUNKS = {"lat": (70, 60, 50), "lon": (200, 160)}
CASES = [(CASE, None, ["xarray"]), (f"{CASE} in Dask", CHUNKS, ["xarray", "dask"])]


def run(bench: Bench) -> None:
    for dtype in bench.settings.dtypes:
        for case, chunks, needs in CASES:
            if bench.wants(f"{case}, {dtype}") and all(bench.has(case, name) for name in needs):
                race = bench.race(case, dtype, _trends(dtype, chunks))
                bench.figure(f"Speed-up ({race.name})", race.speedup(OURS), at_least=3)


def _trends(dtype, chunks):
    cube = trend.data(dtype)
    expected = _by_hand(cube)
    cube = cube if chunks is None else cube.chunk(chunks)
    yield Contestant(OURS, Role.OURS, trend.our_slopes, (cube,), expected)
    yield Contestant(PEER, Role.SAFE, trend.their_slopes, (cube,), expected)


def _by_hand(cube):
    """The covariance with time over its variance, on the rows that each pixel has."""
    y = cube.astype(float)
    t = (cube.time.astype(float) / trend.DECADE).where(y.notnull())
    t, y = t - t.mean("time"), y - y.mean("time")
    return ((t * y).mean("time") / (t * t).mean("time")).values.reshape(-1, 1)
