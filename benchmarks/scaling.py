"""Replicas over devices and instances: memory, traffic, the time of a step, and that of compiling."""

import argparse
import functools
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator

import jax
import numpy as np

import popxl
from benchmarks.measure import Result, in_turns, report
from benchmarks.scaling_steps import WEIGHT_BYTES, abele_ir
from popxl_addons import host_store

_DEVICES = 2


def _worst(launcher: list[str], *options: object, cores: int | None = None) -> dict[str, float]:
    """The largest of each figure over the processes of one run of the step."""
    allowed = sorted(os.sched_getaffinity(0))
    command = [sys.executable, *launcher, "-m", "benchmarks.scaling_steps", *map(str, options)]
    os.sched_setaffinity(0, allowed[:cores])
    try:
        output = subprocess.check_output(command, text=True)
    finally:
        os.sched_setaffinity(0, allowed)
    figures = [json.loads(found) for found in re.findall(r"\{.*?\}", output)]
    return {name: max(process[name] for process in figures) for name in figures[0]}


def _instances(count: int) -> list[str]:
    return ["-m", "abele", "run", f"--instances={count}"]


def _megabytes(count: float) -> str:
    return f"{count / 1e6:.1f} MB"


def sizes() -> Iterator[Result]:
    """The figures that a busy machine does not change."""
    for count in (2, 4, 8):
        ring = 2 * (count - 1) / count * WEIGHT_BYTES
        for options in ([], ["--sharded"]):
            figures = _worst(_instances(count), "--batch=8", "--steps=2", *options)
            work = f"Sent in a step by each of {count} instances{', sharded' if options else ''}"
            yield Result(
                work, _megabytes(figures["sent"]), f"a ring, {_megabytes(ring)}", ring / figures["sent"], None
            )
        if count == 4:
            held, whole = figures["state"], 2 * WEIGHT_BYTES
            work = "Sharded optimiser state on each of 4 instances"
            yield Result(work, _megabytes(held), f"all of it, {_megabytes(whole)}", whole / held, 1 / 0.3)

    ir, data = popxl.Ir(8), np.ones(1 << 20, np.float32)
    with ir.main_graph:
        host_store(popxl.ops.sum(popxl.variable(data)))
    with popxl.Session(ir, "ipu_model") as session:
        held = sum(part.data.nbytes for array in session._state.fixed for part in array.addressable_shards)
    once = _DEVICES * data.nbytes
    work = f"An unmodified variable of 8 replicas on {_DEVICES} devices"
    yield Result(work, _megabytes(held), f"once a device, {_megabytes(once)}", once / held, 1)


def _seconds_to_compile(replicas: int) -> float:
    ir = abele_ir(replicas, batch=8 * replicas, sharded=True)[0]
    jax.clear_caches()
    started = time.perf_counter()
    popxl.Session(ir, "ipu_model")
    return time.perf_counter() - started


def timings(batch: int, steps: int, rounds: int) -> Iterator[Result]:
    """The figures that need two idle cores."""
    few, many = in_turns({n: functools.partial(_seconds_to_compile, n) for n in (4, 256)}, rounds).values()
    yield Result("Compiling for 256 replicas", f"{many:.2f} s", f"for 4, {few:.2f} s", few / many, 0.5)

    def seconds(launcher: list[str], cores: int, *options: str) -> float:
        return _worst(launcher, f"--batch={batch}", f"--steps={steps}", *options, cores=cores)["seconds"]

    contenders = {
        "two": lambda: seconds(_instances(2), 2),
        "one": lambda: seconds(_instances(1), 1),
        "torch": lambda: seconds([], 2, "--torch=2"),
    }
    two, one, torch = (1000 * value for value in in_turns(contenders, rounds).values())
    work = f"A step of {batch} rows on 2 instances with a core each"
    yield Result(work, f"{two:.0f} ms", f"1 instance, {one:.0f} ms", one / two, 1.7)
    yield Result(work, f"{two:.0f} ms", f"DistributedDataParallel, {torch:.0f} ms", torch / two, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--only", choices=["sizes", "timings"])
    parser.add_argument("--batch", type=int, default=4096, help="the rows of a timed step")
    parser.add_argument("--steps", type=int, default=10, help="the timed steps in each turn")
    parser.add_argument("--rounds", type=int, default=3, help="how many turns each contender takes")
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", _DEVICES)
    if arguments.only != "timings":
        report(sizes())
    if arguments.only != "sizes":
        report(timings(arguments.batch, arguments.steps, arguments.rounds))
