"""Results as Markdown tables, JSON and charts."""

import dataclasses
import importlib.util
import json
import math
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import Bench, Entry, Figure, Race, Role

LEGEND = (
    "Times are medians of interleaved runs. Speed is the time of the case's fastest safe peer over"
    " the contestant's. Compile is blank where nothing new was compiled. Peak is the memory that"
    " one call adds, its output included. Error is that of the worst problem, against NumPy in"
    " float64 or, for a fresh process, against the peer."
)
SCRIPT = "script: "  # begins the name of a race between whole scripts
COLOURS = {Role.OURS: "tab:blue", Role.SAFE: "tab:orange", Role.UNGUARDED: "darkgrey"}


def header(about: dict[str, str]) -> str:
    return "; ".join(f"{key} {value}" for key, value in about.items()) + f"\n\n{LEGEND}\n"


def race_table(race: Race) -> str:
    safe = race.fastest()
    rows = [
        [
            entry.name,
            _number(1e3 * entry.median),
            _number(safe / entry.median, "×"),
            _number(entry.compile_seconds or math.nan),
            "" if math.isnan(entry.peak_bytes) else f"{entry.peak_bytes / 1e6:.1f}",
            "" if math.isnan(entry.error) else f"{entry.error:.0e}",
            _note(entry),
        ]
        for entry in race.entries
    ]
    if not math.isnan(race.floor):
        speed = _number(safe / race.floor, "×")
        rows.append(["floor", _number(1e3 * race.floor), speed, "", "", "", "bandwidth or flops"])
    titles = ["contestant", "ms", "speed", "compile s", "peak MB", "error", "note"]
    return f"### {race.name}\n\n{_table(titles, '<>>>>><', rows)}\n"


def summary(bench: Bench) -> str:
    rows = [
        [
            figure.name,
            _number(figure.value, figure.unit),
            _target(figure),
            "met" if figure.met else "MISSED",
        ]
        for figure in bench.figures
    ]
    table = _table(["figure", "measured", "target", ""], "<>><", rows)
    return "\n".join(
        [
            f"## Targets\n\n{table}\n" if rows else "No target was measured by this selection.\n",
            *(f"- Skipped {name}: {why}." for name, why in bench.skipped.items()),
            *(f"- FAILED {failure}" for failure in bench.failures),
        ]
    )


def write(folder: Path, about: dict[str, str], bench: Bench) -> list[Path]:
    data, text, chart = (folder / f"speed.{suffix}" for suffix in ["json", "md", "png"])
    record = {
        "machine": about,
        "settings": dataclasses.asdict(bench.settings),
        "figures": [dataclasses.asdict(figure) | {"met": figure.met} for figure in bench.figures],
        "races": [
            {"name": race.name, "floor": race.floor, "entries": list(map(_record, race.entries))}
            for race in bench.races
        ],
        "skipped": bench.skipped,
    }
    # JSON has no NaN or infinity; a round trip turns them into null.
    record = json.loads(json.dumps(record), parse_constant=lambda _: None)
    data.write_text(json.dumps(record, indent=1) + "\n")
    sections = ["# Speed\n", header(about), summary(bench), "\n## Cases\n"]
    text.write_text("\n".join([*sections, *map(race_table, bench.races)]), encoding="utf-8")
    compared = [race for race in bench.races if not math.isnan(race.fastest())]
    if not importlib.util.find_spec("matplotlib"):
        print("- Skipped the charts: matplotlib is not installed.")
        return [data, text]
    sound = [race for race in compared if not math.isnan(race.fastest(Role.OURS))]
    scripts = [race for race in sound if race.name.startswith(SCRIPT)]
    charts = {chart: (_draw, compared), folder / "scripts.png": (_draw_scripts, scripts)}
    charts = {path: (draw, races) for path, (draw, races) in charts.items() if races}
    for path, (draw, races) in charts.items():
        draw(path, races)
    return [data, text, *charts]


