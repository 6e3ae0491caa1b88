"""Open pickles of format 0, which named the private classes of the first release.

A class whose fields have not changed is mapped to its successor. Any other gets a stand-in, which
turns into the new object as soon as it has its state. So results are converted wherever they lie in
the pickle, inside the user's own objects too.
"""

import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from .._inputs.labels import FormulaState, Keys
from .._inputs.stored_formula import StoredFormula
from .._kernels import trees
from .._kernels.arrays import NumpyOrJax, is_jax
from .._stages.solved import Centre, Factor, Solved, Spread
from .._stages.triangles import Triangle
from . import state
from .about import About, swap_targets
from .aligned import GroupFit, RollingFit
from .diagnostics import Diagnostics
from .fit import Fit
from .hypothesis import FTest
from .robust_fit import RobustFit
from .solution import Solution
lazy from .._inputs.formula import Expansion

UNKNOWN_RUNG = -1


class _Factor(NamedTuple):
    root: Any
    rank: None
    cond: None
    nobs: None
    identified: Any
    shift: Any
    offset: Any
    unit: Any  # None under cov=None


class _Triangle(NamedTuple):
    T: np.ndarray
    anchor: np.ndarray
    nobs: np.ndarray
    invalid: np.ndarray


def _solution(old: Any) -> Solution:
    # If both readings fit the shapes, they give the same attributes.
    several = old.coef.shape[:-1] != old.status.shape
    factor: Any = Factor._make([None] * len(Factor._fields))._replace(rank=old.rank, cond=old._cond)
    blank = Solved._make([None] * len(Solved._fields))
    return Solution(blank._replace(**_answer(old, several), factor=factor), About(several))


def _answer(old: Any, several: bool) -> dict[str, Any]:
    """The fields of a `Solved` that every result had."""
    rung = np.full(old.status.shape, UNKNOWN_RUNG, np.int8)
    coef = swap_targets(old.coef, several)
    return {"coef": coef, "status": old.status, "rung": rung, "trace": old.trace}


def _solved(old: Any) -> Solved:
    has_intercept, factor, centre = old._level is not None, old._factor, None
    if has_intercept:
        sqrt_weight = np.full_like(old.rss, np.nan) if factor.unit is None else factor.unit
        centre = Centre(factor.shift, factor.offset, sqrt_weight)
    rank = old.rank - (has_intercept & (old.rank > 0)).astype(old.rank.dtype)
    return Solved(
        Factor(factor.root, rank, old._cond, old.nobs, factor.identified, centre, old._log_weights),
        **_answer(old, old._several_targets),
        intercept=old.intercept if has_intercept else None,
        y_mean=old._level,
        residual=old._residual,
        rss=old.rss,
        unexplained=old._unexplained,
        ridge=old._ridge,
        spread=old._spread,
    )


def _about(old: Any) -> About:
    return About(old._several_targets, old._cov, old._labels, getattr(old, "_by", ()))


def _fit(kind: type[Fit]) -> Callable[[Any], Fit]:
    return lambda old: kind(_solved(old), _about(old), old._rows)


def _robust_fit(old: Any) -> RobustFit:
    # The stored residual was not the true one, but whatever made sigma equal the scale.
    solved = _solved(old)._replace(residual=np.sqrt(old.rss), scale=old.scale)
    weights = swap_targets(old.weights, old._several_targets)
    return RobustFit(solved, _about(old), old._rows, weights, cast(NumpyOrJax, old.steps))


def _f_test(old: Any) -> FTest:
    about = About(old._several_targets, labels=old._labels)
    return FTest(old.statistic, old.df_num, old.df_denom, old._most, about)


def _diagnostics(old: Any) -> Diagnostics:
    return Diagnostics(**vars(old), about=old.curvature.about)


def _keys(old: Any) -> Keys:
    return Keys(old.columns, old.integers_are_labels)


def _row_summary(old: Any) -> Any:
    parts: dict[int, Triangle] = {}
    for height, part in old._parts.items():
        log_weights = np.zeros(part.nobs.shape)
        if old._log_weights is not None and not parts:  # There was one sum for all the parts.
            log_weights = log_weights + old._log_weights
        parts[height] = Triangle._make([*part, log_weights])
    names = "rows", "features", "several_targets", "dtypes", "device", "labels"
    same = {name: getattr(old, f"_{name}") for name in names}
    return state.builder("RowSummary")(parts=parts, weighted=old._log_weights is not None, **same)


