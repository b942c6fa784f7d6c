"""One step of a serialised graph: its loads, the call, and its stores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import popxl
from popxl import DeviceToHostStream, Graph, HostToDeviceStream, Tensor, ops
from popxl.extend import is_by_ref, rename
from popxl_addons.transforms.batch_serialisation._handles import (
    Handles,
    Position,
    RemoteHandle,
    convert_tuples,
)
from popxl_addons.utils import suffix_graph_name


@dataclass
class Step:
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


def plan_step(
    graph: Graph,
    steps: int,
    load_handles: Handles,
    store_streams: Handles,
    store_buffers: Handles,
    seed_input: Tensor | None,
) -> Step:
    """Check the handles, and pick those of `graph`. Tuples among them become `RemoteHandle`s in place."""
    if seed_input is not None and seed_input not in graph.inputs:
        raise ValueError(f"The seed_input, {seed_input}, is not an input of {graph}.")
    convert_tuples(load_handles)
    convert_tuples(store_buffers)
    loadable = [t for t in graph.inputs if t is not seed_input]
    loads = _own_handles(load_handles, loadable, (HostToDeviceStream, RemoteHandle), "load_handles")
    storable = [t for t in (*graph.inputs, *graph.outputs) if not isinstance(loads.get(t), RemoteHandle)]
    streams = _own_handles(store_streams, storable, (DeviceToHostStream,), "store_streams")
    buffers = _own_handles(store_buffers, storable, (RemoteHandle,), "store_buffers")
    return Step(graph, steps, loads, streams, buffers, seed_input)
