"""How a gradient graph connects to its forward graph."""

from __future__ import annotations

import enum
from collections.abc import Iterable

from popxl._ir.graph import Graph
from popxl._ir.tensor import Tensor
from popxl.ops.calls import CallSiteInfo


class ExpectedConnectionType(enum.Enum):
    """Whether a connection carries a forward tensor's value or its gradient."""

    Fwd = "Fwd"
    FwdGrad = "FwdGrad"


class ExpectedConnection:
    """What one input or output of a gradient graph stands for."""

    _fwd_tensor: Tensor
    _connection_type: ExpectedConnectionType

    def __init__(self) -> None:
        raise TypeError("An ExpectedConnection cannot be constructed; autodiff makes them.")

    @property
    def fwd_tensor(self) -> Tensor:
        """The tensor of the forward graph."""
        return self._fwd_tensor

    @property
    def connection_type(self) -> ExpectedConnectionType:
        """Whether it is that tensor's value or its gradient."""
        return self._connection_type

    @property
    def is_gradient(self) -> bool:
        """Whether `connection_type` is `FwdGrad`."""
        return self._connection_type is ExpectedConnectionType.FwdGrad

    def __repr__(self) -> str:
        return f"ExpectedConnection[{self._connection_type.value} {self._fwd_tensor}]"


def connection(fwd_tensor: Tensor, *, is_gradient: bool) -> ExpectedConnection:
    """A connection that carries the value or the gradient of `fwd_tensor`."""
    made = object.__new__(ExpectedConnection)
    made._fwd_tensor = fwd_tensor
    made._connection_type = ExpectedConnectionType.FwdGrad if is_gradient else ExpectedConnectionType.Fwd
    return made


class GradGraphInfo:
    """A gradient graph, and what its inputs and outputs stand for. Made by `autodiff`."""

    _graph: Graph
    _forward_graph: Graph
    _expected_inputs: tuple[ExpectedConnection, ...]
    _expected_outputs: tuple[ExpectedConnection, ...]

    def __init__(self) -> None:
        raise TypeError("A GradGraphInfo cannot be constructed; autodiff makes them.")

    @property
    def graph(self) -> Graph:
        """The gradient graph."""
        return self._graph

    @property
    def forward_graph(self) -> Graph:
        """The graph that was differentiated."""
        return self._forward_graph

    @property
    def expected_inputs(self) -> tuple[ExpectedConnection, ...]:
        """What each input of the gradient graph stands for."""
        return self._expected_inputs

    @property
    def expected_outputs(self) -> tuple[ExpectedConnection, ...]:
        """What each output of the gradient graph stands for."""
        return self._expected_outputs

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The forward graph's tensor for each of `expected_inputs`."""
        return tuple(c.fwd_tensor for c in self._expected_inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The forward graph's tensor for each of `expected_outputs`."""
        return tuple(c.fwd_tensor for c in self._expected_outputs)

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """The `inputs_dict` that passes the gradient graph the values that it needs from a forward call."""
        passed = _caller_tensors(fwd_call_info, self._forward_graph)
        connected = zip(self._graph._inputs, self._expected_inputs, strict=False)
        return {t: passed[c.fwd_tensor] for t, c in connected if not c.is_gradient}

    def fwd_graph_ins_to_grad_parent_outs(self, grad_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """Each forward graph tensor that has a gradient, with that gradient in the caller."""
        _check_called(grad_call_info, self._graph)
        return dict(zip(self.outputs, grad_call_info.outputs, strict=False))

    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """Each tensor passed to a forward call, with its gradient. If passed twice, the later one."""
        passed = _caller_tensors(fwd_call_info, self._forward_graph)
        gradients = self.fwd_graph_ins_to_grad_parent_outs(grad_call_info)
        return {passed[t]: gradient for t, gradient in gradients.items() if t in passed}

    def __repr__(self) -> str:
        return (
            f"GradGraphInfo[\n  graph={self._graph}\n  expected_inputs={self._expected_inputs}\n"
            f"  expected_outputs={self._expected_outputs}\n]"
        )


def grad_graph_info(
    graph: Graph,
    forward_graph: Graph,
    expected_inputs: Iterable[ExpectedConnection],
    expected_outputs: Iterable[ExpectedConnection],
) -> GradGraphInfo:
    """Declare `graph` to be the gradient of `forward_graph`, connected as given."""
    info = object.__new__(GradGraphInfo)
    info._graph, info._forward_graph = graph, forward_graph
    info._expected_inputs, info._expected_outputs = tuple(expected_inputs), tuple(expected_outputs)
    return info


def _check_called(site: CallSiteInfo, graph: Graph) -> None:
    if site.called_graph is not graph:
        raise TypeError(f"The call is of {site.called_graph}, where one of {graph} is needed.")


def _caller_tensors(site: CallSiteInfo, graph: Graph) -> dict[Tensor, Tensor]:
    _check_called(site, graph)
    return dict([*reversed(site._output_pairs()), *site._input_pairs()])
