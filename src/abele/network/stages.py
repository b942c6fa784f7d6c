"""The one forward pass, which generation, evaluation, calibration and fine-tuning compose."""

from collections.abc import Hashable, Mapping
from typing import Protocol

import numpy as np

import popxl
from abele.architectures.attention import AttentionSpec
from abele.network.layer import REPLICA, Projector, StoredLayer, product
from abele.network.network import Network
from abele.network.positions import Positions
from abele.network.programs import NamedGraph
from abele.network.window_attention import WindowAttention
from popxl import Tensor


class Attention(Protocol):
    """How a pass attends: within one window, or through a KV cache."""

    def operands(self, layer: int) -> Mapping[str, Tensor]:
        """What one layer's attention needs, by name. A block takes them by reference, to write them."""

    def __call__(
        self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, given: Mapping[str, Tensor]
    ) -> Tensor:
        """The result `(T, heads, D)`. `given` has the block's `operands`, and the tables of `Positions`."""


_WITHIN_A_WINDOW = WindowAttention()


class Stages:
    """Adds the ops of `embed`, `block` and `head` to the current graph, for a flat batch of T tokens.

    `weights` are `network.variables()`, or the tensors that stand for them in the current graph.
    `projector` builds every projection, so a caller can see or change what goes in and comes out.
    """

    def __init__(
        self,
        network: Network,
        weights: Mapping[str, Tensor],
        attention: Attention = _WITHIN_A_WINDOW,
        projector: Projector = product,
    ) -> None:
        self._network, self._architecture, self._weights = network, network.architecture, weights
        self._attention, self._projector = attention, projector
        self._graphs: dict[Hashable, NamedGraph] = {}

    def positions(self, indices: Tensor, lengths: Tensor) -> Positions:
        """As `Positions.of`."""
        return Positions.of(self._network, indices, lengths, self._weights.get(REPLICA))

    def window(self, length: int) -> Positions:
        """The positions of one whole sequence."""
        return self.positions(popxl.constant(np.arange(length, dtype=np.int32)), popxl.constant(length))

    def embed(self, tokens: Tensor, positions: Positions) -> Tensor:
        """The first hidden state `(T, width)` of int32 `tokens (T,)`."""
        return self._architecture.embed(tokens, positions.indices, self._outer())

    def block(self, index: int, x: Tensor, positions: Positions) -> Tensor:
        """The hidden state after a block. Blocks that are alike call one graph."""
        inputs = self.block_inputs(index, x, positions)
        key = self._network.block_key(index), x.shape
        if key not in self._graphs:
            by_ref = self._attention.operands(index).keys()
            self._graphs[key] = NamedGraph.trace(
                "block", lambda own: [self.build_block(index, own)], inputs, by_ref
            )
        return self._graphs[key].call(inputs).outputs[0]

    def head(self, x: Tensor) -> Tensor:
        """The logits `(T, vocabulary)` of the last hidden state, or of any of its rows."""
        return self._architecture.head(x, self._outer())

    def blocks(self, x: Tensor, positions: Positions) -> Tensor:
        """The hidden state after all the blocks."""
        for index in range(self._architecture.layers):
            x = self.block(index, x, positions)
        return x

    def block_inputs(self, index: int, x: Tensor, positions: Positions) -> dict[str, Tensor]:
        """All that a block reads: "x", what its attention is given, and its weights by names within it."""
        tables = positions.tables[self._architecture.attention[index]]
        return {"x": x, **tables, **self._attention.operands(index), **self._weights_of(index)}

    def build_block(self, index: int, inputs: Mapping[str, Tensor]) -> Tensor:
        """Add the ops of a block here, given tensors like its `block_inputs`."""
        spec = self._architecture.attention[index]

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return self._attention(spec, q, k, v, inputs).reshape((q.shape[0], -1))

        layer = StoredLayer(self._network.matrices(index), inputs, self._projector)
        return self._architecture.block(inputs["x"], layer, attend)

    def _outer(self) -> StoredLayer:
        return StoredLayer(self._network.matrices(None), self._weights_of(None), self._projector)

    def _weights_of(self, layer: int | None) -> dict[str, Tensor]:
        return {own: self._weights[name] for own, name in self._network.names(layer).items()}
