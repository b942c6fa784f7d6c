"""The loop over the steps of one graph."""

import logging
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

import popxl
from popxl import Tensor, extend, ops
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.transforms.batch_serialisation._handles import (
    Handles,
    RemoteHandle,
    reserve_rows,
)
from popxl_addons.transforms.batch_serialisation._step import plan_step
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


def check_settings(ir: popxl.Ir, steps: int, rows: int, io_mode: str) -> None:
    """Raise `ValueError` unless a graph of `ir` can be serialised in this way."""
    if io_mode not in get_args(IoMode):
        raise ValueError(f"io_mode must be one of {get_args(IoMode)}, not {io_mode!r}.")
    if rows < 1 or steps < 1:
        raise ValueError(f"rows and steps must be at least 1, but rows is {rows} and steps is {steps}.")
    if io_mode != "compute" and extend.options_of(ir).numIOTiles < 1:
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
    step = plan_step(graph.graph, steps, load_handles, store_streams, store_buffers, seed_input)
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
