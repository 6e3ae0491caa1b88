"""What a call costs besides its time: compilation and memory."""

import contextlib
import ctypes
import math
import platform
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import jax

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass
class Compilation:
    count: int = 0
    spans: list[tuple[float, float]] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """Tracing, lowering and compiling. Spans nest, so this is the length of their union."""
        total = reached = 0.0
        for start, end in sorted(self.spans):
            total += max(end - max(start, reached), 0.0)
            reached = max(reached, end)
        return total


@contextlib.contextmanager
def compilation() -> Iterator[Compilation]:
    """Record what JAX compiles inside the block."""
    record = Compilation()

    def listen(event: str, start: float, end: float, **_: object) -> None:
        if event.startswith("/jax/core/compile/"):
            record.spans.append((start, end))
            record.count += event.endswith("backend_compile_duration")

    jax.monitoring.register_event_time_span_listener(listen)
    try:
        yield record
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)


@dataclass
class Peak:
    bytes: float = math.nan


@contextlib.contextmanager
def resident_peak() -> Iterator[Peak]:
    """Record how far the block raises this process's resident memory (NaN without glibc)."""
    peak = Peak()
    try:
        _GLIBC.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _high_water_mark()
    except OSError, AttributeError:
        before = None
    yield peak
    if before is not None:
        peak.bytes = max(_high_water_mark() - before, 0)


@contextlib.contextmanager
def prompt_release() -> Iterator[None]:
    """Have malloc return freed pages at once, since pages that it keeps are reused uncounted."""
    if _GLIBC:
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 0)
    try:
        yield
    finally:
        if _GLIBC:
            # Any mallopt stops glibc adapting these two, so leave them where adapting ends.
            _GLIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            _GLIBC.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def process_peak() -> float:
    """The most resident memory that this process has held; `getrusage` counts its parent's too."""
    try:
        return _high_water_mark()
    except OSError:
        return math.nan


def _high_water_mark() -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def wait_until_idle() -> None:
    """Let BLAS and OpenMP threads stop spinning, or they take a core from the next contestant."""
    step = 0.005
    for _ in range(60):
        before = time.process_time()
        time.sleep(step)
        if time.process_time() - before < step / 5:
            return
