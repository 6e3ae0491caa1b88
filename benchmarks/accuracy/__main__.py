"""Sweep methods and routes against mpmath, score NIST's data sets, and plot digits against κ."""

import argparse
import collections
import functools
import itertools
import os
import pathlib
import sys

import jax
import numpy as np

import jaxlsq
from jaxlsq import Status

from . import nist, peers, plot, problems, promise, routes, sides

# Each new number of columns, dtype, driver and method is a compilation, so the sweep crosses
# every method with the first shapes, and only the default with the rest.
EVERY_METHOD = ((16, 6), (6, 6), (4, 6))
DEFAULT_ONLY = ((200, 2), (100, 12), (9, 12))
# Every route takes the first shape. A large batch also takes one too wide to be unrolled.
ROUTE_SHAPE, ACROSS_SHAPE = (16, 6), (32, 12)
DRIVERS, DTYPES = ("lstsq", "weighted"), ("float64", "float32")
VALID = [status for status in Status if status <= Status.NOT_CONVERGED]
# Problems with side conditions are solved one at a time, and each kind has this many batches.
SIDES_PER_COUNT = 8


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print()


def sweep(count, seed):
    """Print each method's record, and return the number of broken promises."""
    plan = [
        *itertools.product(DRIVERS, EVERY_METHOD, [promise.METHODS]),
        *itertools.product(("fit",), EVERY_METHOD, [["auto"]]),
        *itertools.product(DRIVERS, DEFAULT_ONLY, [["auto"]]),
    ]
    record = collections.defaultdict(list)
    for dtype, (driver, shape, methods) in itertools.product(DTYPES, plan):
        print(f"{dtype} {driver} {shape}", file=sys.stderr)
        batch = problems.batch(driver, count, *shape, dtype, seed)
        for method in methods:
            record[f'`"{method}"`'] += _judge(batch, method, "numpy")
    return _report("method", record)


def sweep_routes(names, count, seed):
    """Print the record of "auto" on each route, and return the number of broken promises."""
    plan = [(name, ROUTE_SHAPE) for name in names]
    plan += [(name, ACROSS_SHAPE) for name in names if name in ("batch-jit", "tiles")]
    draw, record = functools.cache(problems.batch), collections.defaultdict(list)
    for (name, shape), driver, dtype in itertools.product(plan, DRIVERS, DTYPES):
        if name.startswith("weightings") and driver != "weighted":
            continue
        print(f"{dtype} {driver} {shape} {name}", file=sys.stderr)
        batch = draw(driver, count, *shape, dtype, seed, mild=count // 2)
        record[f"{name}, p = {shape[1]}"] += _judge(batch, "auto", name)
    return _report("route", record)


def sweep_sides(count, seed):
    """Print the record under side conditions, and return the number of broken promises."""
    seeds, record = range(seed, seed + SIDES_PER_COUNT * count), {}
    for kind in sides.KINDS:
        print(f"side conditions, {kind}", file=sys.stderr)
        record[kind] = [verdict for each in seeds for verdict in sides.judge(kind, each)]
    return _report("problems", record, [*VALID, Status.INFEASIBLE], "fits")


def _judge(batch, method, route):
    verdicts = promise.judge(batch, method, routes.ROUTES[route])
    for i, verdict in enumerate(verdicts):
        if verdict.fault:
            print(f"  {method}, problem {i}: {verdict}", file=sys.stderr)
    return verdicts


def _report(title, record, statuses=VALID, counted="problems"):
    rows = [
        [
            name,
            len(verdicts),
            *(sum(v.status == status for v in verdicts) for status in statuses),
            f"{max(v.error for v in verdicts):.2g}",
            sum(v.fault is not None for v in verdicts),
        ]
        for name, verdicts in record.items()
    ]
    names = [f"`{status.name}`" for status in statuses]
    table([title, counted, *names, "worst error / allowed", "broken promises"], rows)
    return sum(row[-1] for row in rows)


def nist_table(folder):
    sets = [nist.load(folder, name) for name in nist.NAMES]
    scores = {"limit": [s.limit for s in sets]}
    for method in ("precise", "auto"):
        scores[f'`lstsq`, `"{method}"`'] = [
            s.digits(jaxlsq.lstsq(s.design, s.y, method=method).coef) for s in sets
        ]
        scores[f'`fit`, `"{method}"`'] = [
            s.digits(jaxlsq.fit(s.features, s.y, intercept=s.intercept, method=method).params)
            for s in sets
        ]
    for name, solve in peers.installed().items():
        scores[name] = [s.digits(solve(s.design, s.y)) for s in sets]
    rows = [
        [name, *(f"{abs(d):.1f}" for d in (*row, np.mean(row)))] for name, row in scores.items()
    ]
    table(["", *nist.NAMES, "mean"], rows)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--only", choices=("sweep", "routes", "sides", "nist", "plot"))
    parser.add_argument(
        "--route", nargs="+", choices=routes.ROUTES, default=routes.ROUTES, help="default: all"
    )
    parser.add_argument("--count", type=int, default=128, help="problems in each batch")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=pathlib.Path, default="accuracy.png", metavar="FILE")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", routes.DEVICES)

    broken = sweep(args.count, args.seed) if args.only in (None, "sweep") else 0
    if args.only in (None, "routes"):
        broken += sweep_routes(args.route, args.count, args.seed)
    if args.only in (None, "sides"):
        broken += sweep_sides(args.count, args.seed)
    if args.only in (None, "nist"):
        if folder := os.environ.get("JAXLSQ_REFERENCE_DATA"):
            nist_table(pathlib.Path(folder))
        else:
            print("NIST skipped: JAXLSQ_REFERENCE_DATA is not set.")
    if args.only in (None, "plot"):
        plot.save(args.plot)
        print(f"Wrote {args.plot}")
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
