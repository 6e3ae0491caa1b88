"""How `bounds`, `constraints` and `lasso` are read."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxlsq
from jaxlsq._inputs.equations import read_equations

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(20, 3)), columns=["a", "b", "c"])
Y = FRAME @ [1, -1, 2] + RNG.normal(size=20)
NAMES = ["a", "b", "a:b", "C(g)[T.x y]", "I(a - 1)", "2020", "e"]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("a + b = 1", [[1, 1, 0, 0, 0, 0, 0, 1]]),
        ("2*(a - a:b)/4 + 1 == -b", [[0.5, 1, -0.5, 0, 0, 0, 0, -1]]),
        ("C(g)[T.x y] = I(a - 1) = 1e-2", [[0, 0, 0, 1, -1, 0, 0, 0], [0, 0, 0, 0, 1, 0, 0, 0.01]]),
        ("`2020` = 2020, e*1e2 = 0", [[0, 0, 0, 0, 0, 1, 0, 2020], [0, 0, 0, 0, 0, 0, 100, 0]]),
        (" + ".join(["a"] * 1500) + " = 0", [[1500, 0, 0, 0, 0, 0, 0, 0]]),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_equations(text, rows):
    assert_array_equal(np.column_stack(read_equations("constraints", [text], NAMES)), rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constraints": "a + d = 1"}, "no coefficient is named 'd'; they are a, b, c"),
        ({"constraints": "Intercept = 1"}, "no coefficient is named 'Intercept'"),
        ({"constraints": "a*b = 1"}, "not linear"),
        ({"constraints": "a/0 = 1"}, "divides by zero"),
        ({"constraints": "a >= 0"}, "use bounds"),
        ({"constraints": "a = 1 # b = 2"}, "not an equation"),
        ({"constraints": (FRAME[:2], Y[1::-1])}, "index"),
        ({"constraints": "a + b"}, "no '='"),
        ({"constraints": "a + = 1"}, "not an equation"),
        ({"constraints": "print('run') = 1"}, "no coefficient is named"),
        ({"constraints": (np.ones(4), 1)}, "none for the intercept"),
        ({"constraints": (np.ones(3), [1, 2])}, "add a last axis"),
        ({"constraints": np.ones(3)}, r"must be a pair \(A, b\)"),
        ({"constraints": (FRAME[:1].rename(columns={"a": "A"}), 0)}, "is named 'A'"),
        ({"bounds": 0}, r"must be a pair \(lower, upper\)"),
        ({"bounds": [(0, 1)] * 3}, "list of 3"),
        ({"bounds": ([0, 0], None)}, "the lower bound must be a scalar or have shape"),
        ({"bounds": (0, {"z": 1})}, "in the upper bound, no coefficient is named 'z'"),
        ({"bounds": (np.zeros((2, 1)), np.ones((3, 1)))}, "do not broadcast"),
        ({"bounds": (1j, None)}, "must be real"),
        ({"lasso": -1}, "lasso must be finite and not negative"),
        *(({"lasso": 1, "method": m}, f"method='{m}' cannot") for m in ("cholesky", "gd", "cg")),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxlsq.fit(FRAME, Y, **options)


def test_what_could_be_misread_or_ignored_is_refused():
    with pytest.raises(TypeError, match="one for each coefficient"):
        jaxlsq.fit(FRAME[["a", "b"]], Y, bounds=[(0, 1), (0, 2)])
    with pytest.raises(TypeError, match="real data"):
        jaxlsq.lstsq(FRAME.to_numpy(), Y.to_numpy() * 1j, bounds=(0, None))
    with pytest.raises(ValueError, match="for the 2 groups"):
        jaxlsq.fit_groups(FRAME, Y, np.arange(20) % 2, lasso=np.ones((3, 1)))


def test_a_stream_reports_a_mistake_before_it_is_spent():
    chunks = iter([(FRAME, Y)] * 3)
    with pytest.raises(ValueError, match=r"^constraints cannot be read"):
        jaxlsq.fit_stream(chunks, constraints="z = 0")
    assert len(list(chunks)) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"bounds": ([None, 0, None], None), "constraints": ([1, 0, 2], 1)},
        {"bounds": ({"b": 0}, None), "constraints": ([pd.Series({"c": 2, "b": 0, "a": 1})], [1])},
        {"bounds": ({"b": 0}, None), "constraints": "a + 2*c = 1"},
        {"bounds": (pd.Series({"b": 0}), np.inf), "constraints": ({"c": 2, "a": 1}, 1)},
        {"bounds": [{"b": 0}, {}], "constraints": (pd.DataFrame({"c": [2], "b": 0, "a": 1}), [1])},
    ],
)
def test_names_and_gaps_mean_what_arrays_do(options):
    # With b held at 0 and a = 1 − 2c, one regression on c is left.
    slope, intercept = np.polyfit(FRAME.c - 2 * FRAME.a, Y - FRAME.a, 1)
    fits = [
        jaxlsq.fit(FRAME, Y, **options),
        jaxlsq.ols("y ~ a + b + c", FRAME.assign(y=Y), **options),
        jaxlsq.fit_groups(FRAME, Y, np.zeros(20, int), **options)[0],
        jaxlsq.RowSummary.of(FRAME, Y).fit(**options),
    ]
    for f in fits:
        assert_allclose(f.params, [intercept, 1 - 2 * slope, 0, slope], 1e-12)
        assert f.active.tolist() == [False, True, False]


def test_empty_shapes():
    assert jaxlsq.fit(None, Y, bounds=(0, None)).intercept == pytest.approx(Y.mean())
    f = jaxlsq.fit(np.ones((0, 5, 2)), np.ones((0, 5)), lasso=1, constraints=([1, 1], 1))
    assert f.coef.shape == f.active.shape == (0, 2)
    assert not jaxlsq.fit(FRAME, Y, constraints=[]).active.any()
