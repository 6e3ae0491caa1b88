"""Estimators with scikit-learn's names and shapes. They need the `sklearn` extra.

They solve exactly, so the parameters that steer scikit-learn's solvers are checked and then change
nothing: `solver`, `tol`, `max_iter`, `gcv_mode`, `n_jobs`, `precompute`, `selection`, `warm_start`,
`random_state` and `copy_X`. X may be sparse, and is never written to.
"""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np
lazy from scipy.sparse import csr_array, csr_matrix
lazy from sklearn.model_selection import BaseCrossValidator, GridSearchCV

from .._api.regression import fit
from .._api.ridge import ridge_cv
from .._inputs.conversion import ArrayInput
from .._kernels import sizes
from .._results.fit import Fit
from .._results.state import FORMAT, check_format
from .._results.warning import is_silenced
from .._status import Status

try:
    from sklearn import get_config
    from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
    from sklearn.utils import Tags
    from sklearn.utils.metadata_routing import (
        UNUSED,
        MetadataRouter,
        MethodMapping,
        process_routing,
    )
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "jaxlsq.sklearn needs scikit-learn 1.10 or later: pip install 'jaxlsq[sklearn]'"
    ) from error

from ._duality import duality_gap
from ._scoring import left_out_errors, named_scorer, scores
from ._validation import (
    FLOATS,
    PENALTIES,
    RULES,
    SPARSE_FORMATS,
    check_data,
    check_parameters,
    check_weights,
)

__all__ = ["ElasticNet", "Lasso", "LinearRegression", "Ridge", "RidgeCV"]

type Seed = int | np.random.RandomState | None


class _Linear(MultiOutputMixin, RegressorMixin, BaseEstimator):
    _RULES: ClassVar = RULES

    fit_intercept: bool

    def __getstate__(self) -> dict[str, Any]:
        """The parameters and the fitted arrays, with the format's version."""
        return dict(vars(self), _jaxlsq_format=FORMAT)

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        check_format(fields.pop("_jaxlsq_format", 0), "the pickle")
        super().__setstate__(fields)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def predict(self, X: ArrayInput) -> np.ndarray:
        """The fitted values at the rows of `X`."""
        check_is_fitted(self)
        rows = validate_data(self, X, reset=False, accept_sparse=SPARSE_FORMATS, dtype=FLOATS)
        return rows @ self.coef_.T + self.intercept_

    def _read(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, dict[str, Any]]:
        """X and y as scikit-learn checks them, and the options that go with them."""
        check_parameters(self, self._RULES)
        X, y = check_data(self, X, y)
        weights = check_weights(sample_weight, y)
        options = {"intercept": self.fit_intercept, "weights": weights, "missing": "flag"}
        if getattr(self, "positive", False):
            return X, y, options | {"bounds": (0, None)}
        return X, y, options

    def _keep(self, result: Fit, *, squeeze: bool) -> Self:
        """Store the coefficients. With `squeeze`, a single column of y has a vector of them."""
        coef = result.coef.T
        self.coef_ = coef.ravel() if squeeze and coef.shape[:-1] == (1,) else coef
        self.intercept_ = result.intercept if self.fit_intercept else 0.0
        return self

    def _fit_ridge(self, X: Any, y: np.ndarray, alpha: np.ndarray, options: dict[str, Any]) -> Self:
        """With one `alpha`, or one for each target."""
        if len(alpha) == 1:
            return self._keep(fit(X, y, ridge=alpha, cov=None, **options), squeeze=True)
        if len(alpha) != y[0].size:
            raise ValueError(f"alpha has {len(alpha)} penalties, but y has {y[0].size} targets")
        if isinstance(X, np.ndarray):  # As a batch, the targets share the sums over X.
            batch = fit(X[None], y.T, ridge=alpha[:, None], cov=None, **options)
            self.coef_, intercept = batch.coef, batch.intercept
        else:
            each = zip(y.T, alpha, strict=True)
            fits = [fit(X, target, ridge=own, cov=None, **options) for target, own in each]
            self.coef_ = np.stack([f.coef for f in fits])
            intercept = np.stack([f.intercept for f in fits])
        self.intercept_ = intercept if self.fit_intercept else 0.0
        return self


