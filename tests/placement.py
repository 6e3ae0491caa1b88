"""Ways to make small problems run where only large or sharded ones would."""

import os
import pathlib
import pickle
import subprocess
import sys
import tempfile

import jax

from jaxlsq._kernels import sizes

DEVICES = 4


def compile_tiles(monkeypatch):
    """Have NumPy batches of any size compiled in tiles, for the rest of one test."""
    monkeypatch.setattr(sizes, "MODEST_BYTES", 0)


def on_several_devices(function, *arguments):
    """`function(*arguments)` in a new process, since JAX fixes its devices when it starts."""
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(DEVICES)}
    env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(jax.config.read("jax_disable_most_optimizations"))
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder) / "call.pickle"
        path.write_bytes(pickle.dumps((function, arguments)))
        program = subprocess.run(
            [sys.executable, "-m", "tests.placement", path],
            cwd=pathlib.Path(__file__).parent.parent,
            env=env,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert program.returncode == 0, program.stderr
        return pickle.loads(path.read_bytes())


if __name__ == "__main__":
    path = pathlib.Path(sys.argv[1])
    function, arguments = pickle.loads(path.read_bytes())
    path.write_bytes(pickle.dumps(function(*arguments)))
