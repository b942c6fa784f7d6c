"""The time from `abele generate` to its first token, once the model and its programs are cached."""

import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from functools import partial

from benchmarks.inference.generation import MODELS
from benchmarks.measure import Result, in_turns

# What the first token may take beyond `import jax`.
EXTRA_SECONDS = {"135M": 0.5, "360M": 1.0, "1.7B": 1.0}


def _seconds_to_output(command: list[str]) -> float:
    """Until the first byte of the output, or the end of a command that has none."""
    started = time.perf_counter()
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read()
    assert process.returncode == 0, f"{command} failed."
    return seconds


def _measure(size: str, rounds: int) -> Iterator[Result]:
    command = [sys.executable, "-m", "abele", "generate", "What is the capital of France?"]
    command += ["--model", MODELS[size], "--temperature", "0"]
    commands = {"abele": command, "jax": [sys.executable, "-c", "import jax"]}
    times = in_turns({name: partial(_seconds_to_output, c) for name, c in commands.items()}, rounds)
    limit = times["jax"] + EXTRA_SECONDS[size]
    bound = f"`import jax` + {EXTRA_SECONDS[size]} s: {limit:.2f} s"
    yield Result(f"{size}, first token", f"{times['abele']:.2f} s", bound, limit / times["abele"], 1)


def results(sizes: Iterable[str], rounds: int) -> Iterator[Result]:
    for size in sizes:
        yield from _measure(size, rounds)