class LinearRegression(_Linear):
    """Ordinary least squares, or with `positive` the best fit with no negative coefficient.

    Attributes:
        coef_: `(n_features,)` or `(n_targets, n_features)`.
        intercept_: A scalar or `(n_targets,)`.
        rank_: The rank of X, centred if there is an intercept. It and `singular_` are absent under
            `positive`, and for a large sparse X.
    """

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
        result = None if self.positive else _by_iteration(X, y, options)
        if result is None:
            result = fit(X, y, cov=None if self.positive else "classical", **options)
        self._root, self._size = result.solved.factor.root, min(X.shape)
        self.__dict__.pop("rank_", None)
        if self._root is not None:
            self.rank_ = int(result.rank.max()) - int(self.fit_intercept)
        return self._keep(result, squeeze=False)

    @property
    def singular_(self) -> np.ndarray:
        """The singular values of X, centred if there is an intercept; 0 beyond `rank_`."""
        check_is_fitted(self)
        if self._root is None:
            raise AttributeError("this fit has no singular_, because it did not factor all of X")
        reciprocals = np.linalg.svd(self._root, compute_uv=False).ravel()[: self.rank_]
        return np.pad(1 / reciprocals[::-1], (0, self._size - self.rank_))


class Ridge(_Linear):
    """Least squares with the penalty `alpha·‖coef‖²`, for one `alpha` or one per target.

    Attributes:
        coef_: `(n_features,)` or `(n_targets, n_features)`.
        intercept_: A scalar or `(n_targets,)`.
        n_iter_: 1.
        solver_: The `solver` that was asked for. All give the same answer.
    """

    _RULES: ClassVar = RULES | {"alpha": PENALTIES}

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
        random_state: Seed = None,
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
        self._fit_ridge(X, y, np.array(self.alpha, float, ndmin=1), options)
        self.n_iter_, self.solver_ = 1, self.solver
        return self


class RidgeCV(_Linear):
    """`Ridge`, with the one of `alphas` that best predicts each row when that row is left out.

    Best is by `scoring`, or else by the mean squared error. Given `cv`, it searches over those
    folds instead, by `scoring` or else by R².

    Attributes:
        coef_: `(n_features,)` or `(n_targets, n_features)`.
        intercept_: A scalar or `(n_targets,)`.
        alpha_: The chosen penalty; `(n_targets,)` with `alpha_per_target`.
        best_score_: Its score, in which a mean squared error is negated.
        cv_results_: With `store_cv_results`, `(*y.shape, n_alphas)`: the weighted squares of the
            leave-one-out errors, or given `scoring` the leave-one-out predictions.
    """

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
        alphas = np.array(self.alphas, float, ndmin=1)
        if sample_weight is not None:
            params["sample_weight"] = options["weights"]
        self.__dict__.pop("cv_results_", None)
        if self.cv is not None:
            return self._by_folds(X, y, alphas, params)
        if self.scoring is not None:
            return self._by_scorer(X, y, alphas, options, params)
        return self._by_squares(X, y, alphas, options)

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

    def _by_squares(
        self, X: Any, y: np.ndarray, alphas: np.ndarray, options: dict[str, Any]
    ) -> Self:
        apart, stores, w = self._is_apart(y), self.store_cv_results, options["weights"]
        path = ridge_cv(X, y, alphas, per_target=apart, loo_residuals=stores, cov=None, **options)
        chosen = np.asarray(path.penalties == path.penalty[..., None]).argmax(-1, keepdims=True)
        # scikit-learn's mean counts the rows of zero weight too.
        score = -np.take_along_axis(path.loo, chosen, -1)[..., 0] * path.fit.nobs / len(y)
        self.alpha_ = alphas[chosen[..., 0]] if apart else float(alphas[chosen.flat[0]])
        self.best_score_ = score if apart else float(score.mean())
        if stores:
            squares = np.moveaxis(left_out_errors(path, X, y, w), 0, -1) ** 2
            self.cv_results_ = squares if w is None else (squares.T * w).T
        return self._keep(path.fit, squeeze=True)

    def _by_scorer(
        self,
        X: Any,
        y: np.ndarray,
        alphas: np.ndarray,
        options: dict[str, Any],
        params: dict[str, Any],
    ) -> Self:
        scorer: Any = self.scoring
        if isinstance(scorer, str):
            scorer, takes_weights = named_scorer(scorer)
            params = params if takes_weights else {}
        elif params and _is_routing():
            params = process_routing(self, "fit", **params).scorer.score
        apart = self._is_apart(y)
        path = ridge_cv(X, y, alphas, per_target=False, loo_residuals=True, cov=None, **options)
        predictions = y - left_out_errors(path, X, y, options["weights"])
        found = scores(scorer, predictions, y, params, per_target=apart)
        chosen = np.where(np.isnan(found), -np.inf, found).argmax(-1, keepdims=True)
        alpha, score = alphas[chosen].ravel(), np.take_along_axis(found, chosen, -1).ravel()
        self.alpha_, self.best_score_ = (alpha, score) if apart else (alpha.item(), score.item())
        if self.store_cv_results:
            self.cv_results_ = np.moveaxis(predictions, 0, -1)
        return self._fit_ridge(X, y, alpha, options)

    def _by_folds(self, X: Any, y: np.ndarray, alphas: np.ndarray, params: dict[str, Any]) -> Self:
        for name in ("store_cv_results", "alpha_per_target"):
            if getattr(self, name):
                raise ValueError(f"{name}=True needs cv=None")
        ridge, scoring = Ridge(fit_intercept=self.fit_intercept), self.scoring
        if _is_routing():
            # The caller never holds these objects, so cannot make their requests.
            ridge.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
            if isinstance(scoring, str):
                scorer, takes_weights = named_scorer(scoring)
                scoring = scorer.set_score_request(sample_weight=takes_weights)
        search = GridSearchCV(ridge, {"alpha": alphas}, cv=self.cv, scoring=scoring)
        search.fit(X, y, **params)
        best = search.best_estimator_
        self.coef_, self.intercept_ = best.coef_, best.intercept_
        self.alpha_, self.best_score_ = float(best.alpha), search.best_score_
        return self

    def _is_apart(self, y: np.ndarray) -> bool:
        """Whether each of several targets chooses its own penalty."""
        return bool(self.alpha_per_target) and y[0].size > 1


