"""The suites, in the order in which they run.

A suite is a module with `run(bench: Bench)`. It calls `bench.race` for each case, with a generator
of `Contestant`s, and `bench.figure` for each number that has a target.
"""

import importlib

_NAMES = [
    "scripts",
    "shapes",
    "methods",
    "hard",
    "workloads",
    "layers",
    "scaling",
    "small",
    "models",
    "sides",
    "panels",
    "sparse",
    "inference",
    "tables",
    "cubes",
]

SUITES = {name: importlib.import_module(f"{__name__}.{name}") for name in _NAMES}
