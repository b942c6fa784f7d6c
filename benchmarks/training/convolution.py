"""`conv`, alone and with both gradients, from NumPy arrays to NumPy arrays."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import popxl
from benchmarks.measure import Result, in_turns, report, timer
from popxl import ops

Run = Callable[[], list[np.ndarray]]


class Layer(NamedTuple):
    data: tuple[int, ...]
    channels: int
    kernel: int | tuple[int, ...]
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1

    def operands(self) -> list[np.ndarray]:
        """The data, the weight and the gradient of the result."""
        kernel = np.broadcast_to(self.kernel, len(self.data) - 2)
        spare = np.array(self.data[2:]) + 2 * self.padding - self.dilation * (kernel - 1) - 1
        weight = (self.channels, self.data[1] // self.groups, *kernel)
        result = (self.data[0], self.channels, *spare // self.stride + 1)
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, np.float32) for shape in (self.data, weight, result)]


LAYERS = {
    "small 1-D": Layer((2, 10, 50), 20, 3),
    "small 2-D": Layer((2, 10, 50, 50), 20, 3),
    "small 2-D, strided groups": Layer((2, 10, 50, 50), 20, 5, stride=3, padding=1, dilation=2, groups=2),
    "small 3-D": Layer((2, 10, 10, 25, 25), 20, 3),
    "small 3-D, strided groups": Layer((2, 20, 10, 25, 25), 20, (2, 3, 4), 2, 1, dilation=2, groups=2),
    "stem 7x7, stride 2": Layer((8, 3, 224, 224), 64, 7, stride=2, padding=3),
    "ResNet 1x1 at 56, widening": Layer((8, 64, 56, 56), 256, 1),
    "ResNet 1x1 at 56, narrowing": Layer((8, 256, 56, 56), 64, 1),
    "ResNet 3x3 at 56": Layer((8, 64, 56, 56), 64, 3, padding=1),
    "ResNet 3x3 at 56, stride 2": Layer((8, 128, 56, 56), 128, 3, stride=2, padding=1),
    "ResNet 3x3 at 28": Layer((8, 128, 28, 28), 128, 3, padding=1),
    "ResNet 1x1 at 28, stride 2": Layer((8, 512, 28, 28), 1024, 1, stride=2),
    "ResNet 1x1 at 14": Layer((8, 1024, 14, 14), 256, 1),
    "ResNet 3x3 at 14": Layer((8, 256, 14, 14), 256, 3, padding=1),
    "ResNet 1x1 at 7": Layer((8, 512, 7, 7), 2048, 1),
    "ResNet 3x3 at 7": Layer((8, 512, 7, 7), 512, 3, padding=1),
    "ResNet 3x3 at 7, one image": Layer((1, 512, 7, 7), 512, 3, padding=1),
    "depthwise 3x3 at 56": Layer((8, 144, 56, 56), 144, 3, padding=1, groups=144),
    "depthwise 3x3 at 112, stride 2": Layer((4, 96, 112, 112), 96, 3, stride=2, padding=1, groups=96),
    "depthwise 7x7 at 14": Layer((8, 384, 14, 14), 384, 7, padding=3, groups=384),
    "audio, first layer": Layer((2, 1, 80000), 128, 10, stride=5),
    "audio, dilated": Layer((2, 64, 16000), 64, 3, padding=8, dilation=8),
    "volume 3x3x3": Layer((1, 32, 32, 32, 32), 32, 3, padding=1),
}


def in_abele(layer: Layer, operands: Sequence[np.ndarray], sessions: contextlib.ExitStack) -> Run:
    """The result, and both gradients if there is a third operand. Every operand is streamed."""
    axes = len(layer.data) - 2

    def conv(x: popxl.Tensor, weight: popxl.Tensor) -> popxl.Tensor:
        stride, padding, dilation = (
            (value,) * axes for value in (layer.stride, layer.padding, layer.dilation)
        )
        return ops.conv(x, weight, stride, padding * 2, dilation, layer.groups)

    ir = popxl.Ir()
    with ir.main_graph:
        inputs = {popxl.h2d_stream(a.shape, popxl.dtype.as_dtype(a)): a for a in operands}
        x, weight, *dy = map(ops.host_load, inputs)
        graph = ir.create_graph(conv, x, weight)
        backward = popxl.transforms.autodiff(graph) if dy else None
        forward = ops.call_with_info(graph, x, weight)
        tensors = [forward.outputs[0]]
        if backward:
            tensors += ops.call(backward.graph, *dy, inputs_dict=backward.inputs_dict(forward))
        outputs = [popxl.d2h_stream(t.shape, t.dtype) for t in tensors]
        for stream, t in zip(outputs, tensors, strict=True):
            ops.host_store(stream, t)
    session = sessions.enter_context(popxl.Session(ir, "ipu_model"))
    return lambda: list(map(session.run(inputs).__getitem__, outputs))


def in_torch(layer: Layer, operands: Sequence[np.ndarray]) -> Run:
    conv = getattr(torch.nn.functional, f"conv{len(layer.data) - 2}d")
    x, weight, *dy = map(torch.from_numpy, operands)
    inputs = [t.requires_grad_(bool(dy)) for t in (x, weight)]

    def run() -> list[Any]:
        y = conv(*inputs, None, layer.stride, layer.padding, layer.dilation, layer.groups)
        return [t.numpy() for t in (y.detach(), *(torch.autograd.grad(y, inputs, dy) if dy else ()))]

    return run


def _milliseconds(layer: Layer, operands: Sequence[np.ndarray], rounds: int) -> dict[str, float]:
    with contextlib.ExitStack() as sessions:
        runs = {
            "PyTorch": in_torch(layer, operands),
            "float32": in_abele(layer, operands, sessions),
            "float16": in_abele(layer, [a.astype(np.float16) for a in operands], sessions),
        }
        for name in ("float32", "float16"):
            for found, expected in zip(runs[name](), runs["PyTorch"](), strict=True):
                error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
                assert error < 0.01, f"{name} computes something else: it is off by {error:.0%}."
        seconds = in_turns({name: timer(run) for name, run in runs.items()}, rounds)
    return {name: 1000 * value for name, value in seconds.items()}


def results(rounds: int) -> Iterator[Result]:
    for work, count in (("conv", 2), ("conv with gradients", 3)):
        speeds, half_speeds, (least, mean) = [], {}, (1, 1.3) if count == 2 else (0.6, 1)
        for name, layer in LAYERS.items():
            times = _milliseconds(layer, layer.operands()[:count], rounds)
            ours, peer = times["float32"], times["PyTorch"]
            speeds.append(peer / ours)
            half_speeds[name] = ours / times["float16"]
            yield Result(f"{work}, {name}", f"{ours:.3g} ms", f"PyTorch: {peer:.3g} ms", speeds[-1], least)
        yield Result(f"{work}, geometric mean", "", "PyTorch", statistics.geometric_mean(speeds), mean)
        worst = min(half_speeds, key=half_speeds.__getitem__)
        yield Result(f"{work} in float16, at worst ({worst})", "", "float32", half_speeds[worst], 1 / 1.15)


if __name__ == "__main__":
    report(results(rounds=5))
