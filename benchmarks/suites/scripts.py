"""Whole scripts, each in a fresh process with no compilation cache, imports and data counted.

The scripts are in `benchmarks/scripts`, and use the jaxlsq of the current directory.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import ROUNDS, Bench, Entry, Race, Role, worst_error
from benchmarks.report import SCRIPT
from benchmarks.scripts import panel

OURS = "jaxlsq"
# statsmodels' RLM stops on the change in its loss, which leaves about this much in its answer.
ROBUST_TOLERANCE = 1e-5
# These would deny a script its bytecode, hide the current directory, or change what JAX compiles.
UNSET = [
    "PYTHONDONTWRITEBYTECODE",
    "PYTHONSAFEPATH",
    "JAX_COMPILATION_CACHE_DIR",
    "JAX_DISABLE_MOST_OPTIMIZATIONS",
    "JAX_ENABLE_X64",
]


class Script(NamedTuple):
    """The functions `ours` and `peer` of a module, each with `suffix` after its name."""

    case: str
    module: str
    peer: str
    needs: tuple[str, ...] = ()
    suffix: str = ""
    tolerance: float = 1e-8
    target: float = 1


STATSMODELS, SKLEARN = ("statsmodels",), ("sklearn",)
HEADLINE = [
    Script("clustered formulas 4000", "clustered", "statsmodels", (*STATSMODELS, "formulaic")),
    Script("collinear diagnostics 300x5", "collinear", "statsmodels", STATSMODELS),
    Script("batch 200000x40x4", "batch", "NumPy loop"),
    Script("p-values of 15000 targets", "targets", "statsmodels loop", STATSMODELS),
    Script("HC1 1000000x20", "tall", "statsmodels", STATSMODELS),
    Script("10000 groups", "groups", "pandas and NumPy", ("pandas",)),
    Script("200000 windows", "windows", "statsmodels RollingOLS", STATSMODELS),
    Script("ridge_cv 20000x200", "ridge", "scikit-learn RidgeCV", SKLEARN),
]
OTHERS = [
    *(
        Script(case, "robust", "statsmodels RLM", STATSMODELS, suffix, ROBUST_TOLERANCE)
        for case, suffix in [("fit_robust 2000x5", "_one"), ("fit_robust 500x200x5", "_batch")]
    ),
    Script("non-negative 100000x50x6", "unmixing", "SciPy nnls loop", ("scipy",)),
    Script("lasso 5000x100x10", "lasso", "scikit-learn loop", SKLEARN),
    Script(
        "two effects 1000000",
        "panel",
        "pyfixest",
        ("pyfixest",),
        tolerance=panel.TOLERANCE,
        target=2,
    ),
    Script("sparse 1000000x50000", "compressed", "SciPy lsmr", ("scipy",)),
    Script("trend 240x180x360", "trend", "xarray polyfit", ("xarray",)),
    Script("fit_stream 20x200000x16", "stream", "NumPy QR loop"),
    *(
        Script(f"estimator {name} 20000x50", "estimators", "scikit-learn", SKLEARN, suffix)
        for name, suffix in [
            ("LinearRegression", "_linear"),
            ("Ridge", "_ridge"),
            ("RidgeCV", "_ridge_cv"),
            ("Lasso", "_lasso"),
        ]
    ),
]
JNP = "vmap(jnp.linalg.lstsq)"
# Each with the most that its time may be, as a multiple of the peer's.
FIRST_CALLS = {
    Script("first lstsq 20000x64x6", "first_calls", JNP, suffix="_solve"): 3,
    Script("first jit(grad) 20000x64x6", "first_calls", JNP, suffix="_gradient"): 5,
}


def run(bench: Bench) -> None:
    def speedup(script: Script) -> float:
        race = _race(bench, SCRIPT + script.case, script)
        bench.figure(f"Speed-up ({race.name})", race.speedup(OURS), at_least=script.target)
        return race.speedup(OURS)

    if "float64" not in bench.settings.dtypes:
        return
    # One script that is left out or wrong makes the mean NaN, so that it is not reported.
    mean = math.prod(map(speedup, HEADLINE)) ** (1 / len(HEADLINE))
    bench.figure("Speed-up (geometric mean of the first eight scripts)", mean, at_least=2.5)
    for script in OTHERS:
        speedup(script)
    for script, target in FIRST_CALLS.items():
        race = _race(bench, script.case, script)
        bench.figure(f"Time over the peer's ({race.name})", 1 / race.speedup(OURS), at_most=target)


def _race(bench: Bench, case: str, script: Script) -> Race:
    race = Race(f"{case}, float64", [])
    sides = {"ours": Entry(OURS, Role.OURS), "peer": Entry(script.peer, Role.SAFE)}
    if not bench.wants(race.name) or not all(bench.has(race.name, m) for m in script.needs):
        return race
    sides = {side: entry for side, entry in sides.items() if bench.admits(entry.name)}
    if not sides:
        return race

    answers = {}
    # The first round is not timed: it leaves the bytecode written and the libraries in memory.
    for counts in [False] + [True] * (1 if bench.settings.quick else ROUNDS):
        for side, entry in sides.items():
            if entry.fault:
                continue
            try:
                seconds, answers[side] = _launch(script.module, side + script.suffix)
            except subprocess.CalledProcessError as error:
                print(error.stderr, file=sys.stderr)
                entry.fault = f"exited with {error.returncode}"
                continue
            if counts:
                entry.times.append(seconds)

    if len(answers) == 2:
        ours, whole = sides["ours"], answers["ours"].shape == answers["peer"].shape
        ours.error = worst_error(answers["ours"], answers["peer"]) if whole else math.inf
        if not ours.error <= script.tolerance:
            ours.fault = "differs from the peer"
    race.entries = list(sides.values())
    bench.record(race)
    return race


def _launch(module: str, function: str) -> tuple[float, np.ndarray]:
    """The seconds that one side takes in a process of its own, and its answer."""
    env = {name: value for name, value in os.environ.items() if name not in UNSET}
    env["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "answer.npz"
        command = [sys.executable, "-m", "benchmarks.scripts", module, function, path]
        start = time.perf_counter()
        subprocess.run(command, env=env, check=True, capture_output=True, text=True)
        seconds = time.perf_counter() - start
        with np.load(path) as saved:
            return float(saved.get("seconds", seconds)), saved["answer"]
