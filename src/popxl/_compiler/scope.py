"""Lowering graphs to JAX, one op at a time, in the order that the ops were made."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from popxl._compiler import finite
from popxl._compiler.host_memory import beside
from popxl._compiler.labels import label
from popxl._compiler.replicas import Replicas
from popxl._compiler.rounding import round_update
from popxl._compiler.shortcuts import Shortcuts
from popxl._compiler.storage import Storage
from popxl._compiler.stretches import Stretch, with_stretches
from popxl._ir.deferred import Deferred, Value, dense
from popxl._ir.effects import Effects, is_passed_in, rounds_stochastically
from popxl._ir.graph import Graph
from popxl._ir.op import Op
from popxl._ir.slots import ConstantData, Counter, Slot
from popxl._ir.tensor import Constant, Tensor, Unconnected
from popxl._ir.variable import Variable
from popxl.errors import popart_exception

HALVES = (jnp.dtype(jnp.float16), jnp.dtype(jnp.bfloat16))
# JAX takes as long to pass a value to a function as to trace an op. That is wasted on a graph with one call.
_MOST_WORTH_PASSING = 1000

# Is shown each op, with its operands, as it is lowered.
OBSERVER: ContextVar[Callable[[Op, Sequence[Value]], None] | None] = ContextVar("observer", default=None)


class _LocatedError(popart_exception):
    """A failure that already names its op, so that the calls around it pass it on unchanged."""


@dataclass
class Scope:
    """What the lowering of an op can reach beyond its operands.

    Attributes:
        state: The current value of each slot. An op changes one by assigning to it.
        active: Whether this replica is on the branch being lowered; None where it always is.
            Replicas on one device run both sides of a conditional together, so every change to
            `state` must be guarded by it, as `count` and `store_entry` do.
        int8_activations: Whether a product with a compressed weight may round its other operand to int8.
        differentiable: Whether JAX may go on to differentiate what is lowered.
    """

    replicas: Replicas
    effects: Effects
    state: dict[Slot, jax.Array]
    active: jax.Array | None = None
    int8_activations: bool = False
    differentiable: bool = False
    _functions: dict[Graph | Stretch, Callable[..., Any]] = field(default_factory=dict)
    _shortcuts: Shortcuts = field(default_factory=Shortcuts)

    def count(self, counter: Counter, condition: jax.Array | bool = True) -> None:
        """Add one to `counter`, if `condition` holds."""
        counted = condition if self.active is None else self.active & condition
        self.state[counter] = self.state[counter] + jnp.asarray(counted, jnp.int32)

    def load_entry(self, slot: Slot, index: jax.Array) -> jax.Array:
        """One entry along the first axis of a slot. An index out of range is clamped."""
        entry = lax.dynamic_index_in_dim(
            self.state[slot], index, keepdims=False, allow_negative_indices=False
        )
        return beside(entry, index)

    def store_entry(self, slot: Slot, index: jax.Array, value: jax.Array) -> None:
        """Overwrite one entry along the first axis of a slot. An index out of range is clamped."""
        if self.active is not None:
            # With its axis kept, XLA makes the choice inside the write, with no temporary.
            old = lax.dynamic_index_in_dim(self.state[slot], index, allow_negative_indices=False)
            value = jnp.where(self.active, value[None], beside(old, index))
        self.state[slot] = lax.dynamic_update_index_in_dim(
            self.state[slot], beside(value, self.state[slot]), index, 0, allow_negative_indices=False
        )

    def writable_state(self, *graphs: Graph) -> dict[Slot, jax.Array]:
        """The part of `state` that these graphs can change, which control flow has to carry."""
        return {
            slot: self.state[slot] for graph in graphs for slot in self.effects.slots(graph) if slot.writable
        }

    def nested(self, changes: dict[Slot, jax.Array], active: jax.Array | None) -> Scope:
        """A scope for the inside of a loop or a branch."""
        return replace(self, state=self.state | changes, active=active)

    def call(self, graph: Graph, inputs: Sequence[Value]) -> tuple[list[Value], dict[int, Value]]:
        """Run `graph`. Returns its outputs, and the last values of the inputs that it overwrites."""
        if len(inputs) != len(graph._inputs):
            missing = ", ".join(t.name for t in graph._inputs[len(inputs) :])
            raise popart_exception(f"{graph} gained inputs after this call was made: {missing}.")
        if len(graph._call_sites) == 1 and len(inputs) + len(graph._outputs) > _MOST_WORTH_PASSING:
            return self._run_called(graph, inputs)
        if graph not in self._functions:
            self._functions[graph] = self._as_function(graph)
        state = [self.state[slot] for slot in self.effects.slots(graph)]
        outputs, written, changed = self._functions[graph](list(inputs), state, self.active)
        self.state.update(zip(self.writable_state(graph), changed, strict=True))
        return outputs, written

    def _as_function(self, graph: Graph) -> Callable[..., Any]:
        """`graph` under `jax.jit`, which traces it once however often it is called."""
        outer = replace(self, state={}, active=None)

        def function(inputs: list[Value], state: list[jax.Array], active: jax.Array | None) -> Any:
            scope = outer.nested(dict(zip(outer.effects.slots(graph), state, strict=True)), active)
            return *scope._run_called(graph, inputs), list(scope.writable_state(graph).values())

        function.__name__ = re.sub(r"\W+", "_", graph.id)
        return jax.jit(function)

    def _run_called(self, graph: Graph, inputs: Sequence[Value]) -> tuple[list[Value], dict[int, Value]]:
        if graph._recomputes:
            # Tied to the incoming gradient, the work can neither start early nor be shared.
            inputs = lax.optimization_barrier(inputs)
        storage = self.run(graph, dict(zip(graph._inputs, inputs, strict=True)))
        written = {i: storage.read(graph._inputs[i]) for i in self.effects.written_inputs(graph)}
        return [storage.read(t) for t in graph._outputs], written

    def run(self, graph: Graph, given: dict[Tensor, Value]) -> Storage:
        """Lower the ops of `graph` here, starting from the `given` values."""
        sees_every_op = OBSERVER.get() or isinstance(self.effects, finite.CheckedEffects)
        return self._run(graph._ops if sees_every_op else with_stretches(graph), given)

    def _run(self, ops: Sequence[Op | Stretch], given: dict[Tensor, Value]) -> Storage:
        embedded: dict[Hashable, jax.Array] = {}
        storage = Storage(
            lambda t: given[t] if t in given else self._unproduced(t, embedded),
            lambda view, operands: self._evaluate(view, operands)[0],
        )
        for op in ops:
            if isinstance(op, Stretch):
                self._run_stretch(op, storage)
                continue
            try:
                with jax.named_scope(label(op)):
                    self._run_op(op, storage)
            except _LocatedError:
                raise
            except Exception as error:
                raise _LocatedError(f"{error}\n{op.describe()}") from error
        return storage

    def _run_stretch(self, stretch: Stretch, storage: Storage) -> None:
        original = stretch.original or stretch
        if original not in self._functions:
            scope = replace(self, state={}, active=None)

            def repeated(inputs: list[Value]) -> list[Value]:
                inner = scope._run(original.ops, dict(zip(original.inputs, inputs, strict=True)))
                return [inner.read(t) for t in original.outputs]

            self._functions[original] = jax.jit(repeated)
        results = self._functions[original]([storage.read(t) for t in stretch.inputs])
        for tensor, value in zip(stretch.outputs, results, strict=True):
            storage.define(tensor, value)

    def _run_op(self, op: Op, storage: Storage) -> None:
        operands = [storage.read(t) for t in op.inputs]
        if observe := OBSERVER.get():
            observe(op, operands)
        if isinstance(self.effects, finite.CheckedEffects):
            results = self._evaluate_checked(op, operands, storage)
        elif shortcut := self._shortcuts.find(op, operands, self._evaluate):
            results = [shortcut(*operands)]
        else:
            results = self._evaluate(op, operands)
        for index, (tensor, value) in enumerate(zip(self._results(op), results, strict=True)):
            if index >= len(op.outputs):
                storage.write(tensor, value)
            elif index == 0 and op.primitive.in_place:
                storage.write(op.inputs[0], value)
                storage.define_alias(tensor, op.inputs[0])
            elif op.primitive.write_back:
                storage.define_view(op, value)
            else:
                storage.define(tensor, value)

    def _results(self, op: Op) -> list[Tensor]:
        return op.outputs + [op.inputs[index] for index in self.effects.also_modified(op)]

    def _evaluate(self, op: Op, operands: list[Value]) -> list[Value]:
        primitive = op.primitive
        if (primitive.widen or primitive.numeric) and any(t.dtype.is_float8 for t in op.inputs):
            raise popart_exception(
                f"{primitive.name} cannot compute with float8. Convert with ops.pow2scale_cast_from_fp8."
            )
        if not primitive.accepts_deferred:
            operands = [dense(x) for x in operands]
        if primitive.widen:
            operands = [widened(x) if isinstance(x, jax.Array) else x for x in operands]
        results = op.lower(self, operands)
        if rounds_stochastically(op) and results[0].dtype == jnp.float32:
            results[0] = round_update(results[0], op.output.dtype.on_device, self.state)
        return [_conform(value, tensor) for value, tensor in zip(results, self._results(op), strict=True)]

    def _evaluate_checked(self, op: Op, operands: list[Value], storage: Storage) -> list[Value]:
        was_clean = finite.is_clean(self)
        results = self._evaluate(op, operands)
        if op.graphs:
            iteration = dense(storage.read(op.graph._inputs[0])) if op.graph._is_loop_wrapper else 0
            finite.note_site(self, op, was_clean, iteration)
        else:
            finite.check_results(self, op, operands, results)
        return results

    def _unproduced(self, tensor: Tensor, embedded: dict[Hashable, jax.Array]) -> Value:
        if isinstance(tensor, Constant):
            if is_passed_in(tensor):
                return self.state[ConstantData(tensor)]
            if (key := (tensor._dtype, tensor._shape, tensor._data.tobytes())) not in embedded:
                embedded[key] = jnp.asarray(tensor._data.view(tensor.dtype.on_device))
            return embedded[key]
        if isinstance(tensor, Unconnected):
            raise popart_exception(f"Nothing is passed for the input {tensor.name} of the called graph.")
        if isinstance(tensor, Variable):
            raise popart_exception(f"{tensor} is remote. Use ops.remote_load, or the shard made with it.")
        raise popart_exception(f"{tensor} has no value. The main graph takes its inputs from streams.")


def widened(x: jax.Array) -> jax.Array:
    """`x` as float32 if it is float16 or bfloat16, otherwise unchanged."""
    return x.astype(jnp.float32) if x.dtype in HALVES else x


def _conform(value: Any, tensor: Tensor) -> Value:
    if isinstance(value, Deferred):
        return value
    if jnp.shape(value) != tensor.shape:
        raise popart_exception(f"The result has shape {jnp.shape(value)}, where {tensor.shape} is needed.")
    dtype = tensor.dtype.on_device
    if isinstance(value, jax.Array) and value.dtype == dtype and not value.weak_type:
        return value
    return jnp.asarray(value).astype(dtype)
