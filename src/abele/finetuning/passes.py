"""The forward and backward passes over one window, each a loop over the layers.

A loop compiles once however deep the model is, and reuses one layer's working memory. Both passes read
`weights`: the variables of the model and its adapter, with those of the layers stacked as "layers.*".
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

import popxl
import popxl_addons as addons
from abele._tensor_file import ArraySpec
from abele.finetuning.frozen import Frozen
from abele.finetuning.head import cross_entropy
from abele.finetuning.loops import Tensors, added_at, entry, fold, prefixed, under
from abele.models.layers import Projection, declare
from abele.models.low_rank import LowRank
from popxl import Tensor, ops
from popxl.extend import Primitive, like_input
from popxl_addons import GraphWithNamedArgs, Module, NamedTensors

# Its value is the second input, and its gradient goes to the first, which XLA then need not compute.
_KNOWN = Primitive("Known", like_input, lambda computed, known: known, grad=lambda op, dy: dy)


class _Layer(Module):
    """From `(x, *position)` to the block's result, and then the outputs of the `kept` projections.

    With `replay`, those outputs are instead given to it, as the variables "ROLE.kept".
    """

    def __init__(self, model: Frozen, kept: Sequence[str], replay: bool) -> None:
        super().__init__()
        self.block, self.kept, self.replay = model.architecture.block(model.formats), kept, replay
        self.results: dict[str, Tensor] = {}
        for role, low_rank in model.low_ranks.items():
            self.block[role].amend = partial(self._amend, role, low_rank)

    def _amend(self, role: str, low_rank: LowRank, projection: Projection, x: Tensor, y: Tensor) -> Tensor:
        y = self.results[role] = low_rank(projection, x, y)
        if self.replay and role in self.kept:
            return _KNOWN(y, declare(projection, "kept", ArraySpec(y.shape, np.dtype(np.float32))))
        return y

    def build(self, x: Tensor, *position: Tensor) -> tuple[Tensor, ...]:
        (y,) = self.block(x, list(position), popxl.constant(0), popxl.constant(0), [])
        return (y,) if self.replay else (y, *(self.results[role] for role in self.kept))


class Passes:
    """Adds the passes to the current Ir.

    The backward pass recomputes each layer from its input. The products with the frozen matrices are
    most of that work, so unless `low_memory` is set the forward pass keeps their results too.
    """

    def __init__(self, model: Frozen, low_memory: bool) -> None:
        self._model, self._layers = model, model.architecture.layers
        # The last projection's result is only added to the layer's, so no gradient depends on it.
        self._kept = [] if low_memory else list(model.low_ranks)[:-1]

    def loss(self, tokens: Tensor, shares: Tensor, weights: Tensors) -> Tensor:
        """The summed losses of `tokens[1:]`, weighted by `shares`. Both are `(T,)`; `shares` ends in 0."""
        x, position = self._embedded(tokens, weights)
        (x,) = _call(self._norm(x), under("norm", weights), self._forward(x, position, weights, stash={}))
        return self._head(x, tokens, shares, weights)[0]

    def gradients(
        self, tokens: Tensor, shares: Tensor, weights: Tensors, sums: Tensors
    ) -> tuple[Tensor, Tensors]:
        """`loss`, and `sums` with its gradients added. `sums` names the adapter's stacks, as "qkv.lora_a"."""
        x, position = self._embedded(tokens, weights)
        widths = {"x": x.shape[1]} | {
            f"{role}.kept": sum(self._model.low_ranks[role].outputs) for role in self._kept
        }
        stash = {
            name: popxl.remote_buffer((x.shape[0], width), popxl.float32, self._layers)
            for name, width in widths.items()
        }
        x = self._forward(x, position, weights, stash)

        norm = self._norm(x)
        norm_gradient = addons.autodiff(norm, grads_required=norm.graph.inputs[:1])
        site = norm.bind(NamedTensors.from_dict(under("norm", weights))).call_with_info(x)
        loss, dy = self._head(site.outputs[0], tokens, shares, weights)
        (dx,) = norm_gradient.call(dy, args=norm_gradient.grad_graph_info.inputs_dict(site))
        return loss, self._backward(dx, position, weights, stash, sums)

    def _embedded(self, tokens: Tensor, weights: Tensors) -> tuple[Tensor, Tensors]:
        architecture, formats = self._model.architecture, self._model.formats
        table = formats["embedding"].decode(
            [*under("embedding", weights).values()], architecture.matrices()["embedding"].shape
        )
        inputs = ops.gather(table, tokens), popxl.constant(0)
        _, graph = architecture.positions(formats).create_graph(*inputs)
        x, *position = _call(graph, under("positions", weights), *inputs)
        return x, {f"position.{index}": t for index, t in enumerate(position)}

    def _norm(self, x: Tensor) -> GraphWithNamedArgs:
        return self._model.architecture.final_norm().create_graph(x)[1]

    def _head(self, x: Tensor, tokens: Tensor, shares: Tensor, weights: Tensors) -> tuple[Tensor, Tensor]:
        role = "embedding" if self._model.architecture.is_tied else "head"
        targets, shares = ops.concat([tokens[1:], tokens[:1]]), shares.reshape((-1, 1))
        losses, dx = cross_entropy(x, targets, self._model.formats[role], [*under(role, weights).values()])
        return ops.sum(losses * shares), dx * shares

    def _forward(
        self, x: Tensor, position: Tensors, weights: Tensors, stash: Mapping[str, popxl.RemoteBuffer]
    ) -> Tensor:
        _, graph = _Layer(self._model, self._kept, replay=False).create_graph(x, *position.values())

        def run_layer(layer: Tensor, given: Tensors) -> Tensors:
            own = prefixed("block", _weights_of(layer, given))
            y, *kept = _call(graph, own, given["x"], *under("position", given).values())
            for buffer, t in zip(stash.values(), (given["x"], *kept), strict=False):
                ops.remote_store(buffer, layer, t)
            return {"x": y}

        return fold(self._layers, run_layer, {"x": x}, {**position, **weights})["x"]

    def _backward(
        self,
        dx: Tensor,
        position: Tensors,
        weights: Tensors,
        stash: Mapping[str, popxl.RemoteBuffer],
        sums: Tensors,
    ) -> Tensors:
        _, graph = _Layer(self._model, self._kept, replay=True).create_graph(dx, *position.values())
        required = [graph.graph.inputs[0], *(graph.args.block[name] for name in sums)]
        gradient = addons.autodiff(graph, grads_required=required)

        def run_layer(done: Tensor, given: Tensors) -> Tensors:
            layer = self._layers - 1 - done
            kept = {name: ops.remote_load(buffer, layer) for name, buffer in stash.items()}
            x, own = (
                kept.pop("x"),
                NamedTensors.from_dict(prefixed("block", _weights_of(layer, given) | kept)),
            )
            site = graph.bind(own).call_with_info(x, *under("position", given).values())
            dx, *terms = gradient.call(given["dx"], args=gradient.grad_graph_info.inputs_dict(site))
            added = {name: added_at(given[name], layer, t) for name, t in zip(sums, terms, strict=True)}
            return {"dx": dx, **added}

        last = fold(self._layers, run_layer, {"dx": dx, **sums}, {**position, **weights})
        return {name: last[name] for name in sums}


def _weights_of(layer: Tensor, weights: Tensors) -> dict[str, Tensor]:
    return {name: entry(stack, layer) for name, stack in under("layers", weights).items()}


def _call(graph: GraphWithNamedArgs, weights: Tensors, *inputs: Tensor) -> tuple[Tensor, ...]:
    return graph.bind(NamedTensors.from_dict(weights)).call(*inputs)
