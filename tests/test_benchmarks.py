"""The benchmark's harness must not give credit for a wrong answer."""

import json
import math

import numpy as np
import pytest

from benchmarks import problems, report
from benchmarks.harness import Bench, Contestant, Role, Settings, worst_error

EXPECTED = np.array([[3.0, 4.0], [np.nan, np.nan], [0.0, 0.0], [1.0, 1.0]])


def contestant(name, role, function, **options):
    return Contestant(name, role, function, [EXPECTED], EXPECTED, **options)


def test_error_is_relative_to_the_worst_problem_and_needs_the_same_nans():
    offsets = np.array([[0.3, 0.4], [0, 0], [0.01, 0], [0, 0]])
    assert worst_error(EXPECTED + offsets, EXPECTED) == pytest.approx(0.1)
    assert worst_error(np.nan_to_num(EXPECTED), EXPECTED) == math.inf
    assert worst_error(EXPECTED * np.nan, EXPECTED) == math.inf
    assert worst_error(EXPECTED[:, :1], EXPECTED) == math.inf


def test_only_sound_contestants_count(tmp_path):
    bench = Bench(Settings(seconds=0))
    entrants = [
        contestant("right", Role.OURS, np.copy),
        contestant("wrong", Role.OURS, np.negative),
        contestant("lazy", Role.SAFE, lambda a: a[:1]),
        contestant("broken", Role.SAFE, np.linalg.inv),
        contestant("absent", Role.SAFE, np.copy, needs="no_such_peer"),
        contestant("sampled", Role.SAFE, lambda a: a[:1], share=0.25),
    ]
    race = bench.race("case", "float64", entrants)
    assert race.fastest() == race.seconds("sampled")
    assert all(math.isnan(race.seconds(name)) for name in ["wrong", "lazy", "broken", "absent"])
    assert bench.failures == ["case, float64: wrong: wrong answer"]

    bench.figure("unmeasured", race.speedup("wrong"), at_least=1)
    bench.figure("too slow", 1.5, at_least=2)
    bench.figure("small enough", 1.5, at_most=2)
    data, text, *_ = report.write(tmp_path, {}, bench)
    figures = json.loads(data.read_text(), parse_constant=pytest.fail)["figures"]
    assert {f["name"]: f["met"] for f in figures} == {"too slow": False, "small enough": True}
    assert "no_such_peer is not installed" in text.read_text(encoding="utf-8")


def test_correlated_columns_have_the_stated_condition_number():
    X, y, coef = problems.correlated(np.random.default_rng(0), problems.Shape(2, 5000, 4), 1e3)
    np.testing.assert_allclose(np.linalg.cond(X), 1e3, rtol=0.1)
    np.testing.assert_allclose(coef[1], np.linalg.lstsq(X[1], y[1])[0], rtol=1e-9)
