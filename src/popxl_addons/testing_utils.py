"""Helpers for testing modules."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import popxl
from popxl.tensor import HostTensor
from popxl_addons._modules.outlined_call import graph_arguments
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.ops.streams import host_store

__all__ = ["TensorInput", "ops_of_type", "run_module"]


@dataclass(eq=False)
class TensorInput:
    """An argument of `run_module` that is to be a tensor. Without `dtype`, it has that of its data."""

    data: HostTensor
    dtype: popxl.dtype | None = None


def ops_of_type(ops: Iterable[Any], op_type: type | tuple[type, ...]) -> int:
    """How many of `ops`, as `graph._pb_graph.getOps()` lists them, are instances of `op_type`."""
    return sum(isinstance(op, op_type) for op in ops)


def run_module(
    module: Module,
    *args: Any,
    weights: Mapping[Any, Any] | Callable[[NamedTensors], Mapping[Any, Any]] | None = None,
    **kwargs: Any,
) -> list[np.ndarray]:
    """Run `module` once on one replica, and return an array for each output.

    Each `TensorInput` among the arguments becomes a tensor. `weights` is data for the module's
    variables, or a function from the tree of those variables to such data.
    """

    def materialised(argument: Any) -> Any:
        return (
            popxl.variable(argument.data, argument.dtype) if isinstance(argument, TensorInput) else argument
        )

    ir = popxl.Ir()
    with ir.main_graph:
        args = tuple(map(materialised, args))
        kwargs = {name: materialised(argument) for name, argument in kwargs.items()}
        factories, graph = module.create_graph(*args, **kwargs)
        variables = factories.init()
        streams = [host_store(t) for t in graph.bind(variables).call(*graph_arguments(module, args, kwargs))]
    with popxl.Session(ir, "ipu_hw") as session:
        if weights is not None:
            session.write_variables_data(dict(weights(variables) if callable(weights) else weights))
        outputs = session.run()
    return [outputs[stream] for stream in streams]
