"""Losses of the kinds that people differentiate. From a generator, each gives `loss, at, data`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

import jaxlsq


def layer(activation):
    def make(rng):
        def loss(W, x):
            return jnp.mean(activation(x @ W) ** 2)

        return loss, rng.normal(size=(16, 8)), (rng.normal(size=(64, 16)),)

    return make


def network(activation, widths, rows=64, bias=0.1):
    def loss(layers, x, labels):
        for W, b in layers[:-1]:
            x = activation(x @ W + b)
        W, b = layers[-1]
        return -jnp.mean(jax.nn.log_softmax(x @ W + b)[jnp.arange(rows), labels])

    def make(rng):
        layers = [
            (rng.normal(size=(m, n)) * (2 / m) ** 0.5, bias * rng.normal(size=n))
            for m, n in itertools.pairwise(widths)
        ]
        return (
            loss,
            layers,
            (rng.normal(size=(rows, widths[0])), rng.integers(widths[-1], size=rows)),
        )

    return make


def regression(penalty, draw, rows=200, spread=0.3):
    """The sum of `penalty(prediction, y, log_scale)` over rows whose y comes from `draw`."""

    def loss(at, X, y):
        return jnp.sum(penalty(X @ at["w"] + at["b"], y, at["s"]))

    def make(rng):
        at = {
            name: spread * rng.normal(size=size)
            for name, size in {"w": 6, "b": (), "s": ()}.items()
        }
        return loss, at, (rng.normal(size=(rows, 6)), draw(rng, rows).astype(float))

    return make


def normal(rng, rows):
    return rng.normal(size=rows)


def binary(rng, rows):
    return rng.integers(2, size=rows)


def counts(rng, rows):
    return rng.poisson(3, rows)


def logistic(z, y, _):
    return jax.nn.softplus(z) - y * z


def student(z, y, s):
    df = 3 + jnp.exp(s)
    constant = gammaln(df / 2) - gammaln((df + 1) / 2) + jnp.log(df) / 2
    return constant + s + (df + 1) / 2 * jnp.log1p(((y - z) / jnp.exp(s)) ** 2 / df)


def mixture(rng):
    def loss(at, x):
        logits, means, log_scales = at
        density = -(((x[:, None] - means) / jnp.exp(log_scales)) ** 2) / 2 - log_scales
        return -jax.nn.logsumexp(density + jax.nn.log_softmax(logits), 1).sum()

    return loss, tuple(rng.normal(size=(3, 4)) / 2), (2 * rng.normal(size=300),)


def gaussian_process(rng):
    def loss(at, t, y):
        height, length, noise = jnp.exp(at)
        K = height * jnp.exp(-(((t - t[:, None]) / length) ** 2)) + noise * jnp.eye(
            30, dtype=t.dtype
        )
        L = jnp.linalg.cholesky(K)
        return (jax.scipy.linalg.solve_triangular(L, y, lower=True) ** 2).sum() / 2 + jnp.log(
            L.diagonal()
        ).sum()

    return loss, rng.normal(size=3) - [0, 0, 1], (rng.uniform(0, 9, 30), rng.normal(size=30))


def recurrent(rng):
    def loss(at, xs):
        def step(h, x):
            return jnp.tanh(h @ at["W"] + x @ at["U"]), ((h[:, :3] - x) ** 2).mean()

        return jax.lax.scan(step, jnp.zeros((8, 20), xs.dtype), xs)[1].mean()

    at = {"W": rng.normal(size=(20, 20)) / 5, "U": rng.normal(size=(3, 20))}
    return loss, at, (rng.normal(size=(20, 8, 3)),)


def attention(rng):
    """The bias of the keys cancels in the softmax, so its gradient is nothing but rounding."""

    def loss(at, x):
        scores = (x @ at["Q"]) @ (x @ at["K"] + at["bias"]).T
        mixed = x + jax.nn.softmax(scores) @ x @ at["V"]
        return jnp.mean((jax.nn.standardize(mixed)[:-1] - x[1:]) ** 2)

    at = {name: rng.normal(size=(12, 12)) / 5 for name in "QKV"} | {"bias": rng.normal(size=12)}
    return loss, at, (rng.normal(size=(24, 12)),)


def convolution(rng):
    def loss(at, images, y):
        maps = jax.nn.relu(jax.lax.conv(images, at["kernel"], (1, 1), "SAME"))
        pooled = maps.reshape(8, 4, 4, 2, 4, 2).max((3, 5))
        return jnp.mean((pooled.reshape(8, -1) @ at["head"] - y) ** 2)

    at = {"kernel": rng.normal(size=(4, 1, 3, 3)) / 3, "head": rng.normal(size=64) / 8}
    return loss, at, (rng.normal(size=(8, 1, 8, 8)), rng.normal(size=8))


def held_out_error(rng):
    def loss(at, X, y):
        f = jaxlsq.fit(X[:20], y[:20], ridge=jnp.exp(at["ridge"]), weights=jnp.exp(at["weights"]))
        return jnp.mean(f.residuals(X[20:], y[20:]) ** 2)

    X, at = rng.normal(size=(40, 3)), {"ridge": rng.normal(size=3), "weights": rng.normal(size=20)}
    return loss, at, (X, X.sum(1) + rng.normal(size=40))


LOSSES = {
    "tanh layer": layer(jnp.tanh),
    "relu layer": layer(jax.nn.relu),
    "gelu network": network(jax.nn.gelu, (6, 10, 8, 3)),
    "relu network": network(jax.nn.relu, (6, 10, 8, 3)),
    "relu network with dead rows": network(jax.nn.relu, (6, 4, 8, 3), bias=0),
    "large tanh network": network(jnp.tanh, (32, 64, 48, 10), rows=128),
    "large relu network": network(jax.nn.relu, (32, 64, 48, 10), rows=128),
    "logistic": regression(logistic, binary),
    "logistic at zero": regression(logistic, binary, spread=0),
    "poisson": regression(lambda z, y, _: jnp.exp(z) - y * z + gammaln(y + 1), counts, rows=5000),
    "student": regression(student, normal),
    "laplace": regression(lambda z, y, s: jnp.abs(y - z) / jnp.exp(s) + s, normal),
    "hinge": regression(lambda z, y, _: jnp.maximum(0, 1 - (2 * y - 1) * z), binary),
    "mixture": mixture,
    "gaussian process": gaussian_process,
    "recurrent": recurrent,
    "attention": attention,
    "convolution": convolution,
    "fit inside": held_out_error,
}


def draw_loss(name, seed, dtype):
    """The loss, its point and its data, as NumPy arrays of `dtype`."""
    loss, *arrays = LOSSES[name](np.random.default_rng(seed))
    arrays = jax.tree.map(np.asarray, arrays)
    return loss, *jax.tree.map(lambda a: a.astype(dtype) if a.dtype.kind == "f" else a, arrays)
