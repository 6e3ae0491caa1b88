"""Every way to solve a batch of plain least-squares problems that the suites compare."""

import functools
import operator
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxlsq
from benchmarks import libraries
from benchmarks.harness import Contestant, Role
from benchmarks.problems import Problem

AUTO = "jaxlsq auto"
JNP = "vmap(jnp.linalg.lstsq)"
LINEAX = "lineax QR"
GELS = "torch gels"

# A Python loop takes the same time for each problem, so a twentieth of the batch tells the rest.
LOOP_SHARE = 0.05

coef_of = operator.attrgetter("coef")


def ours(problem: Problem, method="auto", *, name=None, library=libraries.Jax) -> Contestant:
    solve = functools.partial(jaxlsq.lstsq, method=method)
    name = name or f"jaxlsq {method}"
    return Contestant(name, Role.OURS, solve, problem[:2], problem.coef, library, coef_of)


def looped(name: str, solve: Callable, problem: Problem, **options) -> Contestant:
    """A safe peer that takes one problem at a time, run on the start of the batch."""
    batch = len(problem.X)
    count = max(1, round(LOOP_SHARE * batch))

    def loop(X, y):
        # np.stack hands CuPy arrays to CuPy.
        return np.stack([solve(*pair) for pair in zip(X, y, strict=True)])

    arguments = problem.X[:count], problem.y[:count]
    return Contestant(
        name, Role.SAFE, loop, arguments, problem.coef, share=count / batch, **options
    )


def jnp_peer(problem: Problem) -> Contestant:
    return Contestant(JNP, Role.SAFE, _jnp_lstsq, problem[:2], problem.coef, libraries.Jit)


def qr_peers(problem: Problem) -> Iterator[Contestant]:
    peer = functools.partial(Contestant, arguments=problem[:2], expected=problem.coef)
    yield peer(LINEAX, Role.SAFE, lineax_qr, library=libraries.Jit, needs="lineax")
    yield peer(GELS, Role.SAFE, _torch_gels, library=libraries.Torch, needs="torch")


def safe_peers(problem: Problem) -> Iterator[Contestant]:
    peer = functools.partial(Contestant, arguments=problem[:2], expected=problem.coef)
    yield jnp_peer(problem)
    yield from qr_peers(problem)
    yield peer("torch gelsy", Role.SAFE, _torch_gelsy, library=libraries.TorchCpu, needs="torch")
    yield looped("SciPy loop", _scipy_lstsq, problem, needs="scipy")
    if libraries.on_gpu():
        yield looped("CuPy loop", _cupy_lstsq, problem, library=libraries.CuPy, needs="cupy")


def unguarded(problem: Problem) -> Iterator[Contestant]:
    peer = functools.partial(
        Contestant, role=Role.UNGUARDED, arguments=problem[:2], expected=problem.coef
    )
    yield peer("JAX normal equations", function=_jax_normal, library=libraries.Jit)
    yield peer("NumPy normal equations", function=_numpy_normal)
    yield peer(
        "torch normal equations", function=_torch_normal, library=libraries.Torch, needs="torch"
    )


@jax.vmap
def _jnp_lstsq(X, y):
    return jnp.linalg.lstsq(X, y)[0]


@jax.vmap
def lineax_qr(X, y):
    import lineax

    return lineax.linear_solve(lineax.MatrixLinearOperator(X), y, lineax.QR(), throw=False).value


def _torch_lstsq(X, y, driver):
    import torch

    return torch.linalg.lstsq(X, y[..., None], driver=driver).solution[..., 0]


_torch_gels = functools.partial(_torch_lstsq, driver="gels")
_torch_gelsy = functools.partial(_torch_lstsq, driver="gelsy")


def _scipy_lstsq(X, y):
    import scipy.linalg

    return scipy.linalg.lstsq(X, y, check_finite=False)[0]


def _cupy_lstsq(X, y):
    import cupy

    return cupy.linalg.lstsq(X, y, rcond=None)[0]


@jax.vmap
def _jax_normal(X, y):
    return jax.scipy.linalg.solve(X.T @ X, y @ X, assume_a="pos")


def _numpy_normal(X, y):
    return np.linalg.solve(X.mT @ X, X.mT @ y[..., None])[..., 0]


def _torch_normal(X, y):
    import torch

    factor = torch.linalg.cholesky_ex(X.mT @ X).L
    return torch.cholesky_solve((y[..., None, :] @ X).mT, factor)[..., 0]
