"""The methods against each other and against their nearest peers; `vmap` against leading axes."""

import dataclasses

import jax

import jaxlsq
from benchmarks import contestants, libraries, problems
from benchmarks.contestants import AUTO, GELS, JNP, LINEAX
from benchmarks.harness import Bench
from benchmarks.problems import MEDIUM, SMALL, TINY

VMAP = "jaxlsq under vmap"
TARGETS = {TINY: 8, SMALL: 4}


def run(bench: Bench) -> None:
    for shape in bench.shapes([TINY, SMALL, MEDIUM], quick=[TINY]):
        for dtype in bench.settings.dtypes if shape in TARGETS else [bench.dtype()]:
            # Each method costs a compilation, so the cases in between run the default alone.
            every_method = dtype == bench.dtype() and (shape != SMALL or bench.settings.shapes)
            entrants = _contestants(bench, shape, dtype, every_method)
            race = bench.race(f"methods {shape}", dtype, entrants)
            case = f"({shape}, {dtype})"
            if shape in TARGETS:
                speed = race.speedup(AUTO, JNP, LINEAX)
                bench.figure(f"auto against JAX's peers {case}", speed, at_least=TARGETS[shape])
            speed = race.speedup("jaxlsq qr", LINEAX, GELS)
            bench.figure(f"qr against peers' QR {case}", speed, at_least=1)
            speed = race.speedup("jaxlsq pinv", JNP)
            bench.figure(f"pinv against {JNP} {case}", speed, at_least=3 if shape == TINY else 2)
            cost = race.seconds(VMAP) / race.seconds(AUTO)
            bench.figure(f"Time under vmap over leading axes {case}", cost, at_most=1.1)


def _contestants(bench, shape, dtype, every_method):
    problem = problems.plain(bench.rng(), shape, dtype)
    auto = contestants.ours(problem)
    yield auto
    if every_method:
        mapped = jax.vmap(jaxlsq.lstsq)
        yield dataclasses.replace(auto, name=VMAP, function=mapped, library=libraries.Jit)
        for method in ["cholesky", "qr", "pinv", "gd", "cg", "precise"]:
            yield contestants.ours(problem, method)
    yield contestants.jnp_peer(problem)
    yield from contestants.qr_peers(problem)
