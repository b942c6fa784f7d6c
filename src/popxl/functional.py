"""Graphs and whole programs as pure JAX functions, which need neither a Session nor Abele's kernels.

A pure function cannot raise as it runs. Where `Session.run` would, as for a label that is no class, its
float results are NaN.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from abele_kernels import plain_jax
from popxl._compiler.labels import labelled_op
from popxl._compiler.replicas import LANE_AXIS, Replicas
from popxl._compiler.scope import Scope
from popxl._compiler.spread import Spread
from popxl._ir.aliasing import storage_roots
from popxl._ir.context import CONTEXT
from popxl._ir.deferred import Value, dense
from popxl._ir.effects import Effects, rounds_stochastically
from popxl._ir.graph import Graph
from popxl._ir.op import Op
from popxl._ir.primitive import Primitive
from popxl._ir.slots import ConstantData, Counter, Cursor, Fault, InputData, OutputData, RemoteData, Slot
from popxl._ir.tensor import Constant, Tensor
from popxl._ir.variable import Variable
from popxl._runtime.layout import read_back
from popxl.errors import popart_exception
from popxl.ir import Ir
from popxl.ops._labels import StrayLabel
from popxl.ops.collectives._across_ipus import ALL_REDUCE
from popxl.ops.elementwise import RELU, RELU_
from popxl.ops.printing import Prints
from popxl.session import Session
from popxl.transforms._backward import differentiate
from popxl.transforms.grad_info import GradGraphInfo

__all__ = ["PureProgram", "graph_function", "host_value", "labelled_op", "pure_program"]

Arrays = dict[str, jax.Array]
Gradients = Mapping[Graph, GradGraphInfo]

_EFFECTS: dict[type, str] = {Prints: "prints", RemoteData: "uses a remote buffer"}
_STREAMS: dict[type, str] = {InputData: "loads from a stream", OutputData: "stores to a stream"}


def graph_function(graph: Graph, gradients: Gradients | None = None) -> Callable[..., tuple[jax.Array, ...]]:
    """A function from an array for each input of `graph` to its outputs, on one replica.

    JAX differentiates it. Where a graph or a custom op has a gradient of its own, that is used, and
    `gradients` must hold those of the graphs. An op with a side effect is refused by its source line.
    """
    effects = Effects()
    _refuse_effects(graph, _EFFECTS | _STREAMS)
    for op in graph._ops:
        if changed := storage_roots(op.inputs[i] for i in effects.modified(op)) & graph._by_ref_inputs:
            raise popart_exception(
                f"A pure function cannot change its input {changed.pop().name}. Pass it by value, and "
                f"return the new one.\n{op.describe()}"
            )
    if not jax.enable_x64.value and _needs_64_bits(graph):
        raise popart_exception(f"{graph} has 64-bit tensors, which need JAX's option jax_enable_x64.")
    make_scope = functools.partial(_DifferentiableScope, differentiable=True, gradients=dict(gradients or {}))
    return lambda *inputs: tuple(_call(graph, inputs, make_scope)[0])


@dataclass(frozen=True)
class PureProgram:
    """One run of a Session. Arrays are keyed by the ids of variables and streams, and float8 is raw bytes.

    Attributes:
        function: `(variables, inputs)` to the outputs and the new values of the `updated` variables.
        inputs: The type of each input, in the shape that `Session.run` takes.
        variables: Their present values. With several replicas, one that is updated or that differs between
            them has a first axis over the replicas.
        needs_64_bits: The function must be traced under `jax.enable_x64`.
    """

    function: Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]
    inputs: dict[str, jax.ShapeDtypeStruct]
    variables: dict[str, np.ndarray]
    updated: list[str]
    needs_64_bits: bool


def pure_program(session: Session) -> PureProgram:
    """The program of `session`, with all its replicas in one function. It may have streams."""
    main, effects = session.ir.main_graph, Effects()
    replicas, transfers = session.ir.replication_factor, session.ir.num_host_transfers
    _refuse_effects(main, _EFFECTS)
    variables = _used_variables(main)
    updated = [v for v in variables if v in effects.written(main)]
    loaded = [slot for slot in effects.slots(main) if isinstance(slot, InputData)]
    stored = [slot for slot in effects.slots(main) if isinstance(slot, OutputData)]
    values = {v.id: _on_device(v, data) for v, data in session.get_tensors_data(variables).items()}
    for v in variables:
        if replicas > 1 and (v in updated or values[v.id].shape != v.shape):
            values[v.id] = _for_each_replica(v, values[v.id], replicas)
    axes = {v.id: None if values[v.id].shape == v.shape else 0 for v in variables}
    leading = tuple(extent for extent in (transfers, replicas) if extent > 1)

    def one_replica(given: Arrays, inputs: Arrays) -> tuple[Arrays, Arrays]:
        state = _first_state(main, effects) | {slot: inputs[slot.stream.tensor_id] for slot in loaded}
        state |= {s: jnp.zeros((transfers, *s.stream.shape), s.stream.dtype.on_device) for s in stored}
        scope = Scope(Replicas(Spread(replicas, replicas)), effects, state)
        storage = scope.run(main, {v: given[v.id] for v in variables})
        outputs = _marking_faults(scope, [state[slot] for slot in stored], transfers)
        return (
            {slot.stream.tensor_id: output for slot, output in zip(stored, outputs, strict=True)},
            {v.id: dense(storage.read(v)) for v in updated},
        )

    def function(given: Arrays, inputs: Arrays) -> tuple[Arrays, Arrays]:
        run: Callable[..., Any] = one_replica
        if replicas > 1:
            run = jax.vmap(run, (axes, 1), (1, 0), axis_name=LANE_AXIS, axis_size=replicas)
        with _tracing():
            outputs, changed = run(given, {k: x if transfers > 1 else x[None] for k, x in inputs.items()})
        return {k: y if transfers > 1 else y[0] for k, y in outputs.items()}, changed

    streams = [slot.stream for slot in loaded]
    types = {s.tensor_id: jax.ShapeDtypeStruct((*leading, *s.shape), s.dtype.on_device) for s in streams}
    return PureProgram(function, types, values, [v.id for v in updated], _needs_64_bits(main))


def host_value(t: Tensor) -> np.ndarray:
    """A copy of the value of a constant, or of a variable whose session is not running."""
    if not isinstance(t, Variable | Constant):
        raise popart_exception(f"{t} is neither a variable nor a constant, so it has no value yet.")
    if not t.in_sync_with_ipu:
        raise popart_exception(f"{t} has changed on the device. Call session.weights_to_host() first.")
    return _on_device(t, read_back(t) if isinstance(t, Variable) else t._data).copy()


def _on_device(t: Tensor, data: np.ndarray) -> np.ndarray:
    return np.asarray(data).view(t.dtype.on_device)


def _for_each_replica(variable: Variable, data: np.ndarray, replicas: int) -> np.ndarray:
    rows = data.reshape(-1, *variable.shape)
    return rows if len(rows) == replicas else rows[variable.replica_grouping.assignment]


def _used_variables(main: Graph) -> list[Variable]:
    users = {t: op for op in main._ops for t in op.inputs}
    for variable in main.variables:
        if variable._remote and variable._resident in users:
            raise popart_exception(
                f"A pure function cannot hold {variable.name}, which is sharded in a remote buffer.\n"
                f"{users[variable._resident].describe()}"
            )
    return [variable for variable in main.variables if variable in users]


def _needs_64_bits(graph: Graph) -> bool:
    used = {t.dtype for reached in graph._reachable() for t in reached.tensors}
    return any(dtype.on_device.itemsize > (8 if dtype.is_complex else 4) for dtype in used)


def _refuse_effects(graph: Graph, refused: Mapping[type, str]) -> None:
    for op in (op for reached in graph._reachable() for op in reached._ops):
        slots = op.primitive.slots(op) if op.primitive.slots else ()
        deeds = [refused[type(slot)] for slot in slots if type(slot) in refused]
        if deeds or rounds_stochastically(op):
            deed = deeds[0] if deeds else "rounds stochastically"
            raise popart_exception(f"A pure function cannot hold an op that {deed}.\n{op.describe()}")


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    with plain_jax(), jax.numpy_rank_promotion("allow"):
        yield


def _first_state(graph: Graph, effects: Effects) -> dict[Slot, jax.Array]:
    state: dict[Slot, jax.Array] = {}
    for slot in effects.slots(graph):
        if isinstance(slot, Counter):
            state[slot] = jnp.int32(0)
        elif isinstance(slot, ConstantData):
            state[slot] = jnp.asarray(_on_device(slot.constant, slot.constant._data))
    return state


def _marking_faults(scope: Scope, results: Sequence[Value], transfers: int = 0) -> list[jax.Array]:
    """`results`, with NaN for each float if the run has failed."""
    faults = [
        count > (transfers if isinstance(slot, Cursor) else 0)
        for slot, count in scope.state.items()
        if isinstance(slot, Fault | Cursor) or (isinstance(slot, StrayLabel) and slot.is_fatal)
    ]
    arrays = [dense(result) for result in results]
    if not faults:
        return arrays
    failed = scope.replicas.any(functools.reduce(jnp.logical_or, faults))
    # A factor, so that gradients are NaN too.
    factor = jnp.where(failed, jnp.nan, 1.0)
    return [y * factor.astype(y.dtype) if jnp.issubdtype(y.dtype, jnp.floating) else y for y in arrays]


def _call(
    graph: Graph, inputs: Sequence[Value], make_scope: Callable[..., Scope] = Scope
) -> tuple[list[jax.Array], dict[int, jax.Array]]:
    """As `Scope.call`, in a scope of its own."""
    effects = Effects()
    with _tracing():
        scope = make_scope(Replicas(Spread(1, 1)), effects, _first_state(graph, effects))
        outputs, written = scope.call(graph, inputs)
        return _marking_faults(scope, outputs), {index: dense(value) for index, value in written.items()}


@dataclass
class _DifferentiableScope(Scope):
    """Tells JAX of the gradients that the program's author wrote by hand."""

    gradients: Gradients = field(default_factory=dict)

    def call(self, graph: Graph, inputs: Sequence[Value]) -> tuple[list[Value], dict[int, Value]]:
        if not graph._needs_supplied_gradient:
            return super().call(graph, inputs)
        return _with_gradient(graph, self.gradients.get(graph))(*map(dense, inputs))

    def _evaluate(self, op: Op, operands: list[Value]) -> list[Value]:
        if op.primitive in (RELU, RELU_):
            # The derivative of a maximum is a half at 0, where layers with zero biases start.
            return [jax.nn.relu(dense(operands[0]))]
        if op.primitive.resolves_to:
            op = replace(op, primitive=op.primitive.resolves_to)
        if not _has_own_gradient(op.primitive):
            return super()._evaluate(op, operands)
        graph = _graph_of(op)
        info = differentiate(graph, graph.outputs, None, {})
        return _with_gradient(graph, info)(*map(dense, operands))[0][: len(op.outputs)]


