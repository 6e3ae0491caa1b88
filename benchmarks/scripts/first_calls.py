"""The first solve, and the first gradient, of 20000 × 64 × 6 on JAX arrays in float64.

Only the call is timed, so what is compared is mostly tracing and compiling.
"""

import jax
import jax.numpy as jnp

from benchmarks.scripts import regression, timed


def data():
    jax.config.update("jax_enable_x64", True)
    return jax.block_until_ready(jax.device_put(regression(20_000, 64, 6)))


def our_solver():
    import jaxlsq

    return lambda X, y: jaxlsq.lstsq(X, y).coef


def peer_solver():
    return lambda X, y: jax.vmap(jnp.linalg.lstsq)(X, y)[0]


def gradient(solve):
    return jax.jit(jax.grad(lambda X, y: jnp.square(solve(X, y)).sum()))


def ours_solve():
    return timed(our_solver(), *data())


def peer_solve():
    return timed(peer_solver(), *data())


def ours_gradient():
    return timed(gradient(our_solver()), *data())


def peer_gradient():
    return timed(gradient(peer_solver()), *data())
