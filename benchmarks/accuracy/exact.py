"""The exact solution of a floating-point problem, by mpmath, and the error allowed around it."""

import dataclasses

import mpmath as mp
import numpy as np

# A pivot of the unit-diagonal Gram matrix under this is an exact dependence: κ would be 2¹⁶⁰.
NULL_PIVOT = mp.ldexp(1, -320)
BITS = 512


@dataclasses.dataclass(frozen=True)
class Exact:
    """One problem's solution, and the geometry of its centred, weighted, penalised columns."""

    coef: np.ndarray
    intercept: float
    lengths: np.ndarray
    means: np.ndarray
    weight: float
    R: np.ndarray
    """`[rank, p]`, with RᵀR the Gram matrix of the columns scaled to unit length."""
    residual: float

    @property
    def rank(self):
        return len(self.R)

    @property
    def cond(self):
        return np.linalg.cond(self.R) if self.rank else 1.0

    @property
    def uncentred_floor(self):
        """The least singular value once the columns are divided by their uncentred lengths."""
        with np.errstate(invalid="ignore"):
            shrink = self.lengths / np.hypot(self.lengths, self.means * np.sqrt(self.weight))
        return np.linalg.svd(self.R * np.nan_to_num(shrink), compute_uv=False).min(initial=1)

    @property
    def size(self):
        return norm(self.lengths * self.coef)

    def repeated(self, times):
        """The solution once every row occurs so many times, and the ridge is as much larger."""
        root = np.sqrt(times)
        return dataclasses.replace(
            self,
            lengths=root * self.lengths,
            weight=times * self.weight,
            residual=root * self.residual,
        )

    def allowance(self, eps):
        """What a good QR may lose, in the coefficients of the scaled columns."""
        return eps * ((1000 + 10 * self.cond) * self.size + 10 * self.cond**2 * self.residual)


def norm(v):
    """The Euclidean norm, safe from overflow."""
    return np.hypot.reduce(v, initial=0)


def solve(X, y, *, intercept=False, weights=None, ridge=None):
    """Minimise Σ w(y − intercept − X·coef)² + Σ ridge·coef², taking the least ‖coef‖."""
    n, p = X.shape
    exponents = np.frexp(np.abs(X).max(0) + (0 if ridge is None else np.sqrt(ridge)))[1]
    # The least-norm step squares the ratio of the columns' scales.
    with mp.workprec(BITS + 2 * int(np.ptp(exponents))):
        columns = [[mp.mpf(v) for v in column] for column in (*X.T.tolist(), y.tolist())]
        w = [mp.mpf(v) for v in (np.ones(n) if weights is None else weights).tolist()]
        means = [_mean(c, w) if intercept else 0 for c in columns]
        centred = [[v - mean for v in c] for c, mean in zip(columns, means, strict=True)]
        weighted = [[a * b for a, b in zip(w, c, strict=True)] for c in centred]
        gram = np.empty((p + 1, p + 1), object)
        for i, j in zip(*np.triu_indices(p + 1), strict=True):
            gram[i, j] = gram[j, i] = mp.fdot(weighted[i], centred[j])
        for j in range(p if ridge is not None else 0):
            gram[j, j] += float(ridge[j])

        lengths = np.array([mp.sqrt(gram[j, j]) for j in range(p)])
        divisors = np.array([length or mp.mpf(1) for length in lengths])
        scale = np.append(divisors, mp.mpf(1))
        factor, rss = _pivoted_cholesky(gram / np.outer(scale, scale))
        R, projection = factor[:, :p], factor[:, p]
        if len(R) == p:
            coef = _solve(R, projection) / divisors
        else:
            M = R * lengths
            coef = M.T @ _solve(M @ M.T, projection) if len(R) else np.zeros(p)
        return Exact(
            coef.astype(float),
            float(means[p] - mp.fdot(means[:p], coef)),
            lengths.astype(float),
            np.array(means[:p], float),
            float(mp.fsum(w)),
            R.astype(float),
            float(mp.sqrt(abs(rss))),
        )


def _mean(values, weights):
    """Relative to a row that counts, so that a constant column centres to exactly zero."""
    anchor = values[np.argmax(weights)]
    return anchor + mp.fdot(weights, [v - anchor for v in values]) / mp.fsum(weights)


def _pivoted_cholesky(gram):
    """The factor's nonzero rows, never pivoting on the last column, and what is left of that."""
    rows = []
    for _ in range(len(gram) - 1):
        j = gram.diagonal()[:-1].argmax()
        if gram[j, j] < NULL_PIVOT:
            break
        rows.append(gram[j] / mp.sqrt(gram[j, j]))
        gram = gram - np.outer(rows[-1], rows[-1])
    return np.array(rows, object).reshape(len(rows), len(gram)), gram[-1, -1]


def _solve(A, b):
    return np.array(list(mp.lu_solve(mp.matrix(A.tolist()), b.tolist())))
