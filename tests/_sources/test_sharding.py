"""Sharded arrays give the answers of one device, and their rows stay where they are.

JAX fixes its devices when it starts, so each scenario runs this file as a program.
"""

import os
import pathlib
import re
import socket
import subprocess
import sys
import warnings

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlsq
from tests.planted import lapack

close = np.testing.assert_allclose
COLLECTIVE = r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\S*\("


def run(*commands):
    root = str(pathlib.Path(__file__).parents[2])
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1", "PYTHONPATH": root}
    env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # It compiles sooner, and partitions alike.
    programs = [
        subprocess.Popen([sys.executable, __file__, *command], env=env, stderr=subprocess.PIPE)
        for command in commands
    ]
    try:
        for program in programs:
            errors = program.communicate(timeout=300)[1].decode()
            assert program.returncode == 0, errors
    finally:
        for program in programs:
            program.kill()


def test_several_devices():
    run(["devices"])


def test_explicit_axes():
    run(["explicit"])


def test_inside_shard_map():
    run(["mapped"])


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    run(["process", address, "0"], ["process", address, "1"])


def exchanged(compiled):
    """How many numbers each collective of a compiled program delivers."""
    results = " ".join(re.findall(COLLECTIVE, compiled.as_text()))
    shapes = re.findall(r"\[([\d,]*)\]", results)
    return [np.prod([int(size) for size in shape.split(",") if size]) for shape in shapes]


def tall():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 2)) + np.linspace(0, 9, 2000)[:, None]
    X[:500, 1] = 0  # One shard alone is rank-deficient.
    return X, 1 + X @ [2, 3] + rng.normal(size=2000)


def devices():
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Explicit,))
    split = NamedSharding(mesh, P("d"))

    X, y = tall()
    X, y = X.reshape(8, 250, 2), y.reshape(8, 250)
    arrays = jax.device_put((X, y), split)
    compiled = jax.jit(jaxlsq.fit).lower(*arrays).compile()
    assert not exchanged(compiled)
    f = compiled(*arrays)
    assert f.coef.sharding.is_equivalent_to(split, 2)
    assert np.asarray(f.status).tolist() == [jaxlsq.Status.RANK_DEFICIENT] * 2 + [0] * 6
    close(f.params, [lapack(*pair) for pair in zip(X, y, strict=True)], atol=1e-10)
    assert np.isfinite(np.asarray(f.stderr)[2:]).all()

    def loss(X, y):
        f = jaxlsq.fit(X, y, cov="HC0")
        return f.coef[0], (f.params, f.stderr)

    X, y = tall()
    arrays = jax.device_put((X, y), split)
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.grad(loss, 1, has_aux=True)).lower(*arrays).compile()
    assert 0 < max(exchanged(compiled)) <= mesh.size * (2 + 2) ** 2
    gradient, (params, stderr) = compiled(*arrays)
    solver = np.linalg.pinv(A := np.c_[np.ones(len(X)), X])
    close(params, solver @ y, rtol=1e-11)
    close(gradient, solver[1], atol=1e-13)
    close(stderr, np.linalg.norm(solver * (y - A @ solver @ y), axis=1), rtol=1e-10)


