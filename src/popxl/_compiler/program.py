"""A whole run as one JAX function: state and inputs in, state and outputs out."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from popxl._compiler import host_memory, limits
from popxl._compiler.finite import CheckedEffects
from popxl._compiler.in_place import settled
from popxl._compiler.replicas import LANE_AXIS, Replicas
from popxl._compiler.scope import Scope
from popxl._compiler.spread import Spread, partition
from popxl._ir.collector import collector_paused
from popxl._ir.deferred import dense
from popxl._ir.effects import Effects
from popxl._ir.slots import ConstantData, Counter, InputData, OutputData, RemoteData, RunNumber, Slot
from popxl._ir.tensor import Tensor
from popxl._ir.variable import Variable
from popxl._jax_internals import forget_traces
from popxl.ir import Ir

Arrays = list[jax.Array]


class Program:
    """The calling convention of the main graph, and its lowering.

    The function takes three lists of arrays, for `updated`, `fixed` and `inputs`, then the run's
    number if `counts_runs`. It returns the new `updated`, whose old arrays it reuses, the `outputs`,
    and one array of the `counters` of every replica. With several replicas the other arrays have an axis
    over the lanes of `spread`, second in the data of streams and otherwise first; the `shared` have none.
    """

    def __init__(self, ir: Ir, int8_activations: bool = False, check_finite: bool = False) -> None:
        self.ir = ir
        self.int8_activations = int8_activations
        self.check_finite = check_finite
        self.replicas = ir.instance_replication_factor
        self.spread = Spread.of(ir)
        self.transfers = ir.num_host_transfers
        # Where it can be left out, the host's arrays are passed as they are.
        self.transfer_axis = (self.transfers,) if self.transfers > 1 or self.spread.count > 1 else ()
        self.graphs = ir.main_graph._reachable()
        limits.check(self.graphs, self.replicas)
        self.variables = ir.main_graph.variables
        used_types = {t.dtype for graph in self.graphs for t in graph.tensors}
        self.needs_64_bits = any(d.on_device.itemsize > (8 if d.is_complex else 4) for d in used_types)
        self._effects = CheckedEffects() if check_finite else Effects()

        with limits.explaining_depth(ir.main_graph):
            slots = self._effects.slots(ir.main_graph)
            written = self._effects.written(ir.main_graph)
        used = {t for op in ir.main_graph._ops for t in op.inputs}
        self.residents: dict[Tensor, Variable] = {
            v._resident: v for v in self.variables if v._resident is not None and v._resident in used
        }
        self.updated: list[Tensor | RemoteData] = [t for t in self.residents if t in written]
        self.updated += [slot for slot in slots if isinstance(slot, RemoteData)]
        self.fixed: list[Tensor | ConstantData] = [t for t in self.residents if t not in written]
        self.fixed += [slot for slot in slots if isinstance(slot, ConstantData)]
        self.shared = {key for key in self.fixed if self._is_the_same_everywhere(key)}
        self.inputs = [slot for slot in slots if isinstance(slot, InputData)]
        self.outputs = [slot for slot in slots if isinstance(slot, OutputData)]
        self.counters = [slot for slot in slots if isinstance(slot, Counter)]
        self.counts_runs = RunNumber() in slots
        remote = {slot for slot in slots if isinstance(slot, RemoteData)}
        self.on_host = remote if remote and host_memory.holds_remote_buffers(self.spread) else set()

    @property
    def ipus(self) -> int:
        """How many IPUs the program is laid out for, as a power of two."""
        outputs = (t for graph in self.graphs for op in graph._ops for t in op.outputs)
        placements = [t._placement for t in outputs] + [op.placement for g in self.graphs for op in g._ops]
        highest = max((placement.ipu or 0 for placement in placements if placement), default=0)
        return 1 << ((highest + 1) * self.replicas - 1).bit_length()

    def _is_the_same_everywhere(self, key: Tensor | ConstantData) -> bool:
        if isinstance(key, ConstantData):
            return True
        variable = self.residents[key]
        if variable.storage and not variable.storage.read_only:
            # Another program can give each replica a value of its own.
            return False
        return not variable._is_sharded and variable.replica_grouping.num_groups == 1

    def array_type(self, key: Tensor | Slot) -> jax.ShapeDtypeStruct:
        """The shape, dtype and devices of the argument that holds a resident tensor or a slot."""
        axis = None if key in self.shared else 1 if isinstance(key, InputData) else 0
        replicas = (self.spread.lanes.size,) if self.spread.count > 1 and axis is not None else ()
        match key:
            case InputData(stream):
                shape, dtype = (*self.transfer_axis, *replicas, *stream.shape), stream.dtype
            case RemoteData(buffer):
                shape, dtype = (*replicas, buffer.entries, *buffer.tensor_shape), buffer.tensor_dtype
            case ConstantData(tensor) | (Tensor() as tensor):
                shape, dtype = (*replicas, *tensor.shape), tensor.dtype
        sharding = self.spread.sharding(axis)
        place = host_memory.pinned(sharding) if key in self.on_host else sharding
        return jax.ShapeDtypeStruct(shape, dtype.on_device, sharding=place)

    def lower(self, traced: jax.stages.Traced | None = None) -> jax.stages.Lowered:
        """The program in StableHLO. It is traced first, unless the result of `trace` is given."""
        with jax.enable_x64(self.needs_64_bits), jax.numpy_rank_promotion("allow"), collector_paused():
            lowered = (traced or self.trace()).lower()
        forget_traces()
        return lowered

    def trace(self) -> jax.stages.Traced:
        """Trace every graph once, however many replicas and devices there are."""
        function: Callable[..., Any] = self._run_one_replica
        axes = (0, [None if key in self.shared else 0 for key in self.fixed], 1, None)
        if self.spread.fold > 1:
            function = jax.vmap(function, axes, (0, 1, 0), axis_name=LANE_AXIS, axis_size=self.spread.fold)
        elif self.spread.count > 1:
            function = self._run_one_lane
        if self.spread.devices:
            function = jax.shard_map(
                functools.partial(self._run_one_device, function),
                mesh=self.spread.mesh,
                in_specs=jax.tree.map(partition, axes, is_leaf=lambda axis: axis is None),
                out_specs=(partition(0), partition(1), partition(None)),
                check_vma=False,
            )
        arguments = [
            [self.array_type(key) for key in keys] for keys in (self.updated, self.fixed, self.inputs)
        ]
        run_number = jax.ShapeDtypeStruct((), np.uint32) if self.counts_runs else None
        places = [updated.sharding for updated in arguments[0]], None, None
        jitted = jax.jit(function, out_shardings=places, donate_argnums=0, keep_unused=True)
        with jax.enable_x64(self.needs_64_bits), jax.numpy_rank_promotion("allow"), collector_paused():
            return jitted.trace(*arguments, run_number)

    def _run_one_device(
        self, run_lanes: Callable[..., Any], *arguments: Any
    ) -> tuple[Arrays, Arrays, jax.Array]:
        updated, outputs, counts = run_lanes(*arguments)
        # Every instance learns of every fault, so that all raise together.
        return updated, outputs, Replicas(self.spread).joined(counts)

    def _run_one_lane(
        self, updated: Arrays, fixed: Arrays, inputs: Arrays, run_number: jax.Array | None
    ) -> tuple[Arrays, Arrays, jax.Array]:
        """A `vmap` over one lane would turn a slice at a replica's own index into a gather or a scatter."""
        fixed = [x if key in self.shared else x[0] for key, x in zip(self.fixed, fixed, strict=True)]
        # XLA would fuse these reshapes into the updates, which it then cannot do in place.
        updated, outputs, counts = self._run_one_replica(
            [settled(x[0]) for x in updated], fixed, [x[:, 0] for x in inputs], run_number
        )
        return [settled(x)[None] for x in updated], [x[:, None] for x in outputs], counts[None]

    def _run_one_replica(
        self, updated: Arrays, fixed: Arrays, inputs: Arrays, run_number: jax.Array | None
    ) -> tuple[Arrays, Arrays, jax.Array]:
        inputs = inputs if self.transfer_axis else [x[None] for x in inputs]
        given: dict[Any, Any] = dict(
            zip([*self.updated, *self.fixed, *self.inputs], updated + fixed + inputs, strict=True)
        )
        state: dict[Slot, jax.Array] = {key: value for key, value in given.items() if isinstance(key, Slot)}
        state |= {
            slot: jax.device_put(state[slot], jax.memory.Space.Host)
            for slot in self.updated
            if isinstance(slot, RemoteData) and slot in self.on_host
        }
        state |= {counter: jnp.int32(0) for counter in self.counters}
        for slot in self.outputs:
            state[slot] = jnp.zeros((self.transfers, *slot.stream.shape), slot.stream.dtype.on_device)
        if run_number is not None:
            state[RunNumber()] = run_number

        scope = Scope(Replicas(self.spread), self._effects, state, int8_activations=self.int8_activations)
        storage = scope.run(self.ir.main_graph, given)
        return (
            [state[key] if isinstance(key, Slot) else dense(storage.read(key)) for key in self.updated],
            [state[slot] if self.transfer_axis else state[slot][0] for slot in self.outputs],
            # The extra entry gives the host something to wait for, even in a program with no streams.
            jnp.stack([*(state[counter] for counter in self.counters), jnp.int32(0)]),
        )
