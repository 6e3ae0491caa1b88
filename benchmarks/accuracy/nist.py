"""NIST's Statistical Reference Datasets for linear least squares."""

import dataclasses
import re

import numpy as np

from . import exact

NAMES = (
    *("Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"),
    *(f"Wampler{i}" for i in range(1, 6)),
)
CERTIFIED_DIGITS = 15


@dataclasses.dataclass(frozen=True)
class Dataset:
    design: np.ndarray
    """With the column of ones first, where the model has an intercept."""
    y: np.ndarray
    intercept: bool
    params: np.ndarray
    stderr: np.ndarray
    r2: float
    rss: float

    @property
    def features(self):
        return self.design[:, int(self.intercept) :]

    def digits(self, params):
        """The number of correct digits in the worst parameter."""
        error = np.abs(np.asarray(params) / self.params - 1).max()
        return float(-np.log10(np.clip(np.nan_to_num(error, nan=1), 10.0**-CERTIFIED_DIGITS, 1)))

    @property
    def limit(self):
        """The digits of the exact solution, once the data are rounded to float64."""
        return self.digits(exact.solve(self.design, self.y).coef)


def load(folder, name):
    """Read one set from the `nist` directory of the reference data in `folder`."""
    text = (folder / "nist" / f"{name}.dat").read_text()
    certified = np.array(re.findall(r"^ +B(\d+) +(\S+) +(\S+) *$", text, re.MULTILINE), float)
    powers, params, stderr = certified.T
    data = np.loadtxt(text.splitlines()[60:])
    y, x = data[:, 0], data[:, 1:]
    if x.shape[1] == 1:
        design = np.hstack([x ** int(k) for k in powers])
    else:
        design = np.hstack([np.ones((len(x), 1)), x])
    r2 = float(re.search(r"R-Squared +(\S+)", text)[1])
    rss = float(re.search(r"^Residual +\d+ +(\S+)", text, re.MULTILINE)[1])
    return Dataset(design, y, bool(powers[0] == 0), params, stderr, r2, rss)
