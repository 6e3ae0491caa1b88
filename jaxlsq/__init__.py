"""Batched linear least squares in JAX: as fast as the normal equations, as safe as the SVD."""

import importlib
from types import ModuleType

from ._api.diagnose import diagnose
from ._api.gradient_check import GradientCheck, check_gradient
from ._api.groups import fit_groups
from ._api.least_squares import lstsq
from ._api.objective import rss, rss_gradient
from ._api.ols import ols
from ._api.panels import fit_iv
from ._api.regression import fit
from ._api.ridge import ridge_cv
from ._api.robust import fit_robust
from ._api.rolling import fit_rolling
from ._api.stream import ChunkError, RowSummary, fit_stream
from ._methods.cg import ConjugateGradient
from ._methods.gd import GradientDescent
from ._results.aligned import GroupFit, RollingFit
from ._results.contrast import Contrast
from ._results.diagnostics import Diagnostics
from ._results.fit import Fit
from ._results.hypothesis import FTest, adjust_pvalues
from ._results.panel_fit import PanelFit
from ._results.ridge_path import RidgePath
from ._results.robust_fit import RobustFit
from ._results.side_by_side import Table, table
from ._results.solution import Solution
from ._results.state import _restore  # noqa: F401, as pickles name it
from ._results.storage import load, save
from ._results.warning import FitWarning
from ._stages.solved import Trace
from ._statistics.sandwich import HAC, Cluster
from ._status import Status

__all__ = [
    "HAC",
    "ChunkError",
    "Cluster",
    "ConjugateGradient",
    "Contrast",
    "Diagnostics",
    "FTest",
    "Fit",
    "FitWarning",
    "GradientCheck",
    "GradientDescent",
    "GroupFit",
    "PanelFit",
    "RidgePath",
    "RobustFit",
    "RollingFit",
    "RowSummary",
    "Solution",
    "Status",
    "Table",
    "Trace",
    "adjust_pvalues",
    "check_gradient",
    "diagnose",
    "fit",
    "fit_groups",
    "fit_iv",
    "fit_robust",
    "fit_rolling",
    "fit_stream",
    "load",
    "lstsq",
    "ols",
    "plot",
    "ridge_cv",
    "rss",
    "rss_gradient",
    "save",
    "table",
]


def __getattr__(name: str) -> ModuleType:
    """The adapters on optional extras load when they are first used."""
    if name not in ("plot", "sklearn", "xarray"):
        raise AttributeError(f"module 'jaxlsq' has no attribute {name!r}")
    return importlib.import_module(f"jaxlsq.{name}")
