"""Five-fold cross-validation of each estimator on 20000 × 50."""

from sklearn.model_selection import cross_val_score

from benchmarks.scripts import regression

# At its default tolerance, scikit-learn's lasso stops short of the digits that are compared.
LASSO = {"alpha": 0.1, "tol": 1e-10}


def errors(estimator):
    X, y = regression(20_000, 50)
    return cross_val_score(estimator, X, y, cv=5, scoring="neg_mean_squared_error")


def ours_linear():
    from jaxlsq.sklearn import LinearRegression

    return errors(LinearRegression())


def peer_linear():
    from sklearn.linear_model import LinearRegression

    return errors(LinearRegression())


def ours_ridge():
    from jaxlsq.sklearn import Ridge

    return errors(Ridge())


def peer_ridge():
    from sklearn.linear_model import Ridge

    return errors(Ridge())


def ours_ridge_cv():
    from jaxlsq.sklearn import RidgeCV

    return errors(RidgeCV())


def peer_ridge_cv():
    from sklearn.linear_model import RidgeCV

    return errors(RidgeCV())


def ours_lasso():
    from jaxlsq.sklearn import Lasso

    return errors(Lasso(**LASSO))


def peer_lasso():
    from sklearn.linear_model import Lasso

    return errors(Lasso(**LASSO))