def hard_batch():
    """Four problems: plain, with κ near 1e3, with a repeated column, and with a gap."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4, 24, 2))
    X[1, :, 1] = X[1, :, 0] + 1e-3 * X[1, :, 1]
    X[2, :, 1] = X[2, :, 0]
    y = X.sum(-1) + rng.standard_t(3, (4, 24))
    y[3, 5] = np.nan
    return X, y


def assert_same(found, expected):
    """`expected` comes from the NumPy route, which has no devices."""
    for name, values in expected.items():
        close(found[name], values, rtol=1e-7, atol=1e-10, err_msg=name)


def total(fields):
    return sum(jax.numpy.nansum(values) for values in fields.values())


def assert_gradient(gradient, function, at, step=1e-5):
    move = np.random.default_rng(1).normal(size=at.shape)
    up, down = (sum(map(np.nansum, function(at + h * move).values())) for h in (step, -step))
    close((np.asarray(gradient) * move).sum(), (up - down) / (2 * step), rtol=1e-6)


def explicit():
    """On a mesh as `jax.make_mesh` gives it, and with none set."""
    jax.config.update("jax_num_cpu_devices", 4)
    mesh, (X, y) = jax.make_mesh((4,), ("d",)), hard_batch()

    def split(a, *spec):
        return jax.device_put(a, NamedSharding(mesh, P(*spec)))

    def statistics(f, X, y):
        fields = {name: getattr(f, name) for name in ("params", "stderr", "fvalue")}
        fields |= {"first": f[0].params, "some": f[[1, 3]].stderr, "residuals": f.residuals(X, y)}
        return fields | {"studentised": jaxlsq.diagnose(f, X, y).studentised}

    def by_problems(X, y):
        f = jaxlsq.fit(X, y, missing="drop", method="qr")
        return statistics(f, X, y) | {"adjusted": jaxlsq.adjust_pvalues(f.r2)}

    found = jax.jit(by_problems)(split(X, "d"), split(y, "d"))
    assert_same(found, by_problems(X, y))
    assert found["fvalue"].sharding.spec == P("d")

    def by_targets(Y):
        f = jaxlsq.fit(X[0], Y, missing="drop", method="qr")
        fields = {"params": f.params, "some": f[[1, 3]].rss, "residuals": f.residuals(X[0], Y)}
        return total(fields) if isinstance(Y, jax.Array) else None, fields

    gradient, found = jax.jit(jax.grad(by_targets, has_aux=True))(split(y.T, None, "d"))
    assert_same(found, by_targets(y.T)[1])
    assert_gradient(gradient, lambda Y: by_targets(Y)[1], y.T)

    by_rows = split(X, None, "d"), split(y, None, "d")
    assert np.asarray(jaxlsq.fit(*by_rows, method="qr", missing="drop").rung).tolist() == [3] * 4

    def mapped(X, y):
        return {"params": jaxlsq.fit(X, y, missing="drop", method="qr").params}

    assert_same(jax.vmap(mapped)(split(X, "d"), split(y, "d")), mapped(X, y))

    # JAX checks shardings as it traces, so the rest need not be compiled.
    assert jax.eval_shape(jaxlsq.fit_robust, *by_rows).weights.shape == y.shape
    for spec in (("d",), (None, "d")):
        arrays = split(X, *spec), split(y, *spec)
        windows = jax.eval_shape(lambda X, y: jaxlsq.fit_rolling(X, y, 6).predict(X), *arrays)
        assert windows.shape == y.shape
    table = [split(a, "d") for a in (X[0], y[0], np.arange(24) % 3)]
    groups = jax.eval_shape(
        lambda X, y, g: jaxlsq.fit_groups(X, y, g, num_groups=3).predict_interval(X, groups=g),
        *table,
    )
    clustered = jax.eval_shape(
        lambda X, y, g: jaxlsq.fit(X, y, cov=jaxlsq.Cluster(g), method="qr").stderr, *table
    )
    assert groups.shape == (24, 2) and clustered.shape == (3,)


def mapped():
    """With the defaults of `shard_map`, which checks what varies from device to device."""
    jax.config.update("jax_num_cpu_devices", 4)
    mesh, (X, y) = jax.make_mesh((4,), ("d",), (AxisType.Auto,)), hard_batch()
    y = np.nan_to_num(y)

    def on_each(function, *in_specs):
        return jax.shard_map(function, mesh=mesh, in_specs=in_specs or P("d"), out_specs=P("d"))

    def shifted(X, y, shift):
        return {"coef": jaxlsq.lstsq(X, y + shift[None]).coef}

    def loss(shift):
        fields = on_each(shifted, P("d"), P("d"), P())(X, y, shift)
        return total(fields), fields

    # Only some devices take the branch that repairs, and all share `shift`.
    gradient, found = jax.jit(jax.grad(loss, has_aux=True))(np.zeros(24))
    solvers = np.linalg.pinv(X)
    close(found["coef"], (solvers @ y[..., None])[..., 0], rtol=1e-9)
    close(gradient, solvers.sum((0, 1)), atol=1e-9)

    def tables(X, y):
        return {"windows": jaxlsq.fit_rolling(X, y, 6).params}

    alone = [tables(X[i : i + 1], y[i : i + 1]) for i in range(4)]
    assert_same(jax.jit(on_each(tables))(X, y), jax.tree.map(lambda *a: np.concatenate(a), *alone))

    def others(X, y):
        coefs = {method: jaxlsq.lstsq(X, y, method=method).coef for method in ("gd", "cg")}
        return coefs | {
            "groups": jaxlsq.fit_groups(X[0], y[0], np.arange(24) % 2).stderr[None],
            "robust": jaxlsq.fit_robust(X, y).coef,
            "path": jaxlsq.ridge_cv(X, y).fit.coef,
            "windows": jax.vmap(lambda X, y: jaxlsq.fit_rolling(X, y, 6).coef)(X, y),
        }

    # A penalty that the problems share must not come back as one for each device.
    whole = jax.eval_shape(
        on_each(lambda X, y: jaxlsq.fit(X, y, ridge=1.0, method="qr")), X[[0] * 8], y[[0] * 8]
    )
    assert whole.stderr.shape == (8, 3)

    # Those checks are made as JAX traces, so the rest need not be compiled.
    assert jax.eval_shape(jax.grad(lambda X: total(on_each(others)(X, y))), X).shape == X.shape


def process(address, rank):
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    split = NamedSharding(jax.make_mesh((2,), ("d",), (AxisType.Auto,)), P("d"))
    X, y = tall()
    X = X - X.mean(0) + np.random.default_rng(1).normal(0, 3, X.shape)  # No repair is compiled.
    own = (np.split(a, 2)[int(rank)] for a in (X, y))
    f = jaxlsq.fit(*(jax.make_array_from_process_local_data(split, a) for a in own))
    close(np.asarray(f.params), lapack(X, y), rtol=1e-11)
    assert f.nobs == len(y)


if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxlsq.FitWarning)
    scenarios = {each.__name__: each for each in (devices, explicit, mapped, process)}
    scenarios[sys.argv[1]](*sys.argv[2:])
