"""Products with 4096x4096 layers."""

import statistics
from collections.abc import Iterator

import numpy as np

from benchmarks.inference import stacks
from benchmarks.measure import Result, in_turns, timer

WIDTH = 4096
# By the rows of the input. 32 layers are 300 MB, more than a processor's cache.
LAYERS = {1: 32, 8: 32, 128: 4}
TORCH_TYPES = ("float32", "bfloat16", "float16")
MODES = {"default": False, "int8": True}


def _milliseconds(layers: list[stacks.Layer], rows: int, rounds: int) -> dict[str, float]:
    x = np.random.default_rng(0).normal(size=(rows, WIDTH)).astype(np.float32)
    runs = {mode: stacks.in_abele(layers, x, 0, int8) for mode, int8 in MODES.items()}
    runs |= {f"ONNX Runtime level {level}": stacks.in_onnx_runtime(layers, x, level) for level in (0, 4)}
    runs |= {f"PyTorch int4 {name}": stacks.in_torch_int4(layers, x, name) for name in TORCH_TYPES}
    runs["PyTorch float32"] = stacks.in_torch_float(layers, x)
    expected = runs["PyTorch float32"]()
    for name, run in runs.items():
        error = np.linalg.norm(run() - expected) / np.linalg.norm(expected)
        assert error < 0.1, f"{name} computes something else: it is off by {error:.0%}."

    timers = {name: timer(run) for name, run in runs.items()}
    timers |= {f"{mode} dim=-1": timer(stacks.in_abele(layers, x, -1, int8)) for mode, int8 in MODES.items()}
    if rows == 1:
        size = sum(codes.nbytes // 2 + 2 * scale.nbytes for codes, scale in layers)
        timers["plain read"] = timer(stacks.plain_read(size))
    return {name: 1000 * seconds / len(layers) for name, seconds in in_turns(timers, rounds).items()}


def _compared(work: str, times: dict[str, float], ours: str, peer: str, target: float) -> Result:
    return Result(
        work, f"{times[ours]:.3g} ms", f"{peer}: {times[peer]:.3g} ms", times[peer] / times[ours], target
    )


def results(rounds: int) -> Iterator[Result]:
    layers = [stacks.random_layer(WIDTH, seed) for seed in range(max(LAYERS.values()))]
    times = {rows: _milliseconds(layers[:count], rows, rounds) for rows, count in LAYERS.items()}

    yield _compared("1 row, default, against float", times[1], "default", "PyTorch float32", 4)
    peers = {
        "default": ["ONNX Runtime level 0", *(f"PyTorch int4 {name}" for name in TORCH_TYPES)],
        "int8": ["ONNX Runtime level 4"],
    }
    for mode in MODES:
        cases = [
            _compared(f"{rows}-row layer, {mode}", found, mode, min(peers[mode], key=found.__getitem__), 1)
            for rows, found in times.items()
        ]
        yield from cases
        yield Result(
            f"Geometric mean, {mode}", "", "", statistics.geometric_mean(c.ratio for c in cases), 1.25
        )
    yield _compared("1 row, int8, against the limit", times[1], "int8", "plain read", 0.8)
    for mode in MODES:
        for rows, found in times.items():
            found["dim=0"] = found[mode]
            yield _compared(f"{rows}-row layer, {mode}, dim=-1", found, f"{mode} dim=-1", "dim=0", 1 / 1.5)
