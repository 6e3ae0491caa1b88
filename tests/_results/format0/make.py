"""One of each result. Run with the first release (commit f508185), this wrote the pickles here."""

import pickle
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxlsq
from jaxlsq.sklearn import LinearRegression, Ridge, RidgeCV

ROWS = np.arange(24)
X = np.stack([np.sin(ROWS), np.cos(3.0 * ROWS) + 2], -1)
Y = np.stack([1 + X @ [2, -1] + np.sin(ROWS**2), X @ [0.5, 3] + np.cos(ROWS**3)], -1)
y, w = Y[:, 0], 1.0 + ROWS % 3
FIRM = np.array(["acme", "bolt", "cask"])[ROWS // 8]
DAYS = np.datetime64("2020-01-01") + (2 * ROWS).astype("m8[D]")
FRAME = pd.DataFrame({"y": y, "z": Y[:, 1], "a": X[:, 0], "b": X[:, 1], "w": w, "firm": FIRM})
FORMULA = "y ~ C(firm, contr.sum) + bs(a, df=4) + center(b)"
PENALTIES = [0.1, 1.0, 10.0]
OUTLYING = Y + 30 * (ROWS == 5)[:, None]


def chunk_error():
    try:
        jaxlsq.fit_stream([(X[:10], y[:10]), (X[10:], y[:3])])
    except jaxlsq.ChunkError as error:
        return error


def in_float64():
    with jax.enable_x64():
        return jaxlsq.fit(jnp.asarray(X), jnp.asarray(y))


def row_summary():
    first, second, third = (jaxlsq.RowSummary.of(X[i::3], Y[i::3], w[i::3]) for i in range(3))
    return first + second + third


MAKERS = {
    "solution": lambda: jaxlsq.lstsq(X, Y[:, [0, 1, 0]]),
    "descent": lambda: jaxlsq.lstsq(X, y, method=jaxlsq.GradientDescent()),
    "fit": lambda: jaxlsq.fit(X, Y, weights=w, cov="HC1"),
    "collinear": lambda: jaxlsq.fit(X[:, [0, 1, 1]], y),
    "no_covariance": lambda: jaxlsq.fit(X, y, cov=None),
    "jax": lambda: jaxlsq.fit(jnp.asarray(X), jnp.asarray(Y)),
    "jax_float64": in_float64,
    "formula": lambda: jaxlsq.ols(FORMULA, FRAME, weights="w", cov=jaxlsq.Cluster(ROWS % 6)),
    "groups": lambda: jaxlsq.ols("y + z ~ a", FRAME, by="firm"),
    "windows": lambda: jaxlsq.fit_rolling(X, y, "12d", time=DAYS, min_obs=5),
    "robust": lambda: jaxlsq.fit_robust(X, OUTLYING),
    "ridge_path": lambda: jaxlsq.ridge_cv(X, y, PENALTIES),
    "test": lambda: jaxlsq.fit(X, y).test("x0", 1.5),
    "diagnostics": lambda: jaxlsq.diagnose(jaxlsq.fit(X, Y), X, Y),
    "gradient_check": lambda: jaxlsq.check_gradient(lambda v: v @ v, lambda v: 2 * v, [1, 2]),
    "report": lambda: jaxlsq.fit(X, y).summary(),
    "row_summary": row_summary,
    "mean_summary": lambda: jaxlsq.RowSummary.of(None, y),
    "chunk_error": chunk_error,
    "options": lambda: [
        jaxlsq.HAC(3, correction=True),
        jaxlsq.Cluster(FIRM, correction=False),
        jaxlsq.GradientDescent(step=0.5, start=[1, 2]),
        jaxlsq.ConjugateGradient(max_steps=7),
        jaxlsq.Status.TOO_FEW_ROWS,
    ],
    "estimators": lambda: [
        LinearRegression().fit(X, y),
        Ridge(2.0).fit(X, y),
        RidgeCV(PENALTIES).fit(X, y),
    ],
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxlsq.FitWarning)
    for name, make in MAKERS.items():
        Path(__file__).with_name(f"{name}.pickle").write_bytes(pickle.dumps(make(), 4))
