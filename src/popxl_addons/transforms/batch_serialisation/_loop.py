"""The loop over the steps of one graph."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

import popxl
from popxl import DeviceToHostStream, Graph, HostToDeviceStream, Tensor, ops
from popxl.extend import is_by_ref, rename
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.transforms.batch_serialisation._handles import (
    Handles,
    Position,
    RemoteHandle,
    convert_tuples,
    reserve_rows,
)
from popxl_addons.utils import suffix_graph_name

logger = logging.getLogger(__name__)

IoMode: TypeAlias = Literal["compute", "io", "io_overlapped"]


@dataclass
class BatchSerialResult:
    """A serialised graph.

    Attributes:
        graph: It takes an int32 row number, a seed if there is a `seed_input`, then the inputs
            that are not loaded. It has no outputs.
        stored_buffers: Where each stored tensor of the original graph can be loaded from.
    """

    graph: GraphWithNamedArgs
    stored_buffers: dict[Tensor, RemoteHandle]
    _remap_dict: dict[Tensor, Tensor] = field(default_factory=dict, repr=False)

    def remap_tensors(self, ts: NamedTensors) -> NamedTensors:
        """The inputs of `graph` that stand for these inputs of the original graph."""
        return ts.remap(self._remap_dict)


@dataclass
class _Step:
    """What each step does, with only the handles that concern `graph`."""

    graph: Graph
    steps: int
    loads: dict[Tensor, HostToDeviceStream | RemoteHandle]
    streams: dict[Tensor, DeviceToHostStream]
    buffers: dict[Tensor, RemoteHandle]
    seed_input: Tensor | None

    @property
    def passed_through(self) -> list[Tensor]:
        return [t for t in self.graph.inputs if t not in self.loads and t is not self.seed_input]

    def add_shared_inputs(self) -> dict[Tensor, Tensor]:
        """Give the current graph an input like each one that is passed through."""
        shared = {t: popxl.graph_input(by_ref=is_by_ref(t), **t.spec) for t in self.passed_through}
        for original, new in shared.items():
            rename(new, original.name)
        return shared

    def add_seed_input(self) -> list[Tensor]:
        """Give the current graph an input for the seed, if one is needed."""
        return [] if self.seed_input is None else [popxl.graph_input((2,), popxl.uint32, "batch_serial_seed")]

    def run(self, row: Tensor, carried: Sequence[Tensor], shared: Mapping[Tensor, Tensor]) -> list[Tensor]:
        """Add one step to the current graph. `carried`, like the result, is its number and any seed."""
        number, *seeds = carried
        position = Position(row, number, self.steps)
        local = dict(shared)
        if self.seed_input is not None:
            local[self.seed_input], *seeds = ops.split_random_seed(seeds[0])
        for t, source in self.loads.items():
            if isinstance(source, RemoteHandle):
                local[t] = position.load(source, t)
            else:
                local[t] = ops.host_load(source, t.name)
        outputs = ops.call(self.graph, inputs_dict=local)
        for t, output in zip(self.graph.outputs, outputs, strict=True):
            local.setdefault(t, output)
        for t, stream in self.streams.items():
            ops.host_store(stream, local[t])
        for t, handle in self.buffers.items():
            position.store(handle, local[t])
        return [number + 1, *seeds]

    def as_graph(self) -> Graph:
        """The body of the loop: the carried tensors, the row, then the shared inputs."""
        body = self.graph.ir.create_empty_graph(suffix_graph_name(self.graph.name, "batch_step"))
        with body:
            carried = [popxl.graph_input((), popxl.int32, "batch_serial_step"), *self.add_seed_input()]
            row = popxl.graph_input((), popxl.int32, "batch_serial_row")
            for t in self.run(row, carried, self.add_shared_inputs()):
                popxl.graph_output(t)
        return body


def _own_handles(handles: Handles, tensors: Sequence[Tensor], kinds: tuple[type, ...], role: str) -> dict:
    own = {t: handles[t] for t in tensors if t in handles}
    for t, handle in own.items():
        if not isinstance(handle, kinds):
            wanted = " or a ".join(kind.__name__ for kind in kinds)
            raise TypeError(f"In {role}, {t} needs a {wanted}, not {handle!r}.")
    return own


def _plan_step(
    graph: Graph,
    steps: int,
    load_handles: Handles,
    store_streams: Handles,
    store_buffers: Handles,
    seed_input: Tensor | None,
) -> _Step:
    if seed_input is not None and seed_input not in graph.inputs:
        raise ValueError(f"The seed_input, {seed_input}, is not an input of {graph}.")
    convert_tuples(load_handles)
    convert_tuples(store_buffers)
    loadable = [t for t in graph.inputs if t is not seed_input]
    loads = _own_handles(load_handles, loadable, (HostToDeviceStream, RemoteHandle), "load_handles")
    storable = [t for t in (*graph.inputs, *graph.outputs) if not isinstance(loads.get(t), RemoteHandle)]
    streams = _own_handles(store_streams, storable, (DeviceToHostStream,), "store_streams")
    buffers = _own_handles(store_buffers, storable, (RemoteHandle,), "store_buffers")
    return _Step(graph, steps, loads, streams, buffers, seed_input)


def check_settings(ir: popxl.Ir, steps: int, rows: int, io_mode: str) -> None:
    """Raise `ValueError` unless a graph of `ir` can be serialised in this way."""
    if io_mode not in get_args(IoMode):
        raise ValueError(f"io_mode must be one of {get_args(IoMode)}, not {io_mode!r}.")
    if rows < 1 or steps < 1:
        raise ValueError(f"rows and steps must be at least 1, but rows is {rows} and steps is {steps}.")
    if io_mode != "compute" and ir._pb_ir.getSessionOptions().numIOTiles < 1:
        raise ValueError(
            f"io_mode={io_mode!r} needs IO tiles. Set `ir._pb_ir.getSessionOptions().numIOTiles`, "
            "or pass io_mode='compute', which gives the same results."
        )


def batch_serialise(
    graph: GraphWithNamedArgs,
    steps: int,
    load_handles: Handles,
    store_streams: Handles,
    store_buffers: Handles,
    seed_input: Tensor | None = None,
    rows: int = 1,
    io_mode: IoMode = "io",
) -> BatchSerialResult:
    """A new graph that runs `graph` `steps` times, loading its inputs and storing its results each time.

    Args:
        load_handles: The stream or `RemoteHandle` that an input comes from. Any other input is
            passed in once and shared by the steps; if it is by reference, their changes add up.
        store_streams: The stream that an input or an output is sent to.
        store_buffers: The `RemoteHandle` that an input or an output is kept at. An input that
            comes from a buffer is not stored. In all three, keys of other graphs are ignored.
        seed_input: The input that gets a new seed at each step, split from the one passed in.
        rows: How many row numbers the new graph is to be called with.
        io_mode: How an IPU would make the transfers. It changes no result.
    """
    ir = graph.graph.ir
    check_settings(ir, steps, rows, io_mode)
    if io_mode == "io_overlapped" and steps < 2:
        logger.warning("Overlapped IO needs at least 2 steps, not %d. Using io_mode='io'.", steps)
    step = _plan_step(graph.graph, steps, load_handles, store_streams, store_buffers, seed_input)
    passed_through = set(step.passed_through)
    for name, t in graph.args.to_dict().items():
        if t not in passed_through:
            raise KeyError(f"The named input {name!r} cannot be loaded. Remove it from the graph's args.")

    remote_loads = {t: source for t, source in step.loads.items() if isinstance(source, RemoteHandle)}
    for handle in (*remote_loads.values(), *step.buffers.values()):
        reserve_rows(handle, steps, rows)

    serial = ir.create_empty_graph(suffix_graph_name(graph.graph.name, "batch_serial"))
    with serial, popxl.in_sequence():
        row = popxl.graph_input((), popxl.int32, "batch_serial_row")
        carried = [popxl.constant(0, popxl.int32), *step.add_seed_input()]
        shared = step.add_shared_inputs()
        if io_mode == "io_overlapped" and steps == 2:
            # Two overlapped steps are all prologue and epilogue, so there is no loop.
            step.run(row, step.run(row, carried, shared), shared)
        else:
            ops.repeat(step.as_graph(), steps, *carried, row, *shared.values())

    stored = step.buffers | {t: handle for t, handle in remote_loads.items() if t in store_buffers}
    return BatchSerialResult(GraphWithNamedArgs(serial, graph.args.remap(shared)), stored, shared)


def batch_serialise_non_overlapped(
    graph: GraphWithNamedArgs,
    steps: int,
    load_handles: Handles,
    store_streams: Handles,
    store_buffers: Handles,
    seed_input: Tensor | None = None,
    rows: int = 1,
    use_io_tiles: bool = False,
) -> BatchSerialResult:
    """`batch_serialise` in the mode `"io"` if `use_io_tiles`, otherwise `"compute"`."""
    mode: IoMode = "io" if use_io_tiles else "compute"
    return batch_serialise(graph, steps, load_handles, store_streams, store_buffers, seed_input, rows, mode)


def batch_serialise_overlapped(
    graph: GraphWithNamedArgs,
    steps: int,
    load_handles: Handles,
    store_streams: Handles,
    store_buffers: Handles,
    seed_input: Tensor | None = None,
    rows: int = 1,
) -> BatchSerialResult:
    """`batch_serialise` in the mode `"io_overlapped"`."""
    return batch_serialise(
        graph, steps, load_handles, store_streams, store_buffers, seed_input, rows, "io_overlapped"
    )
