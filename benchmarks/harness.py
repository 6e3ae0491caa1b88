"""Races: contestants warmed up, checked, and timed in turn on one case."""

import enum
import importlib.util
import math
import statistics
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from benchmarks import libraries, meters
from benchmarks.problems import Shape

# Every contestant takes this many turns, so that a slow spell of the machine hits all alike.
ROUNDS = 3


class Role(enum.StrEnum):
    OURS = "ours"
    SAFE = "safe peer"
    UNGUARDED = "unguarded"


# Whoever takes this long, and twice the best of its role, is out of the running and timed once.
SLOW_SECONDS = {Role.OURS: 1.0, Role.SAFE: 0.25, Role.UNGUARDED: 0.25}
# Slower calls are not rerun for an exact peak, and malloc's spare pages may hide up to 64 MB of it.
RECOUNT_SECONDS = {Role.OURS: 1.0, Role.SAFE: 0.1, Role.UNGUARDED: 0.1}


@dataclass(frozen=True)
class Contestant:
    """`function(*arguments)`, where `answer` of the result must equal `expected`."""

    name: str
    role: Role
    function: Callable
    arguments: Sequence[Any]
    expected: np.ndarray
    """One entry per problem on the first axis; NaN where the answer must be NaN."""
    library: type[libraries.NumPy] = libraries.NumPy
    answer: Callable = lambda result: result
    needs: str | None = None
    """A module without which this contestant is skipped."""
    share: float = 1.0
    """The part of the work that it is given, for slow Python loops. Times are scaled up."""


@dataclass
class Entry:
    """One contestant's measurements. Times are in seconds, for the whole of the work."""

    name: str
    role: Role
    share: float = 1.0
    times: list[float] = field(default_factory=list)
    compile_seconds: float = 0.0
    peak_bytes: float = math.nan
    output_bytes: int = 0
    error: float = math.nan
    fault: str | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.times) if self.times else math.nan


@dataclass
class Race:
    """The results of one case. What was skipped, failed or was wrong reads as NaN."""

    name: str
    entries: list[Entry]
    floor: float = math.nan

    def _entry(self, name: str) -> Entry:
        sound = (entry for entry in self.entries if entry.name == name and not entry.fault)
        return next(sound, Entry(name, Role.OURS))

    def seconds(self, name: str) -> float:
        return self._entry(name).median

    def extra_bytes(self, name: str) -> float:
        """Peak memory, outputs aside."""
        entry = self._entry(name)
        return float(np.maximum(entry.peak_bytes - entry.output_bytes, 0))

    def fastest(self, role: Role = Role.SAFE) -> float:
        times = [entry.median for entry in self.entries if entry.role == role and not entry.fault]
        return min(times, default=math.nan)

    def speedup(self, name: str, *peers: str) -> float:
        """The time of the fastest of `peers` (by default, of all safe peers) over `name`'s."""
        best = np.fmin.reduce([self.seconds(peer) for peer in peers]) if peers else self.fastest()
        return float(best) / self.seconds(name)


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    at_least: float | None
    at_most: float | None

    @property
    def met(self) -> bool:
        return self.value >= self.at_least if self.at_most is None else self.value <= self.at_most


@dataclass(frozen=True)
class Settings:
    quick: bool = False
    cases: Sequence[str] = ()
    only: Sequence[str] = ()
    shapes: Sequence[Shape] = ()
    dtypes: Sequence[str] = ("float64", "float32")
    seconds: float = 0.3
    seed: int = 0


