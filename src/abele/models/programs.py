"""Turning modules into attached sessions."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

import popxl
from abele._files import cache_folder
from popxl import ops
from popxl.extend import options_of
from popxl_addons import Module, NamedTensors, host_store


def variables(names: Iterable[str], array: Callable[[str], np.ndarray]) -> NamedTensors:
    """A variable of the current Ir for each name. One that `array` maps from a file is not copied."""
    return NamedTensors.from_dict({name: popxl.variable(array(name), name=name) for name in names})


def attached_session(ir: popxl.Ir, int8_activations: bool = False) -> popxl.Session:
    """`ir` compiled, or read from the cache of programs, and ready to run."""
    options = options_of(ir)
    options.enableEngineCaching, options.cachePath = True, str(cache_folder() / "programs")
    return popxl.Session(ir, "ipu_hw", False, int8_activations=int8_activations).__enter__()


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
    """`module` as a function of arrays like `examples`, with the weights that `array` gives by name."""

    def __init__(
        self,
        module: Module,
        examples: Iterable[np.ndarray],
        array: Callable[[str], np.ndarray],
        int8_activations: bool = False,
    ) -> None:
        ir = popxl.Ir()
        with ir.main_graph:
            self._inputs = [popxl.h2d_stream(x.shape, popxl.dtype.as_dtype(x)) for x in examples]
            inputs = [ops.host_load(stream) for stream in self._inputs]
            factories, graph = module.create_graph(*inputs)
            self._variables = variables(factories.keys_flat(), array)
            self._outputs = [host_store(t) for t in graph.bind(self._variables).call(*inputs)]
        self._session = attached_session(ir, int8_activations)

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        results = self._session.run(dict(zip(self._inputs, arrays, strict=True)))
        return [results[stream] for stream in self._outputs]

    def set_weights(self, array: Callable[[str], np.ndarray]) -> None:
        """Replace every weight."""
        weights: dict[Any, Any] = {v: array(name) for name, v in self._variables.to_dict().items()}
        self._session.write_variables_data(weights)
