"""The memory of `abele generate`, and the time to its first token."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import abele
from benchmarks.inference.generation import MODELS
from benchmarks.measure import Result, in_turns, peak_bytes

# What the first token may take beyond `import jax`.
EXTRA_SECONDS = {"135M": 0.5, "360M": 1.0, "1.7B": 1.0}


def _seconds_to_output(command: list[str], environment: Mapping[str, str]) -> float:
    """Until the first byte of the output, or the end of a command that has none."""
    started = time.perf_counter()
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment
    ) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read()
    assert process.returncode == 0, f"{command} failed."
    return seconds


def _measure(size: str, environment: Mapping[str, str], rounds: int) -> Iterator[Result]:
    allowed = abele.load(MODELS[size])._network.weight_bytes / 1e6 + 500
    command = [sys.executable, "-m", "abele", "generate", "What is the capital of France?"]
    command += ["--model", MODELS[size], "--temperature", "0"]
    for start in ("first", "second"):
        peak = peak_bytes(command, environment) / 1e6
        bound = f"weights + 500 MB: {allowed:.0f} MB"
        yield Result(f"{size}, peak memory, {start} start", f"{peak:.0f} MB", bound, allowed / peak, 1)

    commands = {"abele": command, "jax": [sys.executable, "-c", "import jax"]}
    times = in_turns(
        {name: partial(_seconds_to_output, c, environment) for name, c in commands.items()}, rounds
    )
    limit = times["jax"] + EXTRA_SECONDS[size]
    bound = f"`import jax` + {EXTRA_SECONDS[size]} s: {limit:.2f} s"
    yield Result(f"{size}, first token", f"{times['abele']:.2f} s", bound, limit / times["abele"], 1)


def results(sizes: Iterable[str], rounds: int) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as cache:
        for size in sizes:
            yield from _measure(size, os.environ | {"ABELE_CACHE_DIR": cache}, rounds)
