"""The forward and backward passes over one window."""

from collections.abc import Hashable, Mapping

import popxl
from abele.finetuning.head import cross_entropy
from abele.finetuning.loops import Tensors
from abele.finetuning.trainable import Trainable
from abele.network.layer import Projector, StoredLayer, product
from abele.network.programs import NamedGraph
from abele.network.stages import Stages
from popxl import Tensor, ops
from popxl.extend import Primitive, like_input, mark_as_recomputing
from popxl.transforms import autodiff

# Its value is the second input, and its gradient goes to the first, which XLA then need not compute.
_KNOWN = Primitive("Known", like_input, lambda computed, known: known, grad=lambda op, dy: dy)


def _kept(role: str) -> str:
    return f"kept.{role}"


def _replaying(layer: StoredLayer, role: str, x: Tensor, experts: Tensor | None) -> Tensor:
    y = product(layer, role, x, experts)
    return _KNOWN(y, layer.tensors[_kept(role)]) if _kept(role) in layer.tensors else y


class Passes:
    """Adds the passes to the current graph. `weights` are the model's, and `stacks` the adapter's.

    The backward pass recomputes each block from its input. The products with the frozen matrices are
    most of that work, so unless `low_memory` is set the forward pass keeps their results too.
    """

    def __init__(self, model: Trainable, weights: Tensors, stacks: Tensors, low_memory: bool) -> None:
        self._network = model.network.with_adapter(model.adapter(model.zeros()))
        self._weights, self._trained = {**weights, **model.unstacked(stacks)}, list(stacks)
        self._layers, self._low_memory = range(model.network.architecture.layers), low_memory
        self._forward_graphs: dict[Hashable, tuple[NamedGraph, list[str]]] = {}
        self._backward_graphs: dict[Hashable, NamedGraph] = {}

    def loss(self, tokens: Tensor, shares: Tensor) -> Tensor:
        """The summed losses of `tokens[1:]`, weighted by `shares`. Both are `(T,)`; `shares` ends in 0."""
        stages = self._stages()
        positions = stages.window(tokens.shape[0])
        return self._head(stages.blocks(stages.embed(tokens, positions), positions), tokens, shares)[0]

    def gradients(self, tokens: Tensor, shares: Tensor) -> tuple[Tensor, Tensors]:
        """`loss`, and its gradient for each of the stacks."""
        stages, saved = self._stages(), []
        positions = stages.window(tokens.shape[0])
        x = stages.embed(tokens, positions)
        for layer in self._layers:
            inputs = stages.block_inputs(layer, x, positions)
            graph, roles = self._forward_graph(layer, inputs)
            *kept, x = graph.call(inputs).outputs
            saved.append(inputs | dict(zip(map(_kept, roles), kept, strict=True)))

        loss, dx = self._head(x, tokens, shares)
        by_layer: list[list[Tensor]] = []
        for layer in reversed(self._layers):
            inputs = {**saved[layer], "dy": dx}
            dx, *terms = self._backward_graph(layer, inputs).call(inputs).outputs
            by_layer.insert(0, [t.reshape((1, *t.shape)) for t in terms])
        return loss, {name: ops.concat(terms) for name, *terms in zip(self._trained, *by_layer, strict=True)}

    def _stages(self, projector: Projector = product) -> Stages:
        return Stages(self._network, self._weights, projector=projector)

    def _head(self, x: Tensor, tokens: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        return cross_entropy(self._network, self._weights, x, ops.concat([tokens[1:], tokens[:1]]), shares)

    def _forward_graph(self, layer: int, like: Tensors) -> tuple[NamedGraph, list[str]]:
        """A block whose first outputs are the results of the projections that have these roles."""
        if (key := self._network.block_key(layer)) not in self._forward_graphs:
            architecture, roles = self._network.architecture, []

            def keeping(stored: StoredLayer, role: str, x: Tensor, experts: Tensor | None) -> Tensor:
                y, split = product(stored, role, x, experts), architecture.weights_of(layer)[role].split
                # The MLP's result is only added to the hidden state, so no gradient depends on it.
                if (
                    not self._low_memory
                    and split
                    and (split.axis == 0 or split.units == architecture.by_heads)
                ):
                    popxl.graph_output(y)
                    roles.append(role)
                return y

            stages = self._stages(keeping)
            graph = NamedGraph.trace("block", lambda given: [stages.build_block(layer, given)], like)
            self._forward_graphs[key] = graph, roles
        return self._forward_graphs[key]

    def _backward_graph(self, layer: int, like: Tensors) -> NamedGraph:
        """From "dy" and what the forward pass saved, to the gradients of "x" and of the adapter."""
        if (key := self._network.block_key(layer)) not in self._backward_graphs:
            stages, saved = self._stages(_replaying), {name: t for name, t in like.items() if name != "dy"}
            replay = NamedGraph.trace("replay", lambda given: [stages.build_block(layer, given)], saved)
            gradient = autodiff(
                replay.graph, grads_required=[replay.inputs[n] for n in ("x", *self._trained)]
            )

            def build(given: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
                return ops.call(
                    gradient.graph, given["dy"], inputs_dict=gradient.inputs_dict(replay.call(given))
                )

            self._backward_graphs[key] = NamedGraph.trace("block_gradient", build, like)
            mark_as_recomputing(self._backward_graphs[key].graph)
        return self._backward_graphs[key]
