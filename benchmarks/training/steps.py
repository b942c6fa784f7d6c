"""Steps of training beside PyTorch's: their time, their memory and their matmuls."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

import popxl
from benchmarks.measure import Result, in_turns, peak_bytes, timer
from benchmarks.training import abele_steps, torch_steps
from benchmarks.training.networks import FEED_FORWARD, GPT2_SMALL, Network
from benchmarks.training.programs import running, streamed
from popxl import Tensor, ops
from popxl.analysis import analyse

HALF_TARGET = 1 / 1.15
# Long enough for the activations to outweigh a layer's gradients, with a head too small to matter.
RECOMPUTED = replace(GPT2_SMALL, rows=1024, vocabulary=256)

_TWO_STEPS = {
    "Abele": "with abele_steps.stepping(GPT2_SMALL) as step: step(), step()",
    "PyTorch": "step = torch_steps.stepping(GPT2_SMALL); step(), step()",
}


def _check_losses(steps: Mapping[str, Callable[[], float]]) -> None:
    """The second loss depends on the first step's gradients and updates."""
    losses = {name: np.array([step(), step()]) for name, step in steps.items()}
    for name, found in losses.items():
        # PopXL's loss adds 1e-7 to each probability, which shows with a large vocabulary.
        tolerance = 0.02 if name == "float16" else 2e-3
        assert np.allclose(found, losses["PyTorch"], tolerance), f"{name} computes something else: {losses}."


def _compared(work: str, times: Mapping[str, float], ours: str, peer: str, target: float | None) -> Result:
    shown = {name: f"{1000 * seconds:.0f} ms" for name, seconds in times.items()}
    return Result(work, shown[ours], f"{peer}: {shown[peer]}", times[peer] / times[ours], target)


def _timed(network: Network, rounds: int, others: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    with ExitStack() as sessions:
        steps = {t: sessions.enter_context(abele_steps.stepping(network, t)) for t in ("float32", "float16")}
        steps["PyTorch"] = torch_steps.stepping(network)
        _check_losses(steps)
        return in_turns({name: timer(work) for name, work in {**steps, **others}.items()}, rounds)


def _peak_memory(name: str) -> int:
    imports = f"from benchmarks.training import {name.lower().removeprefix('py')}_steps"
    script = f"{imports}\nfrom benchmarks.training.networks import GPT2_SMALL\n{_TWO_STEPS[name]}"
    return peak_bytes([sys.executable, "-c", script])


def gpt2(rounds: int) -> Iterator[Result]:
    work = f"GPT-2 small, AdamW step on {GPT2_SMALL.rows} tokens"
    fused = "PyTorch with fused AdamW"
    times = _timed(GPT2_SMALL, rounds, {fused: torch_steps.stepping(GPT2_SMALL, fused_adam=True)})
    yield _compared(work, times, "float32", "PyTorch", 1.2)
    yield _compared(work, times, "float32", fused, None)
    yield _compared(f"{work}, in float16", times, "float16", "float32", HALF_TARGET)


def memory(rounds: int) -> Iterator[Result]:
    ours, peer = map(_peak_memory, _TWO_STEPS)
    work = "GPT-2 small, peak memory of a process that takes two steps"
    yield Result(work, f"{ours / 1e9:.2f} GB", f"PyTorch: {peer / 1e9:.2f} GB", peer / ours, 1 / 0.8)


def _matmuls_alone(network: Network, x: Tensor) -> Tensor:
    """The products of a step. Each feeds a later one or gives one number, so that none is dropped."""
    pairs = [[popxl.variable(w[name]) for name in ("up", "down")] for w in network.weights()[1]]
    inputs = []
    for weight in (weight for pair in pairs for weight in pair):
        inputs.append((x, weight))
        x = x @ weight
    corners = []
    for given, weight in reversed(inputs):
        corners.append((given.T @ x)[:1, :1])
        x = x @ weight.T
    return ops.concat([*corners, x[:1, :1]])


def feed_forward(rounds: int) -> Iterator[Result]:
    network = FEED_FORWARD
    work = f"{network.layers} feed-forward blocks of width {network.width}, SGD step on {network.rows} rows"
    with running(partial(_matmuls_alone, network), network.batch()[0]) as matmuls:
        times = _timed(network, rounds, {"its matmuls alone": matmuls})
    yield _compared(work, times, "float32", "PyTorch", 1)
    yield _compared(work, times, "float32", "its matmuls alone", None)
    yield _compared(f"{work}, in float16", times, "float16", "float32", HALF_TARGET)


def recomputation(rounds: int) -> Iterator[Result]:
    def megabytes(recompute: bool) -> float:
        build = partial(abele_steps.step, RECOMPUTED, "float32", recompute=recompute)
        return analyse(streamed(build, *RECOMPUTED.batch())[0]).memory["Temporaries"] / 1e6

    ours, kept = megabytes(True), megabytes(False)
    work = f"`recompute_graph`, temporaries of {RECOMPUTED.layers} GPT-2 layers on {RECOMPUTED.rows} tokens"
    yield Result(work, f"{ours:.0f} MB", f"without: {kept:.0f} MB", kept / ours, 2)
