"""A program, written out with PopXL's public API."""

import numpy as np

import popxl
from popxl import ops
from popxl_addons.ops.group_quantize_decompress import group_quantize_decompress
from tests.random_programs.language import ENTRIES


def _pick(t, choices):
    first = ops.slice(t, [0] * t.rank, [1] * t.rank).reshape(())
    return ops.abs(ops.cast(first, popxl.int32) % choices)


def _window(t, picker, axis, size):
    return {"index": _pick(picker, t.shape[axis] - size + 1), "axes": [axis], "sizes": [size]}


def _dynamic_update(op):
    return lambda t, picker, new, **place: op(
        t, t_update=new, no_overlap=False, **_window(t, picker, **place)
    )


# The ops that do not simply take a step's inputs and attributes.
_ADAPTED = {
    "concat": lambda *ts, axis: ops.concat(ts, axis),
    "concat_": lambda *ts, axis: ops.concat_(ts, axis),
    "sum": lambda t, axis: ops.sum(t, axis, keepdims=True),
    "copy_var_update_": ops.var_updates.copy_var_update_,
    "gather": lambda t, picker, axis: ops.gather(t, _pick(picker, t.shape[axis]) * np.int32([1, 0]), axis),
    "dynamic_slice": lambda t, picker, **place: ops.dynamic_slice(
        t, no_overlap=False, **_window(t, picker, **place)
    ),
    "dynamic_update": _dynamic_update(ops.dynamic_update),
    "dynamic_update_": _dynamic_update(ops.dynamic_update_),
}


class Builder:
    """Adds one program to `ir`. Its streams, and the variables in its remote buffers, are kept by shape.

    With `fused` false, a compressed matrix is decompressed on the host and becomes an ordinary tensor.
    """

    def __init__(self, ir, program, fused=True):
        self.ir, self.program, self.fused = ir, program, fused
        self.dtype = getattr(popxl, program.dtype)
        self.sources, self.sinks, self.remote_variables = {}, {}, {}
        self._buffers, self._graphs = {}, {}

    def graph(self, graph):
        if graph not in self._graphs:
            with self.ir.create_empty_graph(graph.name) as self._graphs[graph]:
                inputs = [
                    popxl.graph_input(shape, self.dtype, by_ref=index in graph.by_ref)
                    for index, shape in enumerate(graph.input_shapes)
                ]
                for t in self.inline(graph, inputs):
                    popxl.graph_output(t)
        return self._graphs[graph]

    def inline(self, graph, inputs):
        """Add the steps of `graph` to the current graph, and return its outputs."""
        tensors = list(inputs)
        for op, indices, attrs in graph.steps:
            operands = [tensors[index] for index in indices]
            if "group" in attrs:
                attrs = attrs | {"group": self.ir.replica_grouping(*attrs["group"])}
                function = getattr(ops.collectives, op)
            else:
                function = getattr(self, f"_{op}", None) or _ADAPTED.get(op) or getattr(ops, op)
            results = function(*operands, **attrs)
            tensors += [results] if isinstance(results, popxl.Tensor) else results or ()
        return [tensors[index] for index in graph.outputs]

    def _constant(self, shape, key):
        return popxl.constant(self.program.data(shape, "constant", key))

    def _init(self, shape):
        return ops.init(shape, self.dtype)

    def _decompress(self, shape, dim, key):
        codes, scale, bias = self.program.quantised(shape, key)
        if not self.fused:
            matrix = (codes * scale + bias).reshape(shape)
            return ops.identity(popxl.constant(matrix if dim else matrix.T, self.dtype))
        words = (codes @ [0x1000, 0x100, 0x10, 1]).astype(np.uint16)[..., None]
        return group_quantize_decompress(*map(popxl.constant, (words, scale, bias)), dim)

    def _host_load(self, shape):
        if shape not in self.sources:
            self.sources[shape] = popxl.h2d_stream(shape, self.dtype)
        return ops.host_load(self.sources[shape])

    def _host_store(self, t):
        if t.shape not in self.sinks:
            self.sinks[t.shape] = popxl.d2h_stream(t.shape, self.dtype)
        ops.host_store(self.sinks[t.shape], t)

    def _buffer(self, shape):
        if shape not in self._buffers:
            replicas = range(self.program.replicas)
            data = np.stack([self.program.data((ENTRIES, *shape), "buffer", r) for r in replicas], axis=1)
            alone = self.ir.replica_grouping(group_size=1)
            with self.ir.main_graph:
                buffer = self._buffers[shape] = popxl.remote_buffer(shape, self.dtype, ENTRIES)
                self.remote_variables[shape] = [
                    popxl.remote_variable(per_group(entry), buffer, offset, replica_grouping=alone)
                    for offset, entry in enumerate(data)
                ]
        return self._buffers[shape]

    def _remote_load(self, picker, shape):
        return ops.remote_load(self._buffer(shape), _pick(picker, ENTRIES))

    def _remote_load_(self, t, picker, shape):
        return ops.remote_load_(self._buffer(shape), _pick(picker, ENTRIES), t)

    def _remote_store(self, t, picker, shape):
        ops.remote_store(self._buffer(shape), _pick(picker, ENTRIES), t)

    def _call(self, *inputs, graph, marked):
        site = ops.call_with_info(self.graph(graph), *inputs)
        for index in marked:
            site.set_parent_input_modified(inputs[index])
        return site.outputs

    def _repeat(self, *inputs, graph, count):
        return ops.repeat(self.graph(graph), count, *inputs)

    def _conditional(self, picker, *inputs, then_branch, else_branch):
        split = len(then_branch.input_shapes)
        branches = self.graph(then_branch), self.graph(else_branch)
        return ops.conditional(
            ops.cast(_pick(picker, 2), popxl.bool), *branches, inputs[:split], inputs[split:]
        )


def per_group(values):
    """The host data of a variable, which has an axis over its groups only if there are several."""
    return np.stack(values) if len(values) > 1 else values[0]