@dataclass
class Bench:
    """What a suite's `run` is given: the settings, and a place for its races and figures."""

    settings: Settings
    on_race: Callable[[Race], None] = lambda race: None
    races: list[Race] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def failures(self) -> list[str]:
        return [
            f"{race.name}: {entry.name}: {entry.fault}"
            for race in self.races
            for entry in race.entries
            if entry.role == Role.OURS and entry.fault
        ]

    def rng(self) -> np.random.Generator:
        """A fresh generator, so that a case's data do not depend on which cases ran before."""
        return np.random.default_rng(self.settings.seed)

    def shapes(self, full: Sequence[Shape], quick: Sequence[Shape]) -> Sequence[Shape]:
        return self.settings.shapes or (quick if self.settings.quick else full)

    def dtype(self, preferred: str = "float64") -> str:
        """The dtype of a case that runs in only one."""
        return preferred if preferred in self.settings.dtypes else self.settings.dtypes[0]

    def wants(self, case: str) -> bool:
        return _selected(case, self.settings.cases)

    def figure(self, name, value, *, at_least=None, at_most=None, unit="×") -> None:
        """Report a measurement against one bound. NaN, meaning not measured, is left out."""
        if not math.isnan(value):
            self.figures.append(Figure(name, float(value), unit, at_least, at_most))

    def race(
        self,
        case: str,
        dtype: str,
        contestants: Iterable[Contestant],
        *,
        tolerance: float | None = None,
        floor: float = math.nan,
    ) -> Race:
        """Run one case. Pass a generator, and no data are made for a case that is not selected."""
        race = Race(f"{case}, {dtype}", [], floor)
        if not self.wants(race.name):
            return race
        entrants = [entrant for entrant in contestants if self.admits(entrant.name, entrant.needs)]
        if not entrants:
            return race
        tolerance = tolerance or 10 * math.sqrt(np.finfo(dtype).eps)
        # Users with NumPy data leave JAX at its default.
        on_jax = any(issubclass(entrant.library, libraries.Jax) for entrant in entrants)
        with jax.enable_x64(on_jax and dtype == "float64"):
            seen = {entry.name for earlier in self.races for entry in earlier.entries}
            warm = [_warm_up(entrant, tolerance, entrant.name in seen) for entrant in entrants]
            race.entries = [entry for entry, _ in warm]
            _take_turns([pair for pair in warm if _repeats(pair[0], race)], self.settings.seconds)
        self.record(race)
        return race

    def record(self, race: Race) -> None:
        """Report a race that has been run."""
        self.races.append(race)
        self.on_race(race)

    def admits(self, contestant: str, needs: str | None = None) -> bool:
        """Whether a contestant is selected, and any module that it needs is installed."""
        selected = _selected(contestant, self.settings.only)
        return selected and (needs is None or self.has(contestant, needs))

    def has(self, name: str, module: str) -> bool:
        """Whether `module` is installed. If it is not, `name` is reported as skipped."""
        if not importlib.util.find_spec(module):
            self.skipped[name] = f"{module} is not installed"
            return False
        return True


def worst_error(answer: np.ndarray, expected: np.ndarray) -> float:
    """The largest ‖answer − expected‖ / max(‖expected‖, 1) of the problems that were answered."""
    expected = expected[: len(answer)]
    if answer.shape != expected.shape or (np.isnan(answer) != np.isnan(expected)).any():
        return math.inf

    def norms(array):
        return np.linalg.norm(
            np.where(np.isnan(expected), 0, array).reshape(len(array), -1), axis=1
        )

    return float(np.max(norms(answer - expected) / np.maximum(norms(expected), 1)))


def _selected(name: str, choices: Sequence[str]) -> bool:
    return not choices or any(choice in name for choice in choices)


def _timed(call: Callable) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def _warm_up(contestant: Contestant, tolerance: float, seen: bool) -> tuple[Entry, Callable | None]:
    """Compile, then make one call that gives the answer, the memory and a first time."""
    entry = Entry(contestant.name, contestant.role, contestant.share)
    try:
        if contestant.needs:
            importlib.import_module(contestant.needs)  # Not to be counted as compiling.
        with meters.compilation() as compilation:
            call = contestant.library(contestant.function, contestant.arguments)
            # Ours compiles when it is first called. A peer only sets up its library, once.
            if contestant.role == Role.OURS or not seen:
                call()
        meters.wait_until_idle()
        with call.peak() as peak:
            seconds, result = _timed(call)
        answer = call.fetch(contestant.answer(result))
    except Exception as error:  # A peer that runs out of memory must not end the whole run.
        if contestant.role == Role.OURS:
            traceback.print_exc()
        entry.fault = f"raised {type(error).__name__}: {' '.join(str(error).split())[:100]}"
        return entry, None
    entry.times = [seconds / entry.share]
    entry.compile_seconds = compilation.seconds if compilation.count else 0.0
    if entry.share == 1:
        recounts = _recount_peaks(call) if seconds < RECOUNT_SECONDS[entry.role] else []
        entry.peak_bytes = max([peak.bytes, *recounts])
    entry.output_bytes = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(result))
    entry.error = worst_error(answer, contestant.expected)
    unanswered = len(answer) < round(entry.share * len(contestant.expected))
    if unanswered or not entry.error <= tolerance:
        entry.fault = "wrong answer"
    return entry, call


def _recount_peaks(call: libraries.NumPy) -> list[float]:
    """The first of these calls frees the spare pages that it finds, and the others count them."""
    peaks = []
    with meters.prompt_release():
        for _ in range(3):
            meters.wait_until_idle()
            with call.peak() as peak:
                call()
            peaks.append(peak.bytes)
    return peaks


def _repeats(entry: Entry, race: Race) -> bool:
    limit = max(SLOW_SECONDS[entry.role], 2 * race.fastest(entry.role))
    return not entry.fault and entry.median <= limit


def _take_turns(contestants: Sequence[tuple[Entry, Callable]], seconds: float) -> None:
    for entry, _ in contestants:
        entry.times.clear()
    for _ in range(ROUNDS):
        for entry, call in contestants:
            meters.wait_until_idle()
            end = time.perf_counter() + seconds / ROUNDS
            while True:
                entry.times.append(_timed(call)[0] / entry.share)
                if time.perf_counter() >= end:
                    break
