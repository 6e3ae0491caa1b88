"""Batched linear least squares in JAX: as fast as the normal equations, as safe as the SVD."""

import importlib
from types import ModuleType

from . import plot
from ._drivers.diagnose import diagnose
from ._drivers.fit import fit
from ._drivers.groups import fit_groups
from ._drivers.lstsq import lstsq
from ._drivers.ridge import ridge_cv
from ._drivers.robust import fit_robust
from ._drivers.rolling import fit_rolling
from ._drivers.stream import ChunkError, RowSummary, fit_stream
from ._gradient_check import GradientCheck, check_gradient
from ._host.warning import FitWarning
from ._objective import rss, rss_gradient
from ._ols import ols
from ._solvers.cg import ConjugateGradient
from ._solvers.gd import GradientDescent
from ._solvers.problem import Trace
from ._statistics.aligned import GroupFit, RollingFit
from ._statistics.covariance import HAC, Cluster
from ._statistics.diagnostics import Diagnostics
from ._statistics.distributions import adjust_pvalues
from ._statistics.fit import Fit
from ._statistics.hypothesis import FTest
from ._statistics.path import RidgePath
from ._statistics.robust import RobustFit
from ._statistics.solution import Solution
from ._status import Status

__all__ = [
    "HAC",
    "ChunkError",
    "Cluster",
    "ConjugateGradient",
    "Diagnostics",
    "FTest",
    "Fit",
    "FitWarning",
    "GradientCheck",
    "GradientDescent",
    "GroupFit",
    "RidgePath",
    "RobustFit",
    "RollingFit",
    "RowSummary",
    "Solution",
    "Status",
    "Trace",
    "adjust_pvalues",
    "check_gradient",
    "diagnose",
    "fit",
    "fit_groups",
    "fit_robust",
    "fit_rolling",
    "fit_stream",
    "lstsq",
    "ols",
    "plot",
    "ridge_cv",
    "rss",
    "rss_gradient",
]


def __getattr__(name: str) -> ModuleType:
    """`jaxlsq.sklearn` imports scikit-learn, so it loads when it is first used."""
    if name != "sklearn":
        raise AttributeError(f"module 'jaxlsq' has no attribute {name!r}")
    return importlib.import_module("jaxlsq.sklearn")
