"""Other libraries' least squares at default settings, each as `solve(X, y) -> coef`."""

import importlib.util
import warnings

import jax
import jax.numpy as jnp
import numpy as np


def _lineax(X, y):
    import lineax as lx

    with jax.enable_x64():
        operator = lx.MatrixLinearOperator(jnp.asarray(X))
        return np.asarray(lx.linear_solve(operator, jnp.asarray(y), lx.QR(), throw=False).value)


def _jax(X, y):
    with jax.enable_x64():
        return np.asarray(jnp.linalg.lstsq(X, y)[0])


def _scipy(X, y):
    import scipy.linalg

    return scipy.linalg.lstsq(X, y)[0]


def _statsmodels(X, y):
    from statsmodels.regression.linear_model import OLS

    with warnings.catch_warnings(action="ignore"):
        return OLS(y, X).fit().params


def _sklearn(X, y):
    from sklearn.linear_model import LinearRegression

    return LinearRegression(fit_intercept=False).fit(X, y).coef_


def _torch(X, y):
    import torch

    return torch.linalg.lstsq(torch.tensor(X), torch.tensor(y[:, None])).solution[:, 0].numpy()


def installed():
    """The peers that can be imported, by name."""
    peers = [
        ("lineax", "lineax QR", _lineax),
        ("jax", "jax.numpy", _jax),
        ("numpy", "NumPy", lambda X, y: np.linalg.lstsq(X, y)[0]),
        ("scipy", "SciPy", _scipy),
        ("statsmodels", "statsmodels", _statsmodels),
        ("sklearn", "scikit-learn", _sklearn),
        ("torch", "PyTorch", _torch),
    ]
    return {name: solve for module, name, solve in peers if importlib.util.find_spec(module)}