def _has_own_gradient(primitive: Primitive) -> bool:
    """Otherwise its rule is the derivative of its lowering, which JAX can also take in forward mode."""
    home = getattr(primitive.grad, "__module__", "popxl")
    return primitive is ALL_REDUCE or home == "popxl._custom_op" or not home.startswith("popxl")


def _graph_of(op: Op) -> Graph:
    """A graph of just this op, in an Ir of its own."""

    def alone(*inputs: Tensor) -> list[Tensor]:
        positional, keywords = op.arguments(inputs)
        primitive = replace(op.primitive, infer=lambda *_, **__: [t.spec for t in op.outputs])
        return primitive.apply(*positional, hints=op.hints, **keywords).outputs

    ir = Ir()
    with CONTEXT.using(graphs=[ir.main_graph], source=op.source):
        return ir.create_graph(alone, *(t.spec for t in op.inputs))


def _with_gradient(graph: Graph, info: GradGraphInfo | None) -> Callable[..., Any]:
    def forward(*inputs: jax.Array) -> Any:
        outputs, written = _call(graph, inputs)
        return (outputs, written), (inputs, outputs)

    def backward(saved: Any, arriving: Any) -> tuple[jax.Array | None, ...]:
        if info is None or len(info.graph._inputs) != len(info.expected_inputs):
            raise popart_exception(f"{graph} has a gradient of its own, which was not supplied.")
        values = dict(zip([*graph._inputs, *graph._outputs], [*saved[0], *saved[1]], strict=True))
        dys = {t: jnp.zeros(t.shape, t.dtype.on_device) for t in graph._outputs}
        for t, dy in zip(graph._outputs, arriving[0], strict=True):
            if _is_float(t):
                dys[t] += dy
        arguments = [(dys if c.is_gradient else values)[c.fwd_tensor] for c in info.expected_inputs]
        found = dict(zip(info.outputs, _call(info.graph, arguments)[0], strict=False))
        return tuple(
            found[t].astype(t.dtype.on_device) if t in found and _is_float(t) else None for t in graph._inputs
        )

    function = jax.custom_vjp(lambda *inputs: _call(graph, inputs))
    function.defvjp(forward, backward)
    return function


def _is_float(t: Tensor) -> bool:
    return jnp.issubdtype(t.dtype.on_device, jnp.inexact)
