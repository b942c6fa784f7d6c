"""What a program means, in NumPy alone.

Each replica has one flat memory, and a tensor is an array of addresses in it. A view rearranges
addresses, and a write stores through them, so aliasing needs no rules of its own.
"""

from collections import Counter, defaultdict

import numpy as np

from tests.random_programs.language import ENTRIES


def pick(x, choices):
    """A number below `choices` that depends on the data: a branch, an entry or the start of a window."""
    return abs(int(x.flat[0])) % choices


def _along(axis, *bounds):
    return (slice(None),) * axis + (slice(*bounds),)


def _window(x, picker, axis, size):
    start = pick(picker, x.shape[axis] - size + 1)
    return _along(axis, start, start + size)


def _dynamic_update(x, picker, update, axis, size):
    result = x.copy()
    result[_window(x, picker, axis, size)] = update
    return result


# An op whose name ends in "_" has the function of the name without it.
FUNCTIONS = {
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "slice": lambda x, start, stop, step, axis: x[_along(axis, start, stop, step)],
    "concat": lambda *xs, axis: np.concatenate(xs, axis),
    "detach": lambda x: x,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "matmul": np.matmul,
    "sin": np.sin,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sum": lambda x, axis: x.sum(axis, x.dtype, keepdims=True),
    "copy_var_update": lambda x, new: new,
    "gather": lambda x, picker, axis: x.take([pick(picker, x.shape[axis]), 0], axis),
    "dynamic_slice": lambda x, picker, axis, size: x[_window(x, picker, axis, size)],
    "dynamic_update": _dynamic_update,
}
VIEWS = {"reshape_", "transpose_", "slice_", "concat_", "detach_"}
PICKERS = {"gather": 1, "dynamic_slice": 1, "dynamic_update": 1, "conditional": 0}
REDUCTIONS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def _reduced(xs, op):
    return REDUCTIONS[op].reduce(xs, dtype=xs[0].dtype)


def _chunk(x, count, rank):
    return np.pad(x.ravel(), (0, -x.size % count)).reshape(count, -1)[rank]


# Each takes the tensors of a group's members, and the rank of the member whose result it gives.
COLLECTIVES = {
    "replicated_all_reduce": lambda xs, rank, op: _reduced(xs, op),
    "replicated_reduce_scatter": lambda xs, rank, op: _chunk(_reduced(xs, op), len(xs), rank),
    "replicated_all_gather": lambda xs, rank, axis: np.concatenate(xs, axis),
}


class Replica:
    def __init__(self, program, index, dtype):
        self.program, self.index = program, index
        self.memory = np.zeros(0, dtype)
        self.buffers = {}
        self.start_run(0)

    def start_run(self, run):
        self.run, self.loads, self.stores = run, Counter(), defaultdict(list)

    def new(self, value):
        first = len(self.memory)
        self.memory = np.concatenate([self.memory, value.ravel().astype(self.memory.dtype)])
        return np.arange(first, len(self.memory)).reshape(value.shape)

    def buffer(self, shape):
        if shape not in self.buffers:
            self.buffers[shape] = self.program.data((ENTRIES, *shape), "buffer", self.index)
        return self.buffers[shape]

    def compute(self, op, values, attrs):
        """The result, if there is one, of an op that involves no other replica and no other graph."""
        match op:
            case "constant":
                return self.program.data(attrs["shape"], "constant", attrs["key"])
            case "init":
                return np.zeros(attrs["shape"])
            case "decompress":
                codes, scale, bias = self.program.quantised(attrs["shape"], attrs["key"])
                matrix = (codes * scale + bias).reshape(attrs["shape"])
                return matrix if attrs["dim"] else matrix.T
            case "host_load":
                shape = attrs["shape"]
                self.loads[shape] += 1
                return self.program.data(shape, "stream", self.run, self.loads[shape] - 1, self.index)
            case "host_store":
                self.stores[values[0].shape].append(values[0])
            case "remote_load":
                return self.buffer(attrs["shape"])[pick(values[-1], ENTRIES)]
            case "remote_store":
                self.buffer(values[0].shape)[pick(values[1], ENTRIES)] = values[0]
            case _:
                return FUNCTIONS[op](*values, **attrs)