def _record(entry: Entry) -> dict:
    record = dataclasses.asdict(entry)
    times = record.pop("times")
    return record | {"median": entry.median, "best": min(times, default=None), "runs": len(times)}


def _draw(path: Path, races: Sequence[Race]) -> None:
    from matplotlib import figure

    chart = figure.Figure(figsize=(11, 1.5 + 0.28 * len(races)), layout="constrained")
    axes = chart.subplots()
    series: dict[tuple[Role, str], list[tuple[float, int]]] = {}
    for row, race in enumerate(races):
        for entry in race.entries:
            if not entry.fault:
                label = entry.name if entry.role == Role.OURS else entry.role.value
                speed = race.fastest() / entry.median
                series.setdefault((entry.role, label), []).append((speed, row))
    markers = iter("osD^v<>PX*hp" * len(series))
    for (role, label), points in sorted(series.items()):
        marker = next(markers) if role == Role.OURS else "."
        axes.scatter(*zip(*points, strict=True), c=COLOURS[role], marker=marker, label=label)
    floors = [race.fastest() / race.floor for race in races]
    axes.scatter(floors, range(len(races)), c="black", marker="|", label="floor")
    axes.axvline(1, color=COLOURS[Role.SAFE], linewidth=0.8)
    axes.set(xscale="log", xlabel="speed over the fastest safe peer", axisbelow=True)
    axes.set_yticks(range(len(races)), [race.name for race in races], fontsize=8)
    axes.set_ylim(len(races) - 0.5, -0.5)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.grid(alpha=0.3)
    chart.legend(loc="outside right upper", fontsize=8)
    chart.savefig(path, dpi=130)


def _draw_scripts(path: Path, races: Sequence[Race]) -> None:
    from matplotlib import figure

    speeds = [(race.fastest() / race.fastest(Role.OURS), race) for race in races]
    speeds.sort(key=lambda pair: pair[0])
    chart = figure.Figure(figsize=(8, 0.9 + 0.23 * len(races)), layout="constrained")
    axes = chart.subplots()
    for row, (speed, race) in enumerate(speeds):
        peer = next(entry.name for entry in race.entries if entry.role == Role.SAFE)
        axes.barh(row, speed - 1, left=1, color=COLOURS[Role.OURS])
        axes.annotate(f" {speed:.1f}× {peer}", (max(speed, 1), row), va="center", fontsize=8)
    names = [race.name.removeprefix(SCRIPT).rpartition(",")[0] for _, race in speeds]
    axes.set_yticks(range(len(speeds)), names, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.7, 4 * speeds[-1][0]), xlabel="speed-up of a whole script")
    axes.set_xticks([1, 2, 5, 10, 20], [f"{tick}×" for tick in (1, 2, 5, 10, 20)])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(path, dpi=100)


def _note(entry: Entry) -> str:
    notes = {
        "unguarded": entry.role == Role.UNGUARDED,
        entry.fault: entry.fault,
        "timed once": len(entry.times) == 1,
        f"scaled from {entry.share:.0%} of the work": entry.share < 1,
    }
    return "; ".join(note for note, applies in notes.items() if applies)


def _target(figure: Figure) -> str:
    bound = f"≥ {figure.at_least:g}" if figure.at_most is None else f"≤ {figure.at_most:g}"
    return bound + figure.unit


def _number(value: float, unit: str = "") -> str:
    if math.isnan(value):
        return ""
    return (f"{value:.0f}" if value >= 100 else f"{value:.3g}") + unit


def _table(titles: Sequence[str], alignment: str, rows: Sequence[Sequence[str]]) -> str:
    """Markdown that also lines up in a terminal."""
    widths = [max(3, *map(len, column)) for column in zip(titles, *rows, strict=True)]
    columns = list(zip(alignment, widths, strict=True))
    rule = ["-" * (width - 1) + (":" if side == ">" else "-") for side, width in columns]

    def line(cells):
        padded = (f"{cell:{s}{w}}" for cell, (s, w) in zip(cells, columns, strict=True))
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [titles, rule, *rows]))
