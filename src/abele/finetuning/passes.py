"""The forward and backward passes over one window.

Each is a loop over consecutive blocks that differ only in their weights. A loop compiles once however deep
the model is, and reuses one block's working memory.
"""

import itertools
from collections.abc import Hashable, Sequence

import popxl
from abele.finetuning.head import cross_entropy
from abele.finetuning.loops import Tensors, added_at, entry, fold
from abele.finetuning.trainable import Trainable
from abele.network.layer import StoredLayer, product_with
from abele.network.network import Network
from abele.network.programs import NamedGraph
from abele.network.stages import Stages
from abele.weights.formats.composite import choose
from popxl import Tensor, ops
from popxl.extend import Primitive, like_input
from popxl.transforms import autodiff

# Its value is the second input, and its gradient goes to the first, which XLA then need not compute.
_KNOWN = Primitive("Known", like_input, lambda computed, known: known, grad=lambda op, dy: dy)


class Passes:
    """Adds the passes to the current graph. `weights` are the model's, and `stacks` the adapter's.

    The backward pass recomputes each block from its input. The products with the frozen matrices are
    most of that work, so unless `low_memory` is set the forward pass keeps their results too.
    """

    def __init__(self, model: Trainable, weights: Tensors, stacks: Tensors, low_memory: bool) -> None:
        self._network, self._weights = model.network, weights
        adapted = model.network.with_adapter(model.adapter(model.zeros()))
        runs = itertools.groupby(range(adapted.architecture.layers), lambda layer: _likeness(adapted, layer))
        self._runs = [_Run(adapted, list(layers), weights, stacks, low_memory) for _, layers in runs]

    def loss(self, tokens: Tensor, shares: Tensor) -> Tensor:
        """The summed losses of `tokens[1:]`, weighted by `shares`. Both are `(T,)`; `shares` ends in 0."""
        return self._forward(tokens, shares, stash=False)[0]

    def gradients(self, tokens: Tensor, shares: Tensor, sums: Tensors) -> tuple[Tensor, Tensors]:
        """`loss`, and `sums` with the gradient of each stack added."""
        loss, dx, saved = self._forward(tokens, shares, stash=True)
        for run, (tables, stash) in reversed(list(zip(self._runs, saved, strict=True))):
            dx, sums = run.backward(dx, tables, stash, sums)
        return loss, sums

    def _forward(
        self, tokens: Tensor, shares: Tensor, stash: bool
    ) -> tuple[Tensor, Tensor, list[tuple[Tensors, "_Stash"]]]:
        stages, saved = Stages(self._network, self._weights), []
        positions = stages.window(tokens.shape[0])
        x = stages.embed(tokens, positions)
        for run in self._runs:
            tables = positions.tables[run.attention]
            x, buffers = run.forward(x, tables, stash)
            saved.append((tables, buffers))
        targets = ops.concat([tokens[1:], tokens[:1]])
        return *cross_entropy(self._network, self._weights, x, targets, shares), saved


def _likeness(network: Network, layer: int) -> Hashable:
    specs = network.architecture.weights_of(layer)
    return network.architecture.attention[layer], *((role, spec.shape) for role, spec in specs.items())


# A block's input "x", and the results "kept.ROLE" of its projections, with an entry for each block of a run.
_Stash = dict[str, popxl.RemoteBuffer]


