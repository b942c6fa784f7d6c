"""Passing a text through a model a block at a time, as it is quantised."""

from collections.abc import Hashable, Mapping

import numpy as np

import popxl
from abele.errors import AbeleError
from abele.network.layer import StoredLayer, product
from abele.network.network import Network
from abele.network.programs import Function, NamedGraph
from abele.network.stages import Stages
from abele.weights.spec import Kind
from popxl import Tensor
from popxl.extend import require_memory

# NumPy's threads and XLA's each spin for a while after their work, so they take turns rarely.
_WINDOWS_AT_ONCE = 8


class _Block:
    """From a hidden state to the inputs of the projections in `roles`, and then the next hidden state.

    It serves every block that has the same `Network.block_key`.
    """

    def __init__(self, network: Network, layer: int, example: np.ndarray) -> None:
        self.roles: list[str] = []
        arrays = _arrays(network, layer)
        self._storages = {
            name: popxl.SharedStorage.empty(x.shape, popxl.float32) for name, x in arrays.items()
        }

        def showing_input(stored: StoredLayer, role: str, x: Tensor, experts: Tensor | None) -> Tensor:
            self.roles.append(role)
            popxl.graph_output(x)
            return product(stored, role, x, experts)

        def build(x: Tensor) -> tuple[Tensor, ...]:
            weights = {
                name: popxl.variable(self._storages[own], name=own)
                for own, name in network.names(layer).items()
            }
            stages = Stages(network, weights, projector=showing_input)
            inputs = stages.block_inputs(layer, x, stages.window(x.shape[0]))
            return (
                NamedGraph.trace("block", lambda own: [stages.build_block(layer, own)], inputs)
                .call(inputs)
                .outputs
            )

        self.run = Function(build, [example])

    def set_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            self._storages[name].write(array)


def _arrays(network: Network, layer: int) -> dict[str, np.ndarray]:
    """The float weights of a block, by their names within it."""
    specs = network.architecture.weights_of(layer)
    return {f"{role}.weight" if s.is_matrix else role: network.source.floats(s) for role, s in specs.items()}


class Calibration:
    """The hidden states of `windows (count, length)` of tokens after the blocks that are quantised so far."""

    def __init__(self, network: Network, windows: np.ndarray) -> None:
        self._network, self._layer = network, 0
        self._blocks: dict[Hashable, _Block] = {}
        require_memory(_least_memory(network, windows), f"Calibrating on {windows.size:,} tokens")
        # A network of its own lets the embedding go afterwards.
        outer = Network(network.architecture, network.source)

        def embed(tokens: Tensor) -> list[Tensor]:
            stages = Stages(outer, outer.variables([None]))
            return [stages.embed(tokens, stages.window(tokens.shape[0]))]

        embedded = Function(embed, [windows[0]])
        self._states = np.stack([embedded(window)[0] for window in windows])

    def moments(self) -> dict[str, np.ndarray]:
        """`x.T @ x` for the inputs x of each matrix of the next block, by its role."""
        block = self._block()
        block.set_weights(_arrays(self._network, self._layer))
        sums: dict[str, np.ndarray] = {}
        for start in range(0, len(self._states), _WINDOWS_AT_ONCE):
            inputs = zip(
                *(block.run(x)[:-1] for x in self._states[start : start + _WINDOWS_AT_ONCE]), strict=True
            )
            for role, x in zip(block.roles, map(np.concatenate, inputs), strict=True):
                sums[role] = sums.get(role, 0) + x.T @ x
        if not all(np.isfinite(total).all() for total in sums.values()):
            raise AbeleError(f"Layer {self._layer} gives NaN or infinity. Its weights may be damaged.")
        return sums

    def advance(self, matrices: Mapping[str, np.ndarray]) -> None:
        """Go on to the next block, given what the matrices of this one were rounded to, by their roles."""
        block = self._block()
        block.set_weights({f"{role}.weight": matrix for role, matrix in matrices.items()})
        for window in self._states:
            window[...] = block.run(window)[-1]
        self._layer += 1

    def _block(self) -> _Block:
        key = self._network.block_key(self._layer)
        if key not in self._blocks:
            self._blocks = {key: _Block(self._network, self._layer, self._states[0])}
        return self._blocks[key]


def _least_memory(network: Network, windows: np.ndarray) -> int:
    """The bytes of the hidden states, and of one block's weights, inputs and their moments."""
    values = windows.size * network.architecture.width
    for spec in network.architecture.weights_of(0).values():
        if spec.kind is not Kind.VECTOR:
            outputs, inputs = spec.shape
            values += inputs * (outputs + windows[:_WINDOWS_AT_ONCE].size + inputs)
    return 4 * values
