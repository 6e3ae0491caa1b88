"""Estimators with scikit-learn's names and shapes. They need the `sklearn` extra."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np
lazy from sklearn.metrics import get_scorer
lazy from sklearn.model_selection import BaseCrossValidator, GridSearchCV

from ._api.regression import fit
from ._api.ridge import ridge_cv
from ._inputs.conversion import ArrayInput
from ._results.fit import Fit
from ._results.state import FORMAT, check_format

try:
    from sklearn import get_config
    from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
    from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "jaxlsq.sklearn needs scikit-learn 1.10 or later: pip install 'jaxlsq[sklearn]'"
    ) from error

__all__ = ["LinearRegression", "Ridge", "RidgeCV"]

FLOATS = [np.float64, np.float32]


class _Linear(MultiOutputMixin, RegressorMixin, BaseEstimator):
    # The arguments of scikit-learn's estimator that are supported at these values only.
    _FIXED: ClassVar[dict[str, tuple[Any, ...]]]

    fit_intercept: bool

    def __getstate__(self) -> dict[str, Any]:
        """The parameters and the fitted arrays, with the format's version."""
        return dict(vars(self), _jaxlsq_format=FORMAT)

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        check_format(fields.pop("_jaxlsq_format", 0), "the pickle")
        super().__setstate__(fields)

    def predict(self, X: ArrayInput) -> np.ndarray:
        """The fitted values at the rows of `X`."""
        check_is_fitted(self)
        return validate_data(self, X, reset=False, dtype=FLOATS) @ self.coef_.T + self.intercept_

    def _read(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, dict[str, Any]]:
        """X and y as scikit-learn checks them, and the options that go with them."""
        for name, allowed in self._FIXED.items():
            value = getattr(self, name)
            if not ((value is None or np.isscalar(value)) and value in allowed):
                raise ValueError(
                    f"jaxlsq's {type(self).__name__} does not support {name}={value!r}; "
                    f"leave it at {allowed[0]!r}"
                )
        if not isinstance(self.fit_intercept, bool | np.bool_):
            raise TypeError(f"fit_intercept must be True or False, got {self.fit_intercept!r}")
        checks = {"dtype": FLOATS, "y_numeric": True, "multi_output": True}
        X, y = validate_data(self, X, y, skip_check_array=_is_clean(X, y), **checks)
        weights = None if sample_weight is None else _check_weights(sample_weight, X)
        options = {"intercept": self.fit_intercept, "weights": weights, "missing": "flag"}
        return X, y.astype(X.dtype, copy=False), options

    def _keep(self, result: Fit, squeeze: bool) -> Self:
        """Store the coefficients. With `squeeze`, a single column of y has a vector of them."""
        coef = result.coef.T
        self.coef_ = coef.ravel() if squeeze and coef.shape[:-1] == (1,) else coef
        self.intercept_ = result.intercept if self.fit_intercept else 0.0
        return self


class LinearRegression(_Linear):
    """Ordinary least squares. X is never written to, whatever `copy_X` says.

    Attributes:
        coef_: `(n_features,)` or `(n_targets, n_features)`.
        intercept_: A scalar or `(n_targets,)`.
        rank_: The rank of X, centred if there is an intercept.
    """

    _FIXED: ClassVar = {"tol": (1e-6,), "n_jobs": (None, 1), "positive": (False,)}

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        tol: float = 1e-6,
        n_jobs: int | None = None,
        positive: bool = False,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.tol = tol
        self.n_jobs = n_jobs
        self.positive = positive

    def fit(self, X: ArrayInput, y: ArrayInput, sample_weight: ArrayInput | None = None) -> Self:
        X, y, options = self._read(X, y, sample_weight)
        result = fit(X, y, **options)
        self.rank_ = int(result.rank.max()) - int(self.fit_intercept)
        self._root, self._size = result.solved.factor.root, min(X.shape)
        return self._keep(result, squeeze=False)

    @property
    def singular_(self) -> np.ndarray:
        """The singular values of X, centred if there is an intercept; 0 beyond `rank_`."""
        check_is_fitted(self)
        assert self._root is not None
        reciprocals = np.linalg.svd(self._root, compute_uv=False).ravel()[: self.rank_]
        return np.pad(1 / reciprocals[::-1], (0, self._size - self.rank_))


