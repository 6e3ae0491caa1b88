"""The duality gap of an elastic net: a bound on how far its objective is above the least.

With weights that sum to 1, the objective is `½ Σ wᵢrᵢ² + l1·‖β‖₁ + ½ l2·‖β‖²`. That is a lasso
whose residual has the squared length `ρ = Σ wᵢrᵢ² + l2·‖β‖²`, and the product `g = XᵀWr − l2·β`
with the columns. Scaled by `s = min(1, l1 / ‖g‖∞)` the residual is a point of the dual, and

    gap = ½ (1 − s)² ρ + l1·‖β‖₁ − s·βᵀg

With l1 = 0 that bound is useless, and the curvature gives `‖g‖² / (2·l2)`. With no penalty at all
there is no bound, and `‖g‖²` stands in. Under β ≥ 0, a negative entry of g counts for nothing in
`‖g‖∞`, nor in `‖g‖²` where β is 0.
"""

from typing import Any

import numpy as np


def duality_gap(
    X: Any, r: np.ndarray, w: np.ndarray, coef: np.ndarray, l1: float, l2: float, *, positive: bool
) -> np.ndarray:
    """`[k]`, from the residuals `r` `[n, k]`, the weights `w` `[n]` and `coef` `[p, k]`."""
    g = X.T @ (w[:, None] * r) - l2 * coef
    pull = np.maximum(g, 0) if positive else abs(g)
    if l1 == 0:
        return (np.where(coef == 0, pull, g) ** 2).sum(0) / (2 * l2 or 1)
    s = l1 / np.maximum(pull.max(0), l1)
    rho = w @ r**2 + l2 * (coef**2).sum(0)
    gap = (1 - s) ** 2 * rho / 2 + (l1 * abs(coef) - s * coef * g).sum(0)
    return np.maximum(gap, 0)