class _Run:
    """Consecutive `layers` that are alike. Their matrices may have any formats."""

    def __init__(
        self, network: Network, layers: Sequence[int], weights: Tensors, stacks: Tensors, low_memory: bool
    ) -> None:
        self._network, self._layers, self._trained = network, layers, list(stacks)
        architecture = network.architecture
        self.attention, specs = architecture.attention[layers[0]], architecture.weights_of(layers[0])
        # The MLP's result is only added to the hidden state, so no gradient depends on it.
        needed = (
            r
            for r, s in specs.items()
            if s.split and (s.split.axis == 0 or s.split.units == architecture.by_heads)
        )
        self._kept = set() if low_memory else set(needed)
        self._vectors = [role for role, spec in specs.items() if not spec.is_matrix]
        own = {name for layer in layers for name in network.names(layer).values()}
        self._shared = {name: t for name, t in weights.items() if name in own} | dict(stacks)
        for role in self._vectors:
            vectors = (self._shared.pop(f"layers.{layer}.{role}") for layer in layers)
            self._shared[role] = ops.concat([vector.reshape((1, -1)) for vector in vectors])

    def forward(self, x: Tensor, tables: Tensors, stashes: bool) -> tuple[Tensor, _Stash]:
        stash: _Stash = {}

        def run_block(index: Tensor, given: Tensors) -> Tensors:
            def keep(name: str, t: Tensor) -> Tensor:
                if stashes:
                    stash[name] = popxl.remote_buffer(t.shape, t.dtype, len(self._layers))
                    ops.remote_store(stash[name], index, t)
                return t

            def keeping(layer: StoredLayer, role: str, x: Tensor, experts: Tensor | None) -> Tensor:
                y = _projected(layer, role, x, experts)
                return keep(f"kept.{role}", y) if role in self._kept else y

            inputs = {
                "x": keep("x", given["x"]),
                **{name: given[name] for name in tables},
                **self._weights_at(index, given),
            }
            return {"x": Stages(self._network, {}, projector=keeping).build_block(self._layers[0], inputs)}

        return fold(len(self._layers), run_block, {"x": x}, {**tables, **self._shared})["x"], stash

    def backward(self, dx: Tensor, tables: Tensors, stash: _Stash, sums: Tensors) -> tuple[Tensor, Tensors]:
        stages = Stages(self._network, {}, projector=_replaying)

        def run_block(done: Tensor, given: Tensors) -> Tensors:
            index = len(self._layers) - 1 - done
            saved = {name: ops.remote_load(buffer, index) for name, buffer in stash.items()}
            inputs = {**saved, **{name: given[name] for name in tables}, **self._weights_at(index, given)}
            replay = NamedGraph.trace("block", lambda own: [stages.build_block(self._layers[0], own)], inputs)
            gradient = autodiff(
                replay.graph, grads_required=[replay.inputs[name] for name in ("x", *self._trained)]
            )
            dx, *terms = ops.call(
                gradient.graph, given["dx"], inputs_dict=gradient.inputs_dict(replay.call(inputs))
            )
            names, layer = (f"sum.{name}" for name in self._trained), index + self._layers[0]
            return {"dx": dx, **{n: added_at(given[n], layer, t) for n, t in zip(names, terms, strict=True)}}

        carried = {"dx": dx, **{f"sum.{name}": t for name, t in sums.items()}}
        last = fold(len(self._layers), run_block, carried, {**tables, **self._shared})
        return last["dx"], {name: last[f"sum.{name}"] for name in sums}

    def _weights_at(self, index: Tensor, given: Tensors) -> dict[str, Tensor]:
        """The vectors, the adapter's factors and each "ROLE.matrix" of one of the blocks."""
        weights = {role: entry(given[role], index) for role in self._vectors}
        weights |= {name: entry(given[name], index + self._layers[0]) for name in self._trained}
        for role in self._network.matrices(self._layers[0]):
            matrices = []
            for layer in self._layers:
                layout = self._network.matrices(layer)[role].layout
                matrices.append(
                    layout.decode({part: given[f"layers.{layer}.{role}.{part}"] for part in layout.arrays()})
                )
            weights[f"{role}.matrix"] = choose(index, matrices)
        return weights


def _projected(layer: StoredLayer, role: str, x: Tensor, experts: Tensor | None) -> Tensor:
    return product_with(layer.tensors[f"{role}.matrix"], layer, role, x, experts)


def _replaying(layer: StoredLayer, role: str, x: Tensor, experts: Tensor | None) -> Tensor:
    y, kept = _projected(layer, role, x, experts), layer.tensors.get(f"kept.{role}")
    return y if kept is None else _KNOWN(y, kept)
