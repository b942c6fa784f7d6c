"""Building and running small programs."""

import popxl
from popxl import ops


def store(t):
    """A new output stream that receives `t`."""
    stream = popxl.d2h_stream(t.shape, t.dtype)
    ops.host_store(stream, t)
    return stream


def load(shape, dtype=popxl.float32):
    """A new input stream, and a tensor loaded from it."""
    stream = popxl.h2d_stream(shape, dtype)
    return stream, ops.host_load(stream)


def evaluate(build, *arrays, replicas=1):
    """Run `build` once, in sequence, on streamed `arrays`, and return its result or results as arrays.

    With several replicas, each array and each result has a first axis over them.
    """
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        loaded = [load(a.shape[1:] if replicas > 1 else a.shape, popxl.dtype.as_dtype(a)) for a in arrays]
        results = build(*(t for _, t in loaded))
        is_single = isinstance(results, popxl.Tensor)
        streams = [store(t) for t in ([results] if is_single else results)]
    with popxl.Session(ir, "ipu_model") as session:
        outputs = session.run({stream: a for (stream, _), a in zip(loaded, arrays, strict=True)})
    return outputs[streams[0]] if is_single else [outputs[stream] for stream in streams]


def gradients(function, arrays, dys, wrt=None, replicas=1):
    """The gradients of `function` at `arrays`, for the inputs at `wrt`, given those of its outputs."""

    def build(*tensors):
        inputs, seeds = tensors[: len(arrays)], tensors[len(arrays) :]
        graph = popxl.gir().create_graph(lambda *xs: function(*xs), *inputs)
        required = None if wrt is None else [graph.inputs[index] for index in wrt]
        info = popxl.transforms.autodiff(graph, graph.outputs[: len(seeds)], required)
        forward = ops.call_with_info(graph, *inputs)
        return ops.call(info.graph, *seeds, inputs_dict=info.inputs_dict(forward))

    return evaluate(build, *arrays, *dys, replicas=replicas)


def run(ir, inputs=None, runs=1):
    """Run `ir`. Returns its last outputs, and the session, which has fetched the variables."""
    with popxl.Session(ir, "ipu_model") as session:
        return [session.run(inputs) for _ in range(runs)][-1], session


def op_types(graph):
    """The type of each op of `graph`, in order."""
    return [op.opType() for op in graph._pb_graph.getOps()]


def graph_count(ir=None):
    """How many graphs `ir` has; by default, the current one."""
    return len((ir or popxl.gir())._pb_ir.getAllGraphs())
