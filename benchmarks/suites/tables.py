"""Long tables: groups and rolling windows from a Polars frame, conversion counted, and a stream."""

import concurrent.futures
import functools
import importlib.util
import itertools
import multiprocessing
import time

import numpy as np

import jaxlsq
from benchmarks import meters
from benchmarks.harness import Bench, Contestant, Role

OURS = "jaxlsq"
POLARS_DS = "polars-ds"
POLARS_OLS = "polars-ols"

# Answers are checked on this many groups or windows, against a separate LAPACK fit of each.
CHECKED = 200
STREAM_FEATURES, CHUNK_ROWS = 16, 1_000_000


def run(bench: Bench) -> None:
    if importlib.util.find_spec("polars"):
        _run_groups(bench)
        _run_windows(bench)
    else:
        bench.skipped["groups and windows"] = "polars is not installed"
    _run_stream(bench)


def _run_groups(bench):
    def race(name, sizes, p=4, target=1, **options):
        race = bench.race(f"groups {name}", "float64", _groups(bench.rng(), sizes, p, **options))
        bench.figure(f"Against Polars plugins ({race.name})", race.speedup(OURS), at_least=target)
        return race.seconds(OURS) / sizes.sum()

    even = bench.rng().multinomial(2_000_000, np.full(20_000, 1 / 20_000))
    per_row = race("2e6 rows in 20000, p=4", even, target=2.5)
    race("2e6 rows in 20000, p=4, with stderr", even, target=5, stderr=True)
    if bench.settings.quick:
        return
    race("2e6 rows in 20000, p=4, text keys", even, target=2.5, text=True)
    race("1e6 rows in 10000, p=20", even[:10_000], p=20)
    race("1000 rows in 20, p=4", np.full(20, 50))
    skewed = race("1e6 rows beside 100000 of 10, p=4", np.r_[1_000_000, np.full(100_000, 10)])
    bench.figure("Time for a row of skewed groups over even ones", skewed / per_row, at_most=1.5)


def _run_windows(bench):
    def race(n, window, p=4, target=1):
        name = f"rolling {n} rows, window {window}, p={p}"
        race = bench.race(name, "float64", _windows(bench.rng(), n, window, p))
        bench.figure(f"Against Polars plugins ({race.name})", race.speedup(OURS), at_least=target)
        return race.seconds(OURS)

    short = race(1_000_000, 250, target=5)
    if bench.settings.quick:
        return
    long = race(1_000_000, 100_000)
    bench.figure("Time for window 100000 over window 250", long / short, at_most=1.25)
    race(100_000, 250, p=20)
    race(1000, 60)


def _table(rng, n, p):
    import polars

    X = rng.standard_normal((n, p))
    y = X @ rng.standard_normal(p) + 1 + rng.standard_normal(n)
    features = [f"x{j}" for j in range(p)]
    return X, y, features, polars.DataFrame(dict(zip(features, X.T, strict=True)) | {"y": y})


def _separately(X, y, stderr=False):
    """The coefficients of one fit with an intercept, or their standard errors."""
    A = np.column_stack([X, np.ones(len(X))])
    params, rss = np.linalg.lstsq(A, y)[:2]
    if stderr:
        return np.sqrt(np.diag(np.linalg.inv(A.T @ A)) * rss / (len(A) - len(params)))[:-1]
    return params[:-1]


