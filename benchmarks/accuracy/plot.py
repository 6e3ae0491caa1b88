"""Correct digits against condition number, beside the peers."""

import numpy as np

from . import exact, peers, problems

SHAPE = (16, 6)
LEVELS, REPEATS = 16, 8
SHOWN_PEERS = ("lineax QR", "jax.numpy", "NumPy")
PANELS = {"small residual": (1e-6, 0), "large residual": (1, 0), "mixed units": (1e-6, 0.3)}


def _problems(rng, dtype, conds, noise, units):
    """`units` spreads the columns' scales over eps^±units."""
    X = np.stack([problems.conditioned(rng, *SHAPE, c) for c in np.repeat(conds, REPEATS)])
    y = np.stack([problems.target(rng, x, noise) for x in X]).astype(dtype)
    scales = float(np.finfo(dtype).eps) ** (units * np.linspace(-1, 1, SHAPE[1]))
    X = (X * scales).astype(dtype)
    return problems.Batch(X, y, None, list(map(exact.solve, X, y, strict=True)))


def _median(values):
    return np.median(np.reshape(values, (LEVELS, REPEATS)), axis=1)


def _digits(batch, coefs):
    errors = [
        exact.norm(answer.lengths * (coef - answer.coef)) / answer.size
        for answer, coef in zip(batch.answers, coefs, strict=True)
    ]
    floor = np.finfo(batch.X.dtype).eps / 2
    return _median(-np.log10(np.clip(np.nan_to_num(errors, nan=1), floor, 1)))


def save(path):
    from matplotlib.figure import Figure

    rng = np.random.default_rng(0)
    others = {name: solve for name, solve in peers.installed().items() if name in SHOWN_PEERS}
    figure = Figure(figsize=(11, 6), layout="constrained")
    grid = figure.subplots(2, len(PANELS), sharex="row", sharey="row")
    for row, dtype in zip(grid, (np.float64, np.float32), strict=True):
        conds = np.geomspace(1, 1 / np.finfo(dtype).eps, LEVELS)
        for axes, (title, kind) in zip(row, PANELS.items(), strict=True):
            batch = _problems(rng, dtype, conds, *kind)
            x = _median([answer.cond for answer in batch.answers])
            for method in ("precise", "auto"):
                result = batch.solve(method)
                digits, flagged = _digits(batch, result.coef), _median(result.status > 0) > 0
                (line,) = axes.semilogx(x, digits, linewidth=2, label=f'jaxlsq "{method}"')
                axes.plot(x[flagged], digits[flagged], "x", color=line.get_color())
            for name, solve in others.items():
                digits = _digits(batch, map(solve, batch.X, batch.y, strict=True))
                axes.semilogx(x, digits, "--", linewidth=1, label=name)
            axes.set_title(f"{np.dtype(dtype)}, {title}", fontsize=10)
            axes.grid(alpha=0.3)
    grid[0, 0].plot([], [], "kx", label="flagged")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
    figure.supxlabel("condition number of the columns scaled to unit length", fontsize=10)
    figure.supylabel(f"correct digits (median of {REPEATS})", fontsize=10)
    figure.savefig(path, dpi=100)
