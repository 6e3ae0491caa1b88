"""Read a SciPy sparse X, and refuse what cannot be done with one."""

import sys
from typing import Any

import numpy as np

from .._kernels import sizes
from .._kernels.compressed import Compressed
from .._methods.cg import ConjugateGradient
from .._methods.gd import GradientDescent
from .._methods.solve import METHODS, Method
from .._statistics.sandwich import HAC, HC, Kind


def is_sparse(value: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return isinstance(value, Compressed) or (sparse is not None and sparse.issparse(value))


def compress(X: Any) -> Any:
    """A matrix of any format, which is never written to. One with no cells is given as an array."""
    if isinstance(X, Compressed):
        return X
    if X.ndim > 2:
        raise ValueError(f"a sparse X must have shape [n, p], with no batch; got {X.shape}")
    if X.dtype.kind == "c":
        raise TypeError(f"a sparse X must be real, got dtype {X.dtype}")
    if 0 in X.shape:
        return np.zeros(X.shape, X.dtype)
    X = X.reshape(-1, 1) if X.ndim == 1 else X
    if X.dtype.kind in "iu" and X.dtype.itemsize < 8:  # Entries that are stored twice add up.
        X = X.astype(float)
    csr = sys.modules["scipy.sparse"].csr_array(X)
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    return Compressed(csr).rows(0, X.shape[0])  # SciPy may keep spare room after the entries.


def method_for_sparse(method: Method, features: int, cov: Kind, *, has_sides: bool) -> Method:
    """`method`, unless it would need p × p numbers for too many columns: then `"auto"` iterates."""
    if isinstance(method, GradientDescent):
        raise ValueError("method='gd' takes no sparse X; use 'auto' or 'cg'")
    if isinstance(cov, HAC) or (isinstance(cov, HC) and cov.variant > 1):
        raise ValueError(
            f"cov={str(cov)!r} needs all the rows dense, so it takes no sparse X; use 'HC1', "
            "Cluster, or HAC with time="
        )
    if features <= sizes.FACTORED_COLUMNS or isinstance(method, ConjugateGradient):
        return method
    limit = f"a sparse X of up to {sizes.FACTORED_COLUMNS} columns, and this has {features}"
    if has_sides:
        raise ValueError(f"bounds, constraints and lasso take {limit}")
    if method != METHODS["auto"]:
        raise ValueError(f"a direct method takes {limit}; use method='auto' or 'cg'")
    return METHODS["cg"]