class Machine:
    """The replicas, in step. `tensors` maps each replica that is running a graph to its tensors there.

    Attributes:
        margin: How close a number that was picked by has come to giving another choice.
    """

    def __init__(self, program):
        self.program, self.margin = program, 1.0
        dtype = np.float64 if program.dtype == "float32" else program.dtype
        self.replicas = [Replica(program, index, dtype) for index in range(program.replicas)]

    def call(self, graph, arguments):
        """Run `graph` on copies of each replica's values. Returns the last inputs, and the outputs."""
        tensors = {replica: [replica.new(x) for x in values] for replica, values in arguments.items()}
        for step in graph.steps if tensors else ():
            for replica, results in self._step(step, tensors).items():
                tensors[replica] += results
        return _read(tensors, range(len(graph.input_shapes))), _read(tensors, graph.outputs)

    def _step(self, step, tensors):
        op, attrs = step.op.removesuffix("_"), step.attrs
        if step.op in VIEWS:
            return {r: [FUNCTIONS[op](*(own[i] for i in step.inputs), **attrs)] for r, own in tensors.items()}
        values = _read(tensors, step.inputs)
        for own in values.values() if op in PICKERS else ():
            number = abs(float(own[PICKERS[op]].flat[0]))
            self.margin = min(self.margin, abs(number - max(round(number), 1)))

        written = {}
        if op in ("call", "repeat"):
            last, results = self._repeat(values, **attrs)
            marked = attrs["graph"].by_ref | attrs.get("marked", set())
            written = {r: {step.inputs[i]: last[r][i] for i in marked} for r in tensors}
        elif op == "conditional":
            results = self._conditional(values, **attrs)
        elif op in COLLECTIVES:
            results = {r: [self._collective(op, r, values, **attrs)] for r in tensors}
        else:
            results = {r: [x for x in [r.compute(op, values[r], attrs)] if x is not None] for r in tensors}

        if op != step.op:
            written = {r: {step.inputs[0]: results[r][0]} for r in tensors}
        for replica, changes in written.items():
            for index, value in changes.items():
                replica.memory[tensors[replica][index]] = value
        if op != step.op:
            return {r: [own[step.inputs[0]]] for r, own in tensors.items()}
        return {r: [r.new(x) for x in results[r]] for r in tensors}

    def _repeat(self, values, graph, count=None, marked=None):
        if count is None:
            return self.call(graph, values)
        carried = len(graph.outputs)
        last, outputs = values, {r: own[:carried] for r, own in values.items()}
        for _ in range(count):
            arguments = {
                r: outputs[r] + [(last[r] if i in graph.by_ref else own)[i] for i in range(carried, len(own))]
                for r, own in values.items()
            }
            last, outputs = self.call(graph, arguments)
        return last, outputs

    def _conditional(self, values, then_branch, else_branch):
        split = 1 + len(then_branch.input_shapes)
        _, taken = self.call(then_branch, {r: own[1:split] for r, own in values.items() if pick(own[0], 2)})
        _, others = self.call(else_branch, {r: own[split:] for r, own in values.items() if r not in taken})
        return taken | others

    def _collective(self, name, replica, values, group, **attrs):
        members = group.members(replica.index, len(self.replicas))
        xs = [values[self.replicas[member]][0] for member in members]
        return COLLECTIVES[name](xs, members.index(replica.index), **attrs)

    def largest(self):
        """The greatest magnitude in any replica's memory."""
        return max(np.abs(replica.memory.astype(float)).max() for replica in self.replicas)


def _read(tensors, indices):
    return {replica: [replica.memory[own[i]] for i in indices] for replica, own in tensors.items()}
