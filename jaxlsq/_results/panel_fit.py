"""The result of a fit with fixed effects, controls or instruments."""

import dataclasses
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from .._inputs.conversion import ArrayInput, RowsInput
from .._inputs.frames import frame_names, to_numbers
from .._inputs.keys import locate
from .._inputs.labels import Keys
from .._inputs.named_columns import NamedColumns
from .._inputs.nuisance import AbsorbOption, factor_columns, read_columns
from .._kernels import trees
from .._kernels.arrays import Array, NumpyOrJax, is_tracer, lift, namespace, only
from .._kernels.products import matvec
from .._models.remainder import Removed
from .._runners.compiling import portable
from .._statistics import inference
from .._statistics.wald import FStatistic
from . import new_rows
from .about import swap_targets
from .evaluation import evaluate, stored_by_target
from .fit import Fit
from .hypothesis import FTest
from .report import Report

# Under this first-stage F, an instrument is usually called weak (Staiger and Stock).
WEAK_F = 10


@trees.register
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class PanelFit(Fit):
    """A `Fit` with fixed effects, controls or instruments.

    `rank`, `df_resid` and `r2` count the absorbed terms. `df_model` and `fvalue` do not.
    """

    removed: Removed
    first: FStatistic | None  # [..., d], after any axis of targets

    @property
    def within_r2(self) -> NumpyOrJax:
        """R² of what the effects and controls leave of y."""
        return evaluate(inference.within_r2, self.solved)

    @property
    def effects(self) -> dict[str, NumpyOrJax]:
        """For each factor `[..., levels]` or `[..., levels, k]`; NaN for a level with no row.

        The first factor holds the constant. Each other has 0 at its first level in each set of
        levels that rows connect with those of the first factor.
        """
        several, pairs = (
            self.about.several_targets,
            zip(self.about.factors, self.removed.effects, strict=True),
        )
        return {name: stored_by_target(own, several) for name, own in pairs}

    @property
    def levels(self) -> dict[str, np.ndarray | None]:
        """The sorted labels that go with `effects`; None for labels that were traced."""
        pairs = zip(self.about.factors, self.about.levels, strict=True)
        return {name: None if keys is None else keys.values for name, keys in pairs}

    @property
    def first_stage(self) -> FTest:
        """For each endogenous column, on a last axis: the test that no instrument moves it."""
        if self.first is None:
            raise ValueError("this fit has no instruments; use fit_iv, or [d ~ z] in a formula")
        names = tuple(self.feature_names[j] for j in self.about.endogenous)
        about = self.about.replace(
            several_targets=True, labels=self.about.labels.replace(targets=names)
        )
        statistic, df_num, df_denom = cast(Any, self.first)
        return FTest(statistic, df_num, df_denom, self.about.instruments, about)

    def predict(
        self, X: RowsInput, *, absorb: AbsorbOption = None, controls: ArrayInput | None = None
    ) -> NumpyOrJax:
        """Fitted values, given the new rows' labels and controls too. After `ols`, just the frame.

        A row is NaN if it has a new level, or one that no rows connected to its first factor's.
        """
        return cast(
            NumpyOrJax,
            _sum(
                super().predict(X),
                self._absorbed(X, absorb, controls),
                sign=1,
                several=self.about.several_targets,
            ),
        )

    def residuals(
        self,
        X: RowsInput,
        y: ArrayInput | None = None,
        *,
        absorb: AbsorbOption = None,
        controls: ArrayInput | None = None,
    ) -> NumpyOrJax:
        """`y − predict(X, absorb=absorb, controls=controls)`."""
        absorbed = self._absorbed(X, absorb, controls)
        return cast(
            NumpyOrJax,
            _sum(super().residuals(X, y), absorbed, sign=-1, several=self.about.several_targets),
        )

    def predict_interval(self, X: RowsInput, *arguments: Any, **options: Any) -> NumpyOrJax:
        """As for any `Fit`, unless it has absorbed terms, whose covariance is not kept."""
        if self.removed.effects or self.removed.controls is not None:
            raise ValueError(
                "intervals at new rows need the covariance of the absorbed effects and controls, "
                "which is not kept; give them as columns of X"
            )
        return super().predict_interval(X, *arguments, **options)

    def summary(self, level: float = 0.95) -> Report:
        report, fit = super().summary(level), trees.map(np.asarray, self)
        lines, notes, title = list(report.lines), list(report.notes), report.title
        pairs = zip(fit.about.factors, fit.removed.effects, strict=True)
        absorbed = [
            f"{name} ({np.isfinite(own).sum(-1).max(initial=0)} levels)" for name, own in pairs
        ]
        if (controls := fit.removed.controls) is not None:
            count = controls.shape[-1] - 1
            absorbed.append(f"{count} control{'s' * (count != 1)}")
        if absorbed:
            within = (
                f"; within R-squared: {fit.within_r2.item():.4f}" if fit.status.size == 1 else ""
            )
            lines.append(f"Absorbed: {', '.join(absorbed)}{within}")
        if fit.first is not None:
            title = f"Two-stage least squares:{title.partition(':')[2]}"
            F = fit.first.statistic.reshape(-1, len(fit.about.endogenous))
            for j, own in zip(fit.about.endogenous, F.T, strict=True):
                name, weak = fit.feature_names[j], np.count_nonzero(own < WEAK_F)
                lines += [f"First-stage F for {name}: {own[0]:.4g}"] if len(own) == 1 else []
                where = f" in {weak} of {len(own)} fits" * (len(own) > 1)
                notes += [
                    f"The instruments for {name} are weak{where}: the first-stage F is under "
                    f"{WEAK_F}, so the estimate is biased and its tests are unreliable."
                ] * bool(weak)
        return Report(title, report.table, lines, notes)

    def _absorbed(self, X: RowsInput, absorb: AbsorbOption, controls: Any) -> Array | None:
        """What the effects and controls add to the fitted values of new rows."""
        if self.about.controls is not None and frame_names("controls", controls) is not None:
            controls = to_numbers("controls", controls, self.about.controls)
        known, columns = self.removed.controls, read_columns("controls", controls, None, X=X)
        has_controls, count = known is not None, 0 if known is None else known.shape[-1] - 1
        if (0 if columns is None else columns.shape[-1]) != count or has_controls != (
            columns is not None
        ):
            raise TypeError(f"the fit has {count} controls, so the new rows must have as many")
        places = self._places(X, absorb)
        if not (places or has_controls):
            return None
        return _removed_at(self.removed, places, columns, several=self.about.several_targets)

    def _places(self, X: RowsInput, absorb: AbsorbOption) -> list[Array]:
        """For each factor, the position of each new row's level, or −1."""
        names, levels = self.about.factors, self.about.levels
        if any(keys is None for keys in levels) or any(map(is_tracer, trees.leaves(absorb))):
            raise TypeError("predict needs labels that are not traced, in the fit and here")
        known = [keys for keys in levels if keys is not None]
        if absorb is None and new_rows.is_by_name(self.about, X):
            frame = NamedColumns(X)
            given = [{name: frame.native(name) for name in keys.columns} for keys in known]
        else:
            factors: Mapping[str, Any] = {} if absorb is None else factor_columns(absorb, X=X)
            given = (
                [factors[name] for name in names]
                if set(factors) == set(names)
                else list(factors.values())
            )
        if [len(own) for own in given] != [len(keys.columns) for keys in known]:
            raise TypeError(f"absorb must give the new rows' labels for the factors {list(names)}")
        return list(map(_located, known, given, strict=True))


