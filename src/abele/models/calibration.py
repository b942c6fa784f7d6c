"""Passing a text through a model a layer at a time, as it is quantised."""

from collections.abc import Mapping

import numpy as np

import popxl
from abele.errors import AbeleError
from abele.models.architecture import Architecture
from abele.models.layers import Projection
from abele.models.network import Network
from abele.models.programs import Function
from popxl import Tensor
from popxl.extend import require_memory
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
    """The hidden states of `windows (count, length)` of tokens after the layers that are quantised so far."""

    def __init__(self, network: Network, windows: np.ndarray) -> None:
        self._network, self._layer = network, 0
        architecture, start = network.architecture, np.zeros((), np.int32)
        require_memory(_least_memory(architecture, windows), f"Calibrating on {windows.size:,} tokens")
        self._states = network.array("embedding.weight")[windows]
        module = architecture.positions(network.formats)
        positions = Function(
            module, (self._states[0], start), lambda name: network.array(f"positions.{name}")
        )
        for window in self._states:
            window[...], *self._position = positions(window, start)

        observed = _Observed(architecture.block(network.formats))
        self._roles = list(observed.projections)
        self._block = Function(observed, (self._states[0], *self._position), self._weight)

    def moments(self) -> dict[str, np.ndarray]:
        """`x.T @ x` for the inputs x of each matrix of the next layer, by its role."""
        self._block.set_weights(self._weight)
        sums: dict[str, np.ndarray] = {}
        for start in range(0, len(self._states), _WINDOWS_AT_ONCE):
            windows = self._states[start : start + _WINDOWS_AT_ONCE]
            inputs = zip(*(self._block(window, *self._position)[1:] for window in windows), strict=True)
            for role, x in zip(self._roles, map(np.concatenate, inputs), strict=True):
                sums[role] = sums.get(role, 0) + x.T @ x
        if not all(np.isfinite(total).all() for total in sums.values()):
            raise AbeleError(f"Layer {self._layer} gives NaN or infinity. Its weights may be damaged.")
        return sums

    def advance(self, matrices: Mapping[str, np.ndarray]) -> None:
        """Go on to the next layer, given what the matrices of this one were rounded to, by their roles."""
        rounded = {f"block.{role}.weight": matrix for role, matrix in matrices.items()}
        self._block.set_weights(lambda name: rounded[name] if name in rounded else self._weight(name))
        for window in self._states:
            window[...] = self._block(window, *self._position)[0]
        self._layer += 1

    def _weight(self, name: str) -> np.ndarray:
        return self._network.array(name.replace("block", f"layers.{self._layer}", 1))


def _least_memory(architecture: Architecture, windows: np.ndarray) -> int:
    """The bytes of the hidden states, and of one layer's weights, inputs and their moments."""
    values = windows.size * architecture.width
    for origin in architecture.projections().values():
        outputs, inputs = origin.shape
        values += inputs * (outputs + windows[:_WINDOWS_AT_ONCE].size + inputs)
    return 4 * values
