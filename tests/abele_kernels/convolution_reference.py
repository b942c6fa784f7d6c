"""Convolutions of small integers, whose sums are exact in any order, and PyTorch's results for them."""

from typing import NamedTuple

import numpy as np

from abele_kernels import ConvGeometry, conv_data_gradient, conv_weight_gradient, convolve


class Case(NamedTuple):
    x: tuple
    weight: tuple
    y: tuple
    geometry: ConvGeometry

    def operands(self, dtype=np.float32, batch=(), seed=0):
        """`x`, the weight and `dy`."""
        rng = np.random.default_rng(seed)
        return [rng.integers(-3, 4, (*batch, *shape)).astype(dtype) for shape in self[:3]]

    def compute(self, x, weight, dy):
        """`y` and the gradients of `x` and the weight."""
        return (
            convolve(x, weight, self.y[2:], self.geometry),
            conv_data_gradient(dy, weight, self.x[2:], self.geometry),
            conv_weight_gradient(x, dy, self.weight[2:], self.geometry),
        )

    def in_torch(self, x, weight, dy):
        """The same in float64, rounded once."""
        import torch
        import torch.nn.functional as F

        stride, dilation, before, groups = self.geometry
        inputs = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, weight)]
        reach = (np.array(self.y[2:]) - 1) * stride + (np.array(self.weight[2:]) - 1) * dilation + 1
        pads = np.stack([before, reach - self.x[2:] - before], 1)[::-1].ravel()
        padded = F.pad(F.pad(inputs[0], np.maximum(pads, 0).tolist()), np.minimum(pads, 0).tolist())
        y = getattr(F, f"conv{len(stride)}d")(padded, inputs[1], None, stride, 0, dilation, groups)
        results = [y.detach(), *torch.autograd.grad(y, inputs, torch.tensor(dy).double())]
        return [result.numpy().astype(x.dtype) for result in results]


def case(x, rows, kernel, stride=1, dilation=1, before=0, after=None, groups=1):
    """Settings are numbers, or tuples with one for each spatial axis."""
    settings = [kernel, stride, dilation, before, before if after is None else after]
    kernel, stride, dilation, before, after = (np.broadcast_to(value, len(x) - 2) for value in settings)
    positions = (x[2:] + before + after - (kernel - 1) * dilation - 1) // stride + 1
    geometry = ConvGeometry(*(tuple(value.tolist()) for value in (stride, dilation, before)), groups)
    return Case(x, (rows, x[1] // groups, *kernel.tolist()), (x[0], rows, *positions.tolist()), geometry)


def random_case(seed):
    rng = np.random.default_rng(seed)
    axes = seed % 3 + 1
    kernel, stride = rng.integers(1, [12, 6, 4][axes - 1], axes), rng.choice([1, 1, 2, 2, 3, 5], axes)
    dilation, (before, after) = rng.choice([1, 1, 1, 2, 3, 7], axes), rng.integers(-1, 5, (2, axes))
    least = np.maximum((kernel - 1) * dilation + 1 - before - after, 1)
    spatial = least + rng.integers(0, rng.choice([4, [700, 40, 12][axes - 1]]), axes)
    groups, channels, rows = (
        int(rng.choice(n)) for n in ([1, 1, 2, 5], [1, 2, 3, 11], [1, 1, *range(2, 20)])
    )
    x = (int(rng.integers(1, 4)), groups * channels, *spatial.tolist())
    return case(x, groups * rows, kernel, stride, dilation, before, after, groups)


# Each passes a limit at which the native code cuts its work into blocks, or changes its layout.
LARGE_CASES = {
    "many channels": case((2, 261, 7, 7), 263, 1),
    "many channels and taps": case((3, 70, 6, 7), 200, 3, before=1),
    "many phases": case((1, 3, 37, 50), 40, 12, stride=12),
    "phases and channels": case((1, 70, 9, 11), 75, 3, stride=2, before=1),
    "untouched data": case((2, 20, 15, 14), 9, 1, stride=2),
    "many taps": case((1, 2, 1500), 3, 700, stride=3, before=100),
    "long rows": case((2, 3, 9000), 14, 5, dilation=2, before=8, after=0),
    "far dilation": case((1, 4, 20, 21), 5, 3, dilation=18, before=18),
    "many tiles": case((5, 4, 61, 67), 13, 3, before=1),
    "many images": case((70, 3, 5, 4), 13, 3, before=1),
    "depthwise": case((3, 37, 50, 47), 37, 3, before=1, groups=37),
    "depthwise, strided": case((2, 6, 33, 31), 12, 7, stride=2, before=3, groups=6),
    "depthwise, tall": case((3, 4, 15, 14), 4, 7, before=3, groups=4),
    "depthwise, uneven": case((1, 2, 45, 30), 2, (5, 2), dilation=(1, 3), before=(1, 2), after=3, groups=2),
    "depthwise volume": case((2, 3, 4, 9, 10), 3, 3, before=1, groups=3),
    "one channel": case((1, 1, 64, 90), 1, 3, before=1),
    "volume": case((1, 5, 9, 22, 23), 16, 3, before=1),
}
