"""The types that a state may hold. Those of higher layers register where they are defined."""

import copyreg
from typing import Any

from .._inputs.labels import FormulaState, Keys, Labels
from .._inputs.stored_formula import StoredFormula
from .._methods.cg import ConjugateGradient
from .._methods.gd import GradientDescent
from .._models.remainder import Removed
from .._stages.solved import Absorbed, Centre, Effective, Face, Factor, Solved, Spread, Trace
from .._stages.triangles import Triangle
from .._statistics.sandwich import HAC, Cluster
from .._statistics.wald import FStatistic
from .._status import Status
from .about import About
from .aligned import GroupFit, RollingFit
from .contrast import Contrast
from .diagnostics import Diagnostics
from .fit import Fit
from .hypothesis import FTest
from .panel_fit import PanelFit
from .report import Report
from .ridge_path import RidgePath
from .robust_fit import RobustFit
from .side_by_side import Table
from .solution import Solution
from .state import FromContext, Record, reduce, register, storable
from .warning import FitWarning

RESULTS = (
    PanelFit,
    Solution,
    Fit,
    GroupFit,
    RollingFit,
    RobustFit,
    RidgePath,
    FTest,
    Contrast,
    Diagnostics,
)
REPORTS = Report, Table
PARTS = (
    Removed,
    FStatistic,
    Solved,
    Factor,
    Face,
    Absorbed,
    Centre,
    Spread,
    Effective,
    Trace,
    Triangle,
    About,
    Keys,
)
OPTIONS = HAC, GradientDescent, ConjugateGradient


def _label_fields(labels: Labels) -> dict[str, Any]:
    return vars(labels) | {"formula": None if labels.formula is None else labels.formula.state()}


def _formula_fields(state: FormulaState) -> dict[str, Any]:
    context = {name: FromContext(name, value) for name, value in state.context.items()}
    return state._asdict() | {"context": context}


def _labels(formula: FormulaState | None, **names: Any) -> Labels:
    return Labels(formula=None if formula is None else StoredFormula(formula), **names)


def _cluster_fields(cluster: Cluster) -> dict[str, Any]:
    return {
        "groups": cluster.groups,
        "correction": cluster.correction,
        "jackknife": cluster.jackknife,
    }


def register_all() -> None:
    for kind in (*RESULTS, *REPORTS, *PARTS, *OPTIONS):
        storable(kind)
    register(Labels, Record("Labels", _label_fields, _labels))
    register(FormulaState, Record("Formula", _formula_fields, FormulaState))
    register(Cluster, Record("Cluster", _cluster_fields, lambda groups, **k: Cluster(*groups, **k)))
    register(
        FitWarning, Record("FitWarning", lambda w: {"args": w.args}, lambda args: FitWarning(*args))
    )
    copyreg.pickle(Status, reduce)