class Ridge(_Linear):
    """Least squares with the penalty `alpha·‖coef‖²`, for one `alpha` or one per target.

    The solver is direct, so `copy_X` and `random_state` have no effect.

    Attributes:
        coef_: `(n_features,)` or `(n_targets, n_features)`.
        intercept_: A scalar or `(n_targets,)`.
        n_iter_: 1.
        solver_: `"auto"`.
    """

    _FIXED: ClassVar = {
        "max_iter": (None,),
        "tol": (1e-4,),
        "solver": ("auto",),
        "positive": (False,),
    }

    def __init__(
        self,
        alpha: ArrayInput = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: str = "auto",
        positive: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.max_iter = max_iter
        self.tol = tol
        self.solver = solver
        self.positive = positive
        self.random_state = random_state

    def fit(self, X: ArrayInput, y: ArrayInput, sample_weight: ArrayInput | None = None) -> Self:
        X, y, options = self._read(X, y, sample_weight)
        alpha, targets = _check_penalties("alpha", self.alpha), y[0].size
        self.n_iter_, self.solver_ = 1, "auto"
        if len(alpha) == 1:
            return self._keep(fit(X, y, ridge=alpha, cov=None, **options), squeeze=True)
        if len(alpha) != targets:
            raise ValueError(f"alpha has {len(alpha)} penalties, but y has {targets} targets")
        self._keep(fit(X[None], y.T, ridge=alpha[:, None], cov=None, **options), squeeze=False)
        self.coef_ = self.coef_.T  # Here the targets were a batch.
        return self


class RidgeCV(_Linear):
    """`Ridge`, with the one of `alphas` that has the least leave-one-out error.

    Given `cv`, it searches over those folds instead, by `scoring`.

    Attributes:
        coef_: `(n_features,)` or `(n_targets, n_features)`.
        intercept_: A scalar or `(n_targets,)`.
        alpha_: The chosen penalty; `(n_targets,)` with `alpha_per_target`.
        best_score_: Its mean squared leave-one-out error, negated; with `cv`, its mean score.
    """

    _FIXED: ClassVar = {"gcv_mode": (None, "auto"), "store_cv_results": (False,)}

    def __init__(
        self,
        alphas: ArrayInput = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: str | Callable[..., float] | None = None,
        cv: int | BaseCrossValidator | Iterable[tuple[ArrayInput, ArrayInput]] | None = None,
        gcv_mode: str | None = None,
        store_cv_results: bool = False,
        alpha_per_target: bool = False,
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.scoring = scoring
        self.cv = cv
        self.gcv_mode = gcv_mode
        self.store_cv_results = store_cv_results
        self.alpha_per_target = alpha_per_target

    def fit(
        self, X: ArrayInput, y: ArrayInput, sample_weight: ArrayInput | None = None, **params: Any
    ) -> Self:
        """Under metadata routing, `params` go to `cv` and `scoring`, as `groups` does."""
        if params:
            if not _is_routing():
                raise ValueError(
                    f"RidgeCV.fit takes {', '.join(params)} only under "
                    "sklearn.set_config(enable_metadata_routing=True)"
                )
            process_routing(self, "fit", **params)  # It refuses any that nothing asks for.
        X, y, options = self._read(X, y, sample_weight)
        alphas = _check_penalties("alphas", self.alphas)
        if self.cv is not None:
            if sample_weight is not None:
                params["sample_weight"] = options["weights"]
            return self._search(X, y, alphas, params)
        if self.scoring is not None:
            raise ValueError(f"jaxlsq's RidgeCV supports scoring={self.scoring!r} only with cv")
        apart = bool(self.alpha_per_target) and y[0].size > 1
        path = ridge_cv(X, y, alphas, per_target=apart, cov=None, **options)
        chosen = np.asarray(path.penalties == path.penalty[..., None]).argmax(-1, keepdims=True)
        # scikit-learn's mean counts the rows of zero weight too.
        score = -np.take_along_axis(path.loo, chosen, -1)[..., 0] * path.fit.nobs / len(X)
        self.alpha_ = alphas[chosen[..., 0]] if apart else float(alphas[chosen.flat[0]])
        self.best_score_ = score if apart else float(score.mean())
        return self._keep(path.fit, squeeze=True)

    def get_metadata_routing(self) -> MetadataRouter:
        """What `fit` takes for itself, and what it hands on to `cv` and `scoring`."""
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        router.add(
            splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split")
        )
        if callable(self.scoring):
            router.add(
                scorer=self.scoring,
                method_mapping=MethodMapping().add(caller="fit", callee="score"),
            )
        return router

    def _search(
        self, X: np.ndarray, y: np.ndarray, alphas: np.ndarray, params: dict[str, Any]
    ) -> Self:
        if self.alpha_per_target:
            raise ValueError("alpha_per_target=True needs cv=None")
        ridge, scoring = Ridge(fit_intercept=self.fit_intercept), self.scoring
        if _is_routing():
            # The caller never holds these objects, so cannot make their requests.
            ridge.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
            scoring = _weighted_scorer(scoring) if isinstance(scoring, str) else scoring
        search = GridSearchCV(ridge, {"alpha": alphas}, cv=self.cv, scoring=scoring)
        search.fit(X, y, **params)
        best = search.best_estimator_
        self.coef_, self.intercept_ = best.coef_, best.intercept_
        self.alpha_, self.best_score_ = float(best.alpha), search.best_score_
        return self


def _is_routing() -> bool:
    return bool(get_config()["enable_metadata_routing"])


def _weighted_scorer(name: str) -> Any:
    """The scorer of this name, asking for `sample_weight` if its metric takes it."""
    scorer = get_scorer(name)
    takes_weights = "sample_weight" in scorer.get_metadata_routing().score.requests
    return scorer.set_score_request(sample_weight=takes_weights)


def _is_clean(X: Any, y: Any) -> bool:
    """Whether scikit-learn's checks, which cost more than a small fit, would change nothing."""
    if not all(type(a) is np.ndarray and a.dtype in FLOATS and a.size for a in (X, y)):
        return False
    if not (X.ndim == 2 and y.ndim in (1, 2) and len(X) == len(y)):
        return False
    with np.errstate(all="ignore"):
        return bool(np.isfinite(X.sum() + y.sum()))


def _check_weights(sample_weight: Any, X: np.ndarray) -> np.ndarray:
    weights = np.full(len(X), sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = check_array(weights, ensure_2d=False, dtype=X.dtype, input_name="sample_weight")
    if weights.shape != (len(X),):
        raise ValueError(f"sample_weight must have shape {(len(X),)}, got {weights.shape}")
    if (weights < 0).any() or not weights.any():
        raise ValueError("sample_weight must not be negative, nor all zero")
    return weights


def _check_penalties(name: str, value: Any) -> np.ndarray:
    values = np.atleast_1d(value)
    numeric = values.dtype.kind in "iuf" and values.ndim == 1 and values.size
    if not (numeric and ((values >= 0) & (values < np.inf)).all()):
        raise ValueError(f"{name} must hold finite numbers that are not negative, got {value!r}")
    return values.astype(float)
