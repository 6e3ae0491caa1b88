"""Several fits that are shown together: a name for each, and the parameters to show."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._inputs.combinations import members, positions
from .._inputs.messages import listing
from .._kernels import trees
from .._kernels.arrays import Array, is_tracer
from .._statistics import inference
from .evaluation import evaluate
from .fit import Fit
from .hypothesis import formula_terms

type Fits = Fit | Sequence[Fit] | Mapping[Any, Fit]


class Entry(NamedTuple):
    name: str
    fit: Fit  # one problem and target, on NumPy

    def estimates(self, names: Sequence[str]) -> np.ndarray:
        return self.pick(evaluate(inference.estimates, self.fit.solved), names)

    def pick(self, values: Array, names: Sequence[str]) -> np.ndarray:
        """The rows of `values` `[P, ...]` for these parameters; NaN for those the fit lacks."""
        own, picked = self.fit.param_names, np.full((len(names), *values.shape[1:]), np.nan)
        for row, name in enumerate(names):
            if name in own:
                picked[row] = values[positions(name, own, {})[0]]
        return picked


def line_up(fits: Fits, most: int) -> list[Entry]:
    """An entry for each problem and target of the `fits`, of which there may be `most`."""
    named = _named(fits)
    for _, fit in named:
        if not isinstance(fit, Fit):
            raise TypeError(f"each fit must be a result of fit or ols, got {type(fit).__name__}")
        if is_tracer(fit.solved.status):
            raise TypeError("this needs values; return the fits from the transformation first")
    if not (count := sum(fit.solved.status.size for _, fit in named)):
        raise ValueError("there are no fits to show")
    if count > most:
        raise ValueError(
            f"{count} fits are too many to show side by side; choose up to {most}, or use to_frame"
        )
    entries = []
    for name, given in named:
        fit = trees.map(np.asarray, given)
        for at, problem in zip(np.ndindex(fit.status.shape), problem_names(fit), strict=True):
            label = " ".join(filter(None, [name, problem]))
            one = fit.take(at)
            if fit.about.several_targets:  # Targets that have no names go by their positions.
                labels = one.about.labels.replace(targets=(fit.target_names[at[-1]],))
                one = Fit(one.solved, one.about.replace(labels=labels), one.rows_given)
            entries.append(Entry(label, one))
    return entries


def _named(fits: Fits) -> list[tuple[str, Fit]]:
    if isinstance(fits, Fit):
        return [("" if fits.solved.status.ndim else "(1)", fits)]
    if isinstance(fits, Mapping):
        return [(str(name), fit) for name, fit in fits.items()]
    if isinstance(fits, list | tuple):
        return [(f"({i})", fit) for i, fit in enumerate(fits, 1)]
    raise TypeError(f"expected a fit, or a list or dict of fits; got {type(fits).__name__}")


def problem_names(fit: Fit) -> list[str]:
    """The key, position or target of each entry of `status`."""
    axes: list[Any] = [range(size) for size in fit.status.shape]
    if fit.keys is not None:
        axes[-1 - fit.about.several_targets] = fit.keys
    if fit.about.several_targets:
        axes[-1] = fit.target_names
    return [
        ", ".join(str(axis[i]) for axis, i in zip(axes, at, strict=True))
        for at in np.ndindex(fit.status.shape)
    ]


def choose_parameters(entries: Sequence[Entry], wanted: str | Sequence[str] | None) -> list[str]:
    """The parameters of the `wanted` names and terms. By default all, with any intercept first."""
    fits = [entry.fit for entry in entries]
    every = ["Intercept"] * any(fit.has_intercept for fit in fits)
    every = list(dict.fromkeys(every + [name for fit in fits for name in fit.param_names]))
    if wanted is None:
        return every
    chosen = []
    for name in map(str, np.atleast_1d(wanted)):
        found = [members(name, fit.param_names, formula_terms(fit.about)) or () for fit in fits]
        if not any(found):
            raise ValueError(f"no fit has a parameter or term {name!r}: they have {listing(every)}")
        chosen += [member for each in found for member in each]
    return list(dict.fromkeys(chosen))