class ElasticNet(_Linear):
    """The least `½ mean(r²) + alpha·l1_ratio·‖coef‖₁ + ½ alpha·(1 − l1_ratio)·‖coef‖²`.

    The mean of the squared residuals is weighted by `sample_weight`. The zeros are exact.

    Attributes:
        coef_: `(n_features,)` or `(n_targets, n_features)`.
        intercept_: A scalar or `(n_targets,)`.
        dual_gap_: For each target, a bound on how far the objective is above its least.
        n_iter_: 1 for each target.
    """

    __metadata_request__fit: ClassVar = {"check_input": UNUSED}

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        precompute: bool | ArrayInput = False,
        max_iter: int | None = 1000,
        copy_X: bool = True,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Seed = None,
        selection: str = "cyclic",
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.copy_X = copy_X
        self.tol = tol
        self.warm_start = warm_start
        self.positive = positive
        self.random_state = random_state
        self.selection = selection

    def fit(
        self,
        X: ArrayInput,
        y: ArrayInput,
        sample_weight: ArrayInput | None = None,
        check_input: bool = True,
    ) -> Self:
        """The data are checked whatever `check_input` says."""
        X, y, options = self._read(X, y, sample_weight)
        w = np.ones(len(y), y.dtype) if sample_weight is None else options["weights"]
        total, alpha, ratio = float(w.sum(dtype=float)), float(self.alpha), float(self.l1_ratio)
        l1, l2 = alpha * ratio, alpha * (1 - ratio)
        result = fit(X, y, lasso=2 * total * l1, ridge=total * l2, cov=None, **options)
        coef = np.asarray(result.coef).reshape(X.shape[1], -1)
        r = y.reshape(len(y), -1) - (X @ coef + result.intercept)
        gap = duality_gap(X, r, w / total, coef, l1, l2, positive=self.positive)
        self.dual_gap_ = gap[0] if len(gap) == 1 else gap
        self.n_iter_ = 1 if len(gap) == 1 else [1] * len(gap)
        return self._keep(result, squeeze=True)

    @property
    def sparse_coef_(self) -> csr_array | csr_matrix:
        """`coef_` with a row for each target, in the sparse type that scikit-learn is set to."""
        is_array = get_config()["sparse_interface"] == "sparray"
        return (csr_array if is_array else csr_matrix)(np.atleast_2d(self.coef_))


class Lasso(ElasticNet):
    """The least `½ mean(r²) + alpha·‖coef‖₁`: an `ElasticNet` with `l1_ratio=1`."""

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        precompute: bool | ArrayInput = False,
        copy_X: bool = True,
        max_iter: int | None = 1000,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Seed = None,
        selection: str = "cyclic",
    ) -> None:
        super().__init__(
            alpha,
            l1_ratio=1.0,
            fit_intercept=fit_intercept,
            precompute=precompute,
            max_iter=max_iter,
            copy_X=copy_X,
            tol=tol,
            warm_start=warm_start,
            positive=positive,
            random_state=random_state,
            selection=selection,
        )


def _by_iteration(X: Any, y: np.ndarray, options: dict[str, Any]) -> Fit | None:
    """For a large sparse X, which is often collinear dummies; None if it should be factored."""
    n, p = X.shape
    if isinstance(X, np.ndarray) or p > sizes.FACTORED_COLUMNS or n * p * p <= sizes.DEAR_QR:
        return None
    with is_silenced.set(True):
        result = fit(X, y, method="cg", cov=None, **options)
    return result if (result.status <= Status.RANK_DEFICIENT).all() else None


def _is_routing() -> bool:
    return bool(get_config()["enable_metadata_routing"])
