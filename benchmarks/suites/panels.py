"""Fixed effects and controls, from frames and NumPy arrays."""

import numpy as np

import jaxlsq
from benchmarks.harness import Bench, Contestant, Role
from benchmarks.scripts import panel

OURS = "jaxlsq"
MARKERS, PEOPLE, CONTROLS = 100_000, 2000, 10
# A projection by hand takes this many markers at a time, so that it too stays in the cache.
HAND_BLOCK = 1000


def run(bench: Bench) -> None:
    if "float64" not in bench.settings.dtypes:
        return
    two = bench.race("two effects 1000000", "float64", _effects(True), tolerance=panel.TOLERANCE)
    bench.figure(f"Speed-up ({two.name})", two.speedup(OURS), at_least=2)
    weak = bench.race("weakly connected effects 1000000", "float64", _effects(False, weak=True))
    bench.figure(f"Time over that ({weak.name})", weak.seconds(OURS) / two.seconds(OURS), at_most=2)
    if not bench.settings.quick:
        large = bench.race("ten times the effects", "float64", _effects(False, scale=10))
        growth = large.extra_bytes(OURS) / two.extra_bytes(OURS)
        bench.figure(f"Memory over that of a tenth ({large.name})", growth, at_most=11)
    scan = bench.race("controls 100000x2000x10", "float64", _scan())
    bench.figure(f"Time over the hand's ({scan.name})", 1 / scan.speedup(OURS), at_most=1.5)


def _effects(has_peer, **options):
    """The peer is checked against jaxlsq. On the weakly connected panel it does not converge."""
    frame = panel.data(**options)
    expected = panel.our_fit(frame)
    yield Contestant(OURS, Role.OURS, panel.our_fit, (frame,), expected)
    if has_peer:
        yield Contestant(
            "pyfixest", Role.SAFE, panel.their_fit, (frame,), expected, needs="pyfixest"
        )


def _our_scan(markers, y, controls):
    f = jaxlsq.fit(markers[..., None], y, controls=controls)
    return np.column_stack([f.coef, f.stderr])


def _by_hand(markers, y, controls):
    Q = np.linalg.qr(np.column_stack([np.ones(PEOPLE), controls])).Q
    y, found = y - Q @ (Q.T @ y), []
    for block in np.split(markers, MARKERS // HAND_BLOCK):
        left = block - (block @ Q) @ Q.T
        squares = np.vecdot(left, left)
        slope = left @ y / squares
        variance = (y @ y - slope**2 * squares) / (PEOPLE - CONTROLS - 2)
        found.append(np.column_stack([slope, np.sqrt(variance / squares)]))
    return np.concatenate(found)


def _scan():
    rng = np.random.default_rng(0)
    markers = rng.integers(0, 3, (MARKERS, PEOPLE), np.int8).astype(float)
    data = markers, rng.standard_normal(PEOPLE), rng.standard_normal((PEOPLE, CONTROLS))
    expected = _by_hand(*data)
    yield Contestant(OURS, Role.OURS, _our_scan, data, expected)
    yield Contestant("NumPy by hand", Role.SAFE, _by_hand, data, expected)
