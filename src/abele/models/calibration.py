"""Passing a text through a model a layer at a time, beside the model as quantised so far."""

from collections.abc import Mapping

import numpy as np

import popxl
from abele.errors import AbeleError
from abele.models.layers import Projection
from abele.models.network import Network
from abele.models.programs import Function
from abele.quantization.gptq import Moments
from popxl import Tensor
from popxl_addons import Module

# NumPy's threads and XLA's each spin for a while after their work, so they take turns rarely.
_WINDOWS_AT_ONCE = 8


class _Observed(Module):
    """A block that also returns the input of each of its projections."""

    def __init__(self, block: Module) -> None:
        super().__init__()
        self.block = block
        self.projections = {name: m for name, m in vars(block).items() if isinstance(m, Projection)}

    def build(self, x: Tensor, *position: Tensor) -> tuple[Tensor, ...]:
        (y,) = self.block(x, list(position), popxl.constant(0), popxl.constant(0), [])
        return y, *(projection.last_input for projection in self.projections.values())


class Calibration:
    """The hidden states of `windows (count, length)` of tokens in the float `network`, and in its copy."""

    def __init__(self, network: Network, windows: np.ndarray) -> None:
        self._network, self._layer = network, 0
        architecture, start = network.architecture, np.zeros((), np.int32)
        self._exact = network.array("embedding.weight")[windows]
        module = architecture.positions(network.formats)
        positions = Function(module, (self._exact[0], start), lambda name: network.array(f"positions.{name}"))
        for window in self._exact:
            window[...], *self._position = positions(window, start)
        self._rounded = self._exact.copy()

        observed = _Observed(architecture.block(network.formats))
        self._roles = list(observed.projections)
        self._block = Function(observed, (self._exact[0], *self._position), self._weight)

    def moments(self) -> dict[str, Moments]:
        """Those of the inputs of each matrix of the next layer, by its role."""
        self._block.set_weights(self._weight)
        sums: dict[str, Moments] = {}
        for start in range(0, len(self._exact), _WINDOWS_AT_ONCE):
            part = slice(start, start + _WINDOWS_AT_ONCE)
            self._exact[part], *xs = self._run(self._exact[part])
            _, *zs = self._run(self._rounded[part])
            for role, x, z in zip(self._roles, xs, zs, strict=True):
                x, z = x.reshape(-1, x.shape[-1]), z.reshape(-1, z.shape[-1])
                if role not in sums:
                    sums[role] = Moments(*np.zeros((2, z.shape[1], z.shape[1]), np.float32))
                for total, left in zip(sums[role], (z, x), strict=True):
                    total += left.T @ z
        if not np.isfinite(self._exact).all():
            raise AbeleError(f"Layer {self._layer} gives NaN or infinity. Its weights may be damaged.")
        return sums

    def advance(self, matrices: Mapping[str, np.ndarray]) -> None:
        """Go on to the next layer, given what the matrices of this one were rounded to, by their roles."""
        rounded = {f"block.{role}.weight": matrix for role, matrix in matrices.items()}
        self._block.set_weights(lambda name: rounded[name] if name in rounded else self._weight(name))
        for window in self._rounded:
            window[...] = self._block(window, *self._position)[0]
        self._layer += 1

    def _run(self, windows: np.ndarray) -> list[np.ndarray]:
        return list(
            map(np.stack, zip(*(self._block(window, *self._position) for window in windows), strict=True))
        )

    def _weight(self, name: str) -> np.ndarray:
        return self._network.array(name.replace("block", f"layers.{self._layer}", 1))
