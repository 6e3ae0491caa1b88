"""Sharded arrays give the answers of one device, and their rows stay where they are.

JAX fixes its devices when it starts, so each scenario runs this file as a program.
"""

import os
import pathlib
import re
import socket
import subprocess
import sys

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


def process(address, rank):
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    split = NamedSharding(jax.make_mesh((2,), ("d",), (AxisType.Auto,)), P("d"))
    X, y = tall()
    own = (np.split(a, 2)[int(rank)] for a in (X, y))
    f = jaxlsq.fit(*(jax.make_array_from_process_local_data(split, a) for a in own))
    close(np.asarray(f.params), lapack(X, y), rtol=1e-11)
    assert f.nobs == len(y)


if __name__ == "__main__":
    {"devices": devices, "process": process}[sys.argv[1]](*sys.argv[2:])