def _expansion(old: Any) -> Any:
    def as_text(factor: Any) -> tuple[str, str]:
        return factor.expr, factor.eval_method.value

    known = FormulaState(
        right_side=old.right_side,
        targets=[as_text(factor) for factor in old.targets.values()],
        terms=[[as_text(factor) for factor in term.factors] for term in old._terms],
        weights=old._weights,
        context=old._context,
        features=old.terms,
        transforms=old._state,
        levels={name: levels.to_numpy() for name, levels in old._levels.items()},
        seen={name: levels.to_numpy() for name, levels in old._seen.items()},
        read=old._read,
    )
    return StoredFormula(Expansion(known).state())


def _on_numpy(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Convert on NumPy arrays, and give JAX arrays back if the answer was in JAX arrays."""

    def converted(old: Any) -> Any:
        was_jax = is_jax(old.coef)
        fields = trees.map(lambda a: np.array(a)[()] if is_jax(a) else a, vars(old))
        new = convert(SimpleNamespace(**fields))
        return trees.map(state.to_jax, new) if was_jax else new

    return converted


class _StandIn:
    convert: ClassVar[Callable[[Any], Any]]

    def __setstate__(self, fields: dict[str, Any]) -> None:
        new = type(self).convert(SimpleNamespace(**fields))
        # The unpickler already refers to this object, so it must change in place.
        self.__dict__.update(vars(new))
        self.__class__ = type(new)


def _stand_in(convert: Callable[[Any], Any]) -> type:
    return type("StandIn", (_StandIn,), {"convert": convert})


CONVERTERS = {
    "_statistics.solution.Solution": _on_numpy(_solution),
    "_statistics.fit.Fit": _on_numpy(_fit(Fit)),
    "_statistics.aligned.GroupFit": _on_numpy(_fit(GroupFit)),
    "_statistics.aligned.RollingFit": _on_numpy(_fit(RollingFit)),
    "_statistics.robust.RobustFit": _on_numpy(_robust_fit),
    "_statistics.hypothesis.FTest": _f_test,
    "_statistics.diagnostics.Diagnostics": _diagnostics,
    "_drivers.stream.RowSummary": _row_summary,
    "_formula.Expansion": _expansion,
    "_host.labels.Keys": _keys,
}
TUPLES = {
    "_solvers.problem.Factor": _Factor,
    "_solvers.triangles.Triangle": _Triangle,
    "_statistics.covariance.Spread": Spread,
}
# By the names under which their successors are registered.
UNCHANGED = {
    "_drivers.stream.ChunkError": "ChunkError",
    "_gradient_check.GradientCheck": "GradientCheck",
    "_host.labels.Labels": "Labels",
    "_host.warning.FitWarning": "FitWarning",
    "_solvers.cg.ConjugateGradient": "ConjugateGradient",
    "_solvers.gd.GradientDescent": "GradientDescent",
    "_solvers.problem.Trace": "Trace",
    "_statistics.covariance.Cluster": "Cluster",
    "_statistics.covariance.HAC": "HAC",
    "_statistics.path.RidgePath": "RidgePath",
    "_statistics.summary.Summary": "Report",
}


class Unpickler(pickle.Unpickler):
    """Opens any pickle, and converts what it holds of format 0."""

    narrowed = False  # whether some JAX array had to stay with NumPy

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("jax._src.array", "_reconstruct_array"):
            return self._jax_array
        package, _, path = f"{module}.{name}".partition(".")
        if package == "jaxlsq" and path in CONVERTERS:
            return _stand_in(CONVERTERS[path])
        if package == "jaxlsq" and path in TUPLES:
            return TUPLES[path]
        if package == "jaxlsq" and path in UNCHANGED:
            return state.registered(UNCHANGED[path])
        return super().find_class(module, name)

    def _jax_array(
        self, make: Callable[..., np.ndarray], arguments: Any, fields: Any, _: Any
    ) -> Any:
        """JAX's own way to unpickle an array rounds float64 without a word."""
        array = make(*arguments)
        array.__setstate__(fields)
        if not state.would_narrow(array):
            return state.to_jax(array)
        self.narrowed = True
        return array[()]

    def load(self) -> Any:
        value = super().load()
        if self.narrowed:
            state.warn_of_numpy()
        return value
