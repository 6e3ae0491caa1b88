"""A dense preconditioner for the effects of a weakly connected panel, on the host.

With the first factor removed, the others have the Gram matrix `S = D₂ᵀWD₂ − Cᵀ diag(1/W₁) C`, where
C holds the weight that each level of the first shares with each of theirs. C is sparse, so the
product is summed over the pairs of cells in each of its rows.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._kernels import sizes
from .._kernels.factorisations import inverse_cholesky

# S is singular, so this share of each level's weight is added. It is well over the rounding of S.
DAMPING = 1e-12


def inverse_root(
    codes: Sequence[np.ndarray], counts: Sequence[int], w: np.ndarray | None
) -> np.ndarray | None:
    """W with `W Wᵀ ≈ S⁻¹`, for `codes` `[n]` of factors with so many levels; None if too dear."""
    first, size = codes[0], sum(counts[1:])
    others = [
        own + start for own, start in zip(codes[1:], np.cumsum([0, *counts[1:-1]]), strict=True)
    ]
    weights = np.ones(len(first)) if w is None else w.astype(float)
    group, level, shared = _cells(first, others, weights, size)
    if np.square(np.bincount(group).astype(float)).sum() > sizes.SCHUR_PAIRS * len(first) + size**2:
        return None

    S: Any = np.zeros(size * size)  # Its upper triangle, with half the diagonal.
    for a, b in itertools.combinations_with_replacement(others, 2):
        np.add.at(S, a * size + b, weights / 2 if a is b else weights)
    scale = np.sqrt(2 * S[:: size + 1])
    share = shared / np.bincount(first, weights)[group]
    np.subtract.at(S, level * (size + 1), share * shared / 2)
    left = np.arange(len(group))
    for gap in itertools.count(1):
        left = left[left + gap < len(group)]
        if not len(left := left[group[left] == group[left + gap]]):
            break
        np.subtract.at(S, level[left] * size + level[left + gap], share[left] * shared[left + gap])

    S = S.reshape(size, size)
    S = S + S.T
    damping = np.where(scale > 0, DAMPING * scale**2, 1)
    S[np.diag_indices(size)] += damping
    root = np.asarray(inverse_cholesky(S))
    # A column that only the damping holds up is a null vector, and would magnify rounding.
    root[:, np.einsum("i,ij,ij->j", damping, root, root) > 0.5] = 0
    return root if np.isfinite(root.diagonal()).all() else None


def _cells(
    first: np.ndarray, others: list[np.ndarray], weights: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The entries of C that are not zero, in order: their rows, their columns and their values."""
    keys = np.concatenate([first * size + own for own in others])
    order = keys.argsort(kind="stable")  # Panels mostly come in order, which this sort exploits.
    keys = keys[order]
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    shared = np.add.reduceat(weights.take(order, mode="wrap"), starts)
    return *np.divmod(keys[starts][shared > 0], size), shared[shared > 0]
