"""Batched linear least squares in JAX: as fast as the normal equations, as safe as the SVD."""

from . import plot
from ._drivers.diagnose import diagnose
from ._drivers.fit import fit
from ._drivers.lstsq import lstsq
from ._gradient_check import GradientCheck, check_gradient
from ._host.warning import FitWarning
from ._objective import rss, rss_gradient
from ._ols import ols
from ._solvers.cg import ConjugateGradient
from ._solvers.gd import GradientDescent
from ._solvers.problem import Trace
from ._statistics.covariance import HAC, Cluster
from ._statistics.diagnostics import Diagnostics
from ._statistics.distributions import adjust_pvalues
from ._statistics.fit import Fit
from ._statistics.hypothesis import FTest
from ._statistics.solution import Solution
from ._status import Status

__all__ = [
    "HAC",
    "Cluster",
    "ConjugateGradient",
    "Diagnostics",
    "FTest",
    "Fit",
    "FitWarning",
    "GradientCheck",
    "GradientDescent",
    "Solution",
    "Status",
    "Trace",
    "adjust_pvalues",
    "check_gradient",
    "diagnose",
    "fit",
    "lstsq",
    "ols",
    "plot",
    "rss",
    "rss_gradient",
]
