"""From functions of named tensors to graphs, and to sessions that are ready to run."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

import popxl
from abele._files import cache_folder
from popxl import Tensor, ops
from popxl_addons import host_store


@dataclass(frozen=True)
class NamedGraph:
    """A graph whose `inputs` are known by name."""

    graph: popxl.Graph
    inputs: Mapping[str, Tensor]

    @classmethod
    def trace(
        cls,
        name: str,
        build: Callable[[Mapping[str, Tensor]], Iterable[Tensor]],
        like: Mapping[str, Tensor],
        by_ref: Collection[str] = (),
    ) -> Self:
        """What `build` returns are the outputs, after any that it makes with `popxl.graph_output`."""
        graph = popxl.gir().create_empty_graph(name)
        with graph, popxl.in_sequence():
            inputs = {key: popxl.graph_input(t.shape, t.dtype, key, key in by_ref) for key, t in like.items()}
            for output in build(inputs):
                popxl.graph_output(output)
        return cls(graph, inputs)

    def call(self, inputs: Mapping[str, Tensor]) -> ops.CallSiteInfo:
        return ops.call_with_info(self.graph, *(inputs[key] for key in self.inputs))


def attached_session(ir: popxl.Ir, int8_activations: bool = False) -> popxl.Session:
    """`ir` compiled, or read from the cache of programs, and ready to run."""
    cache = cache_folder() / "programs"
    return popxl.Session(ir, "ipu_hw", False, int8_activations=int8_activations, cache=cache).__enter__()


def run_alike(
    session: popxl.Session, inputs: Mapping[popxl.HostToDeviceStream, np.ndarray]
) -> dict[popxl.DeviceToHostStream, np.ndarray]:
    """The results of a run in which every replica is given the same `inputs`, and gives the same."""
    replicas = session.ir.instance_replication_factor
    if replicas == 1:
        return session.run(inputs)
    results = session.run({s: np.broadcast_to(data, (replicas, *data.shape)) for s, data in inputs.items()})
    return {stream: rows[0] for stream, rows in results.items()}


class Function:
    """`build`, a function of tensors in the main graph, compiled into one of arrays like `examples`."""

    def __init__(
        self,
        build: Callable[..., Iterable[Tensor]],
        examples: Iterable[np.ndarray],
        int8_activations: bool = False,
    ) -> None:
        ir = popxl.Ir()
        with ir.main_graph, popxl.in_sequence():
            self._inputs = [popxl.h2d_stream(x.shape, popxl.dtype.as_dtype(x)) for x in examples]
            self._outputs = [host_store(t) for t in build(*map(ops.host_load, self._inputs))]
        self._session = attached_session(ir, int8_activations)

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        results = self._session.run(dict(zip(self._inputs, arrays, strict=True)))
        return [results[stream] for stream in self._outputs]
