"""Time jaxlsq against its peers, and print each figure beside its target.

Writes speed.json, speed.md and two charts. Exits with 1 if jaxlsq fails or answers wrongly;
a missed target is reported, but is not an error.
"""

import argparse
import os
import sys
from pathlib import Path

from benchmarks import machine, report
from benchmarks.harness import Bench, Settings
from benchmarks.problems import Shape
from benchmarks.suites import SUITES

QUICK_SUITES = ["shapes", "methods", "hard", "small"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="fewer suites, shapes and repeats, in float64")
    add("--suite", nargs="+", choices=SUITES, help=f"default: all, or {QUICK_SUITES} if quick")
    add("--case", nargs="+", default=[], metavar="TEXT", help="cases with one of these in the name")
    add("--only", nargs="+", default=[], metavar="TEXT", help="contestants, chosen the same way")
    add("--shape", nargs="+", default=[], type=Shape.parse, metavar="BxNxP", help="other shapes")
    add("--dtype", nargs="+", choices=["float64", "float32"], help="default: both")
    add("--seconds", type=float, help="time spent on each contestant's repeats (default: 0.3)")
    add("--seed", type=int, default=0, help="of the data and of the drawn shapes")
    add("--output", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    return parser


def main() -> int:
    args = _parser().parse_args()
    # JAX would otherwise claim most of a GPU, which the peers need too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    settings = Settings(
        quick=args.quick,
        cases=args.case,
        only=args.only,
        shapes=args.shape,
        dtypes=args.dtype or (["float64"] if args.quick else ["float64", "float32"]),
        seconds=args.seconds or (0.1 if args.quick else 0.3),
        seed=args.seed,
    )
    args.output.mkdir(parents=True, exist_ok=True)
    about = machine.describe()
    print(report.header(about), flush=True)
    bench = Bench(settings, on_race=lambda race: print(report.race_table(race), flush=True))
    try:
        for name in args.suite or (QUICK_SUITES if args.quick else SUITES):
            SUITES[name].run(bench)
    finally:
        print(report.summary(bench))
        print("Wrote", *report.write(args.output, about, bench))
    return 1 if bench.failures else 0


if __name__ == "__main__":
    sys.exit(main())