def _located(keys: Keys, given: Mapping[str, Any]) -> Array:
    """`locate`, for columns that go by name if they can. A single one may have leading axes."""
    is_named = set(given) == set(keys.columns)
    columns = dict(given) if is_named else dict(zip(keys.columns, given.values(), strict=True))
    (name, first), *others = columns.items()
    if others or np.ndim(first) < 2:
        return locate(keys, columns, len(first))
    return locate(keys, {name: np.ravel(first)}, np.size(first)).reshape(np.shape(first))


@portable
def _removed_at(
    removed: Removed, places: list[Array], controls: Array | None, *, several: bool
) -> Array:
    def at(values: Array, place: Array) -> Array:
        place = new_rows.for_targets(place, 1, several)
        axes = max(values.ndim, place.ndim)
        values, place = lift(values, axes), lift(place, axes)
        return only(place >= 0, namespace(values, place).take_along_axis(values, place, -1))

    total: Any = sum(map(at, removed.effects, places, strict=True))
    for (of_first, of_own), place in zip(removed.sets, places[1:], strict=True):
        total = only(at(of_first, places[0]) == at(of_own, place), total)
    if removed.controls is not None and controls is not None:
        rows = new_rows.for_targets(controls.astype(removed.controls.dtype), 2, several)
        axes = max(rows.ndim, removed.controls.ndim + 1)
        coef = lift(removed.controls, axes - 1)
        total = coef[..., :1] + matvec(lift(rows, axes), coef[..., 1:]) + total
    return swap_targets(total, several)


@portable
def _sum(values: Array, absorbed: Array | None, *, sign: int, several: bool) -> Array:
    if absorbed is None:
        return values
    if (given := absorbed.shape[-1 - several]) != (
        rows := values.shape[-1 - several]
    ) and rows != 1:
        raise ValueError(f"X has {rows} rows, but absorb or controls have {given}")
    axes = max(values.ndim, absorbed.ndim)
    return lift(values, axes) + sign * lift(absorbed, axes)
