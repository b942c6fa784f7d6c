"""`torch.compile` with its default backend, Inductor, which has no code generator for this device."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torch_npu._device.memory import NAME


def keep_from_inductor() -> None:
    """Have graphs that touch the device traced in full and then run op by op. Others compile as before."""
    backend: Any = torch._TorchCompileInductorWrapper
    generate_code = backend.__call__

    @functools.wraps(generate_code)
    def compile_graph(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        if not _touches_device(graph):
            return generate_code(self, graph, inputs, **options)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    backend.__call__ = compile_graph


def _touches_device(graph: Any) -> bool:
    values = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    return any(isinstance(value, Tensor) and value.device.type == NAME for value in values)
