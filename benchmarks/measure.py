"""Measuring contenders in turns, and reporting how they compare."""

import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from abele_kernels import kernel_name

Key = TypeVar("Key", bound=Hashable)

THREADS = len(os.sched_getaffinity(0))
# Every library's threads spin for a while after its turn, which would slow the next.
_SETTLING_SECONDS = 0.15


def in_turns(contenders: Mapping[Key, Callable[[], float]], rounds: int) -> dict[Key, float]:
    """The median of each contender's readings, after one that is thrown away."""
    readings: dict[Key, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, read in contenders.items():
            time.sleep(_SETTLING_SECONDS)
            readings[name].append(read())
    return {name: statistics.median(values[1:]) for name, values in readings.items()}


def timer(work: Callable[[], object], at_least: float = 0.15) -> Callable[[], float]:
    """A reading of the seconds that `work` takes, over as many calls as fill `at_least` seconds."""

    def read() -> float:
        calls, started = 0, time.perf_counter()
        while not calls or time.perf_counter() - started < at_least:
            work()
            calls += 1
        return (time.perf_counter() - started) / calls

    return read


def peak_bytes(command: list[str], environment: Mapping[str, str] | None = None) -> int:
    """The most memory that `command` holds, with the pages of the files that it maps."""
    # A child starts with its parent's peak, so a small process stands between.
    runner = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return 1024 * int(subprocess.check_output([sys.executable, "-c", runner, *command], env=environment))


@dataclass(frozen=True)
class Result:
    """A line of the table. `ratio` is above 1 where Abele is ahead of `peer`, and should reach `target`."""

    work: str
    ours: str
    peer: str
    ratio: float
    target: float | None


def machine() -> str:
    """The processor, threads and kernel of this run."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {THREADS} threads, kernel {kernel_name()}"


def report(results: Iterable[Result]) -> list[Result]:
    """Print a Markdown table, a line as each result comes."""
    print(f"{machine()}\n\n| Work | Abele | Against | Ratio | Target |\n|---|---|---|---|---|", flush=True)
    seen = []
    for result in results:
        verdict = (
            result.target and f"{result.target:.2f}{'' if result.ratio >= result.target else ', **missed**'}"
        )
        print(
            f"| {result.work} | {result.ours} | {result.peer} | {result.ratio:.2f} | {verdict or ''} |",
            flush=True,
        )
        seen.append(result)
    return seen
