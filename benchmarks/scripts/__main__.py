"""Run one side of one script: `python -m benchmarks.scripts MODULE FUNCTION [ANSWER.npz]`."""

import importlib
import sys

import numpy as np

from benchmarks.scripts import Timed

module, function, *path = sys.argv[1:]
result = getattr(importlib.import_module(f"benchmarks.scripts.{module}"), function)()
if path:
    np.savez(path[0], **(result._asdict() if isinstance(result, Timed) else {"answer": result}))
