"""Kinds of input on which least-squares tools go wrong: each alone, and among healthy problems."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlsq import FitWarning, Status, fit, lstsq
from tests.planted import BATCH, ITERATIVE

pytestmark = [
    pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning"),
]

a, b, x = np.array([1.0, 2, 3, 4]), np.array([0.0, 1, 1, 0]), np.arange(4.0)
t = 1.7e9 + 60 * x
DEFICIENT = Status.RANK_DEFICIENT
SLOT = 5


def columns(*values):
    return np.column_stack(np.broadcast_arrays(*values))


@dataclasses.dataclass
class Case:
    driver: object
    X: object
    y: object
    answer: object
    status: Status = Status.OK
    dtype: str = "float64"
    options: dict = dataclasses.field(default_factory=dict)
    fields: dict = dataclasses.field(default_factory=dict)
    """Other fields of the result, and their values."""

    def __post_init__(self):
        self.y = np.asarray(self.y, self.dtype)
        self.X = np.asarray(self.X, self.dtype).reshape(len(self.y), -1)

    def alone(self, **options):
        return self.driver(self.X, self.y, **self.options, **options)

    def batched(self, **options):
        """The result for this problem from the middle of a batch, whose others must be right."""
        count = BATCH if len(self.y) < 1000 else SLOT + 2
        rng = np.random.default_rng(0)
        X = rng.integers(-99, 100, (count, *self.X.shape)).astype(self.dtype)
        coef = rng.integers(1, 9, (count, X.shape[2], *self.y.shape[1:])).astype(self.dtype)
        y = np.einsum("bnp,bp...->bn...", X, coef)
        X[SLOT], y[SLOT] = self.X, self.y
        own = dict(self.options)
        if "ridge" in own:
            own["ridge"] = own["ridge"] * (np.arange(count) == SLOT)[:, None].astype(self.dtype)
        result = self.driver(X, y, **own, **options)
        healthy = np.arange(count) != SLOT
        assert (result.status[healthy] == Status.OK).all()
        np.testing.assert_allclose(result.coef[healthy], coef[healthy], rtol=self.rtol)
        names = [
            name for name in ("coef", "params", "status", *self.fields) if hasattr(result, name)
        ]
        return types.SimpleNamespace(**{name: getattr(result, name)[SLOT] for name in names})

    @property
    def rtol(self):
        return 1e-3 if self.dtype == "float32" else 1e-9

    def assert_right(self, result):
        params, answer = getattr(result, "params", result.coef), np.asarray(self.answer)
        assert isinstance(params, np.ndarray)
        assert params.shape == answer.shape
        np.testing.assert_array_less(
            np.abs(params - answer), self.rtol * np.where(answer == 0, 1, np.abs(answer))
        )


rows = np.arange(750)
group = rows % 3
long_X = np.tile([[1001, 2001], [1002, 2003], [1003, 2002], [1005, 2007]], (50000, 1))
repeated = np.tile(100 + x, 500)
huge_row = [[1, 0], [0, 1], [1e8, 1e8]], [1, 2, 3e8], [1, 2]
units = columns(1e7 * a, b), 1 + 2 * a + 3 * b, [1, 2e-7, 3]
unweighted = {"options": {"weights": np.array([1.0, 1, 1, 0])}, "fields": {"nobs": 3}}

CASES = {
    "textbook line": Case(fit, a, [2, 4, 5, 9], [-0.5, 2.2], fields={"rss": 1.8, "rank": 2}),
    "constant feature": Case(fit, [2, 2, 2], [1, 2, 6], [3, 0], DEFICIENT, fields={"rank": 1}),
    "constant beside ones": Case(lstsq, columns(1, [2, 2, 2]), [1, 2, 6], [0.6, 1.2], DEFICIENT),
    "centring residue": Case(fit, [0.1, 0.1, 0.1], [1, 2, 4], [7 / 3, 0], DEFICIENT),
    "repeated rows": Case(
        lstsq, columns(1, repeated), 7 + 2 * repeated, [7, 2], dtype="float32", fields={"rank": 2}
    ),
    "every dummy": Case(
        lstsq,
        columns(1, *np.eye(3)[:, group]),
        np.array([1, 2, 6])[group] + (-1) ** (rows // 3),
        [2.25, -1.25, -0.25, 3.75],
        DEFICIENT,
        fields={"rank": 3},
    ),
    "mixed units": Case(fit, *units),
    "mixed units, single": Case(fit, *units, dtype="float32"),
    "seconds": Case(fit, t, 10 + 3 * x, [10 - 85e6, 0.05]),
    "seconds beside ones": Case(lstsq, columns(1, t), 10 + 3 * x, [10 - 85e6, 0.05]),
    "milliseconds": Case(fit, 1000 * t, 10 + 3 * x, [10 - 85e6, 5e-5], dtype="int64"),
    "milliseconds beside ones": Case(
        lstsq, columns(1, 1000 * t), 10 + 3 * x, [10 - 85e6, 5e-5], dtype="int64"
    ),
    "long single sums": Case(fit, long_X, 5 + long_X @ [2, -1], [5, 2, -1], dtype="float32"),
    "singular Gram matrix": Case(
        lstsq, [[1, 1], [1e-4, 0], [0, 1e-4]], [3, 1e-4, 2e-4], [1, 2], dtype="float32"
    ),
    "huge row": Case(lstsq, *huge_row),
    "huge weight": Case(
        fit,
        [[1, 0], [0, 1], [1, 1]],
        [1, 2, 3],
        [1, 2],
        options={"weights": np.array([1, 1, 1e16]), "intercept": False},
    ),
    "proportional columns": Case(
        lstsq, [[1, 3], [2, 6], [3, 9]], [1, 0, 2], [0.05, 0.15], DEFICIENT, fields={"rank": 1}
    ),
    "complex": Case(lstsq, [1, 1j], [2 + 1j, -1 + 2j], [2 + 1j], dtype="complex128"),
    "free intercept": Case(fit, [-1, 0, 1], [9, 10, 11], [10, 0.5], options={"ridge": 2}),
    "gaps in one target": Case(
        fit,
        x,
        columns([1, 3, 2, 9], [np.nan, 1, 2, 3]),
        [[0.3, 0], [2.3, 1]],
        fields={"nobs": [4, 3]},
    ),
    "zero weight": Case(fit, x, [1, 3, 2, 9], [1.5, 0.5], **unweighted),
    "zero weight on NaN": Case(fit, x, [1, 3, 2, np.nan], [1.5, 0.5], **unweighted),
}
placements = pytest.mark.parametrize("solve", [Case.alone, Case.batched])


@placements
@pytest.mark.parametrize("name", CASES)
def test_default_settings_are_right(name, solve):
    case = CASES[name]
    if name == "huge weight" and solve is Case.batched:
        weights = np.ones((BATCH, 3))
        weights[SLOT] = case.options["weights"]
        case = dataclasses.replace(case, options={**case.options, "weights": weights})
    result = solve(case)
    case.assert_right(result)
    assert np.all(result.status == case.status)
    for field, value in case.fields.items():
        np.testing.assert_allclose(getattr(result, field), value, rtol=case.rtol)
    assert not jax.config.jax_enable_x64


def test_a_constant_feature_still_predicts():
    np.testing.assert_allclose(CASES["constant feature"].alone().predict([[2.0]]), 3, rtol=1e-9)


def test_cholesky_admits_a_singular_gram_matrix():
    result = CASES["singular Gram matrix"].batched(method="cholesky")
    assert result.status == Status.ILL_CONDITIONED


@pytest.mark.parametrize(
    ("case", "method"),
    [
        # At unit length the columns differ by 1e-8, which float32 cannot see.
        (Case(lstsq, *huge_row[:2], [1.5, 1.5], DEFICIENT, dtype="float32"), "auto"),
        (CASES["proportional columns"], "qr"),
    ],
    ids=["huge row, single", "proportional columns by QR"],
)
def test_a_lost_direction_is_flagged_and_the_norm_is_least(case, method):
    result = case.batched(method=method)
    assert result.status == DEFICIENT
    case.assert_right(result)


@pytest.mark.parametrize("method", ITERATIVE)
def test_mixed_units_cause_no_false_convergence(method):
    result = CASES["mixed units"].alone(method=method)
    assert result.status == Status.OK
    np.testing.assert_allclose(result.params, [1, 2e-7, 3], rtol=np.sqrt(np.finfo(float).eps))


@pytest.mark.parametrize("method", ITERATIVE)
@pytest.mark.parametrize(("dtype", "far"), [("float32", 1e4), ("float64", 1e12)])
def test_an_offset_does_not_mislead_the_iterations(method, dtype, far):
    u, v, noise = np.random.default_rng(0).normal(size=(3, 500, 40))
    # On this grid, adding an offset rounds nothing.
    X = np.round(np.stack([u, u + v / 10], -1) * 512) / 512
    y = (X @ [1, 2] + noise).astype(dtype)
    centred = X - X.mean(1, keepdims=True)
    lengths = np.linalg.norm(centred, axis=1)
    z = lengths * (np.linalg.pinv(centred) @ y[..., None])[..., 0]
    steps = []
    for offset in (0, 100, far, [0, far]):
        f = fit((X + offset).astype(dtype), y, method=method)
        assert (f.status == Status.OK).all()
        error, size = np.linalg.norm([lengths * f.coef - z, z], axis=-1)
        # A good QR may err by 10κ²·eps·‖r‖, where κ is about 20 and r is the noise.
        eps, kappa = np.finfo(dtype).eps, np.linalg.cond(centred / lengths[:, None])
        by_qr = 10 * kappa**2 * eps * np.linalg.norm(noise, axis=1)
        np.testing.assert_array_less(error, np.maximum(eps**0.5 * size, by_qr))
        steps.append(f.trace.steps.mean())
    assert max(steps) < 1.1 * min(steps)


@pytest.mark.parametrize("times", [t, 1000 * t.astype(int)], ids=["float64", "int64"])
def test_narrowing_beside_a_jax_array_names_the_column_and_the_cure(times):
    with pytest.raises(ValueError, match=r"(?is)column.*1.*(x64|NumPy)"):
        fit(columns(b.astype(times.dtype), times), jnp.asarray(10 + 3 * x))


def test_one_thermometer_in_two_units_is_one_feature():
    celsius = 310 + np.random.default_rng(0).uniform(-0.5, 0.5, 16)
    X = columns(celsius, 1.8 * celsius + 32)
    f = fit(X, 2 * celsius)
    assert (f.rank, f.status) == (2, DEFICIENT)
    np.testing.assert_allclose(f.coef, 2 * np.array([1, 1.8]) / (1 + 1.8**2), rtol=1e-9)


@pytest.mark.parametrize("method", ITERATIVE)
def test_the_iterations_do_not_fit_the_rounding_between_two_thermometers(method):
    rng = np.random.default_rng(0)
    celsius, y = 310 + rng.uniform(-0.5, 0.5, 16), rng.normal(size=16)
    X = columns(celsius, 1.8 * celsius + 32)
    f = fit(X, y, method=method)
    assert f.status == DEFICIENT
    line = np.polynomial.Polynomial.fit(celsius, y, 1)
    np.testing.assert_allclose(f.predict(X), line(celsius), rtol=0, atol=1e-9)


@pytest.mark.parametrize("method", ITERATIVE)
def test_the_iterations_fit_a_repeated_timestamp(method):
    f = fit(columns(1000 * t, 1000 * t, b), 3 * x + 2 * b + [1, -3, 3, -1], method=method)
    assert f.status == DEFICIENT
    np.testing.assert_allclose([f.coef[:2].sum(), f.coef[2], f.rss], [5e-5, 2, 20], rtol=1e-9)


def test_a_column_of_ones_earns_advice():
    with pytest.warns(FitWarning, match="intercept=False"):
        fit(columns(1, a), [2, 4, 5, 9])
