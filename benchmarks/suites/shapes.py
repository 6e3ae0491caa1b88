"""Well-conditioned batches of many shapes, from JAX and from NumPy arrays, against every peer."""

import math
import statistics

from benchmarks import contestants, libraries, machine, problems
from benchmarks.contestants import AUTO
from benchmarks.harness import Bench

FROM_NUMPY = "jaxlsq auto, from NumPy"


def run(bench: Bench) -> None:
    results = [
        (shape, dtype, _race(bench, shape, dtype))
        for shape, dtype in _cases(bench)
        if bench.wants(f"plain {shape}, {dtype}")
    ]
    (_gpu_targets if libraries.on_gpu() else _cpu_targets)(bench, results)
    memory = {r.name: r.extra_bytes(AUTO) / shape.bytes(dtype) for shape, dtype, r in results}
    _worst(bench, "Extra memory over the size of X", memory, at_most=0.25)
    compiles = {
        f"{race.name}, {entry.name}": entry.compile_seconds
        for _, _, race in results
        for entry in race.entries
        if entry.name in (AUTO, FROM_NUMPY)
    }
    _worst(bench, "Compile time", compiles, at_most=3, unit=" s")


def _cases(bench):
    settings = bench.settings
    table = bench.shapes(problems.TABLE, quick=[problems.TINY])
    yield from ((shape, dtype) for dtype in settings.dtypes for shape in table)
    if not settings.shapes:
        drawn = problems.drawn_shapes(bench.rng())
        for i, shape in enumerate(drawn[2:3] if settings.quick else drawn):
            yield shape, settings.dtypes[(i + settings.seed) % len(settings.dtypes)]


def _race(bench, shape, dtype):
    problem = problems.plain(bench.rng(), shape, dtype)
    entrants = [
        contestants.ours(problem),
        contestants.ours(problem, name=FROM_NUMPY, library=libraries.NumPy),
        *contestants.safe_peers(problem),
        *contestants.unguarded(problem),
    ]
    return bench.race(f"plain {shape}", dtype, entrants, floor=machine.floor(shape, dtype))


def _cpu_targets(bench, results):
    for label, name, mean, least in [
        ("JAX arrays", AUTO, 7, 2),
        ("NumPy arrays", FROM_NUMPY, 5, 2),
    ]:
        speeds = _measured({race.name: race.speedup(name) for _, _, race in results})
        if speeds:
            figure = f"{label}, geometric mean of {len(speeds)} cases"
            bench.figure(figure, statistics.geometric_mean(speeds.values()), at_least=mean)
        _worst(bench, label, speeds, at_least=least)
    narrow = {r.name: r.speedup(AUTO) for s, _, r in results if s.batch > 1 and s.p <= 4}
    _worst(bench, "Batches with p ≤ 4", narrow, at_least=12)


def _gpu_targets(bench, results):
    batches = {race.name: race.speedup(AUTO) for shape, _, race in results if shape.batch > 1}
    _worst(bench, "Batches on the GPU", batches, at_least=10)
    shares = {
        race.name: machine.read_seconds(shape, dtype) / race.seconds(AUTO)
        for shape, dtype, race in results
        if shape.p <= 8
    }
    _worst(bench, "Share of memory bandwidth at p ≤ 8", shares, at_least=0.5, unit="")


def _measured(values):
    return {case: value for case, value in values.items() if not math.isnan(value)}


def _worst(bench, label, values, **target):
    if values := _measured(values):
        case = (max if "at_most" in target else min)(values, key=values.get)
        bench.figure(f"{label}, worst ({case})", values[case], **target)