def _groups(rng, sizes, p, stderr=False, text=False):
    import polars as pl

    X, y, features, frame = _table(rng, sizes.sum(), p)
    group = rng.permutation(np.arange(len(sizes)).repeat(sizes))
    keys = pl.Series("g", group)
    frame = frame.with_columns(keys.cast(pl.String).str.zfill(8) if text else keys)
    checked = range(min(CHECKED, len(sizes)))
    expected = np.array([_separately(X[group == g], y[group == g], stderr) for g in checked])
    contestant = functools.partial(Contestant, arguments=[frame], expected=expected)

    def ours(frame):
        cov = "classical" if stderr else None
        fit = jaxlsq.fit_groups(frame.select(features), frame["y"], frame["g"], cov=cov)
        return fit.stderr[:, 1:] if stderr else fit.coef

    def by_ds(frame):
        import polars_ds

        fit = polars_ds.lin_reg_report if stderr else polars_ds.lin_reg
        return frame.group_by("g").agg(fit=fit(*features, target="y", add_bias=True))

    def by_ols(frame):
        mode = "statistics" if stderr else "coefficients"
        fit = pl.col("y").least_squares.ols(*features, add_intercept=True, mode=mode)
        return frame.group_by("g").agg(fit=fit)

    def answer(read):
        return lambda fits: np.array([read(fit)[:p] for fit in _head(fits.sort("g"), checked)])

    of_ds = (lambda rows: [row["std_err"] for row in rows]) if stderr else list
    of_ols = (lambda fit: fit["standard_errors"]) if stderr else lambda fit: list(fit.values())
    yield contestant(OURS, Role.OURS, ours, answer=lambda values: values[checked])
    yield contestant(POLARS_DS, Role.SAFE, by_ds, answer=answer(of_ds), needs="polars_ds")
    yield contestant(POLARS_OLS, Role.SAFE, by_ols, answer=answer(of_ols), needs="polars_ols")


def _head(fits, rows):
    return fits["fit"].gather(list(rows)).to_list()


def _windows(rng, n, window, p):
    import polars as pl

    X, y, features, frame = _table(rng, n, p)
    ends = np.linspace(window - 1, n - 1, CHECKED).astype(int)
    spans = [slice(end + 1 - window, end + 1) for end in ends]
    expected = np.array([_separately(X[span], y[span]) for span in spans])
    contestant = functools.partial(Contestant, arguments=[frame], expected=expected)

    def ours(frame):
        return jaxlsq.fit_rolling(frame.select(features), frame["y"], window, cov=None)

    def by_ds(frame):
        import polars_ds

        fit = polars_ds.rolling_lin_reg(*features, target="y", window_size=window, add_bias=True)
        return frame.select(fit=fit)

    def by_ols(frame):
        fit = pl.col("y").least_squares.rolling_ols(
            *features,
            window_size=window,
            min_periods=window,
            add_intercept=True,
            mode="coefficients",
        )
        return frame.select(fit=fit)

    def answer(read):
        return lambda fits: np.array([read(fit)[:p] for fit in _head(fits, ends)])

    of_ds, of_ols = answer(lambda fit: fit["coeffs"]), answer(lambda fit: list(fit.values()))
    yield contestant(OURS, Role.OURS, ours, answer=lambda fit: fit.coef[ends])
    yield contestant(POLARS_DS, Role.SAFE, by_ds, answer=of_ds, needs="polars_ds")
    yield contestant(POLARS_OLS, Role.SAFE, by_ols, answer=of_ols, needs="polars_ols")


def _run_stream(bench):
    chunks = 10 if bench.settings.quick else 100
    if not bench.wants(case := f"stream {chunks * CHUNK_ROWS:.0e} x {STREAM_FEATURES}, float64"):
        return
    # A process of its own, so that its peak memory is the stream's.
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        seconds, peak, speed = pool.submit(_stream, chunks, bench.settings.seed).result()
    bench.figure(f"Peak memory of the process ({case})", peak / 1e9, at_most=1, unit=" GB")
    bench.figure(f"Speed over fit in memory ({case}, {seconds:.1f} s)", speed, at_least=0.5)


def _stream(chunks, seed):
    """One chunk is fed again and again, so that making data is not timed."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((CHUNK_ROWS, STREAM_FEATURES))
    y = X @ rng.standard_normal(STREAM_FEATURES) + 1 + rng.standard_normal(CHUNK_ROWS)

    def timed(function, *arguments):
        start = time.perf_counter()
        return function(*arguments), time.perf_counter() - start

    jaxlsq.fit_stream([(X, y)] * 2)
    streamed, seconds = timed(jaxlsq.fit_stream, itertools.repeat((X, y), chunks))
    peak = meters.process_peak()
    np.testing.assert_allclose(streamed.params, jaxlsq.fit(X, y).params, rtol=1e-10)
    in_memory = np.median([timed(jaxlsq.fit, X, y)[1] for _ in range(9)])
    return seconds, peak, in_memory * chunks / seconds
