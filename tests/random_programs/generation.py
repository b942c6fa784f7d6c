"""Hypothesis strategies for programs whose results are defined."""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from tests.random_programs.interpreter import COLLECTIVES, FUNCTIONS, REDUCTIONS, VIEWS
from tests.random_programs.language import Graph, Grouping, Program, Step

SHAPES = [(4,), (2, 2), (2, 4), (4, 2), (3, 2), (1,), (2, 1, 3)]
LARGEST_TENSOR = 24


class Family(NamedTuple):
    """A kind of program. `moves` names methods of `_Writer`, each with how often it is chosen."""

    dtype: str
    whole_numbers: bool
    mutates: bool
    moves: dict


_CONTROL = {"call": 2, "repeat": 2, "conditional": 2}
# Whole numbers make results exact, so that no tolerance can hide a fault.
STATEFUL = Family(
    "int32",
    whole_numbers=True,
    mutates=True,
    moves={"write": 5, "rearrange": 4, "arithmetic": 1, "stream": 3, "remote": 3, "collective": 2} | _CONTROL,
)
# XLA is allowed to reuse more buffers in a module that has no loop and no conditional.
STRAIGHT = STATEFUL._replace(moves=STATEFUL.moves | {"repeat": 0, "conditional": 0})
COMPRESSED = Family(
    "float32",
    whole_numbers=True,
    mutates=True,
    moves={"decompress": 3, "product": 4, "rearrange": 2, "write": 2, "lookup": 2, "remote": 1} | _CONTROL,
)
DIFFERENTIABLE = Family(
    "float32",
    whole_numbers=False,
    mutates=False,
    moves={"arithmetic": 4, "curve": 2, "rearrange": 2, "product": 2, "lookup": 2, "decompress": 1}
    | {"call": 3, "conditional": 2},
)


def programs(family, replicas):
    """Each program is read from one string of bytes. Drawn choice by choice, most would be near copies."""
    return st.binary(min_size=256, max_size=256).map(lambda tape: _write(iter(tape), family, replicas))


def _write(tape, family, replicas):
    program = Program(family.dtype, family.whole_numbers, replicas, seed=next(tape))
    writer = _Writer(tape, family, program, depth=0, in_step=True)
    shapes = [writer.choose(SHAPES) for _ in range(writer.between(1, 2))]
    program.groupings = [writer.grouping() for _ in shapes]
    writer.write_graph(shapes, by_ref=set())
    return program


class _Writer:
    """Writes one graph. Each tensor is known by its addresses, of which those of constants are negative.

    `in_step` says that all replicas run the graph together, which a collective needs.
    """

    def __init__(self, tape, family, program, depth, in_step):
        self.tape, self.family, self.program, self.depth, self.in_step = tape, family, program, depth, in_step
        self.tensors, self.addresses_used = [], 0

    def write_graph(self, input_shapes, by_ref, output_shapes=None):
        self.graph = graph = Graph("", input_shapes, by_ref)
        for shape in input_shapes:
            self.allocate(shape)
        # Control flow grows rarer with depth, so that programs stay small.
        weights = {name: n - self.depth * (name in _CONTROL) for name, n in self.family.moves.items()}
        moves = [name for name, weight in weights.items() for _ in range(weight)]
        for _ in range(self.between(1, 3) if self.depth else self.between(2, 4)):
            getattr(self, self.choose(moves))()
        if not self.depth:
            # Inputs, so that each has a gradient, and most else, since a fault may show anywhere.
            seen = [t for t in range(len(self.tensors)) if t < len(input_shapes) or self.between(0, 3) < 3]
            flat = [self.reshaped(t, (self.tensors[t].size,), "reshape") for t in seen]
            graph.outputs = [self.add("concat", *flat, axis=0)]
        elif output_shapes is None:
            graph.outputs = [self.any() for _ in range(self.between(0 if self.family.mutates else 1, 2))]
        else:
            graph.outputs = [self.shaped(shape) for shape in output_shapes]
        graph.output_shapes = self.shapes(graph.outputs)
        graph.name = f"graph{len(self.program.graphs)}"
        self.program.graphs.append(graph)
        return graph

    # Choices

    def choose(self, options):
        return options[next(self.tape, 0) % len(options)]

    def between(self, low, high):
        return self.choose(range(low, high + 1))

    def subset(self, count):
        return {index for index in range(count) if self.between(0, 1)}

    def grouping(self):
        counts = range(1, self.program.replicas + 1)
        fitting = [(s, n) for n in counts for s in counts if counts[-1] % (s * n) == 0 and (n > 1 or s == 1)]
        return Grouping(*self.choose(fitting))

    def among(self, suits):
        """A tensor whose addresses suit, more often a late one, or None."""
        found = [t for t, addresses in enumerate(self.tensors) if suits(addresses)]
        return self.choose(found[::-1] + found[-2:]) if found else None

    def any(self):
        return self.among(lambda addresses: True) if self.tensors else self.fresh(self.choose(SHAPES))

    def shaped(self, shape, writable=False, apart_from=()):
        """A tensor of `shape`: one that exists, a part of one, or a new one."""
        taken = {address for t in apart_from for address in self.tensors[t].flat}
        size = math.prod(shape)

        def allowed(addresses):
            return not writable or (_is_writable(addresses) and taken.isdisjoint(addresses.flat))

        if (t := self.among(lambda a: a.shape == shape and allowed(a))) is not None:
            return t
        if (t := self.among(lambda a: a.size >= size and allowed(a))) is None:
            return self.fresh(shape, writable)
        suffix = "_" * self.family.mutates
        if spare := self.tensors[t].size - size:
            flat, start = self.reshaped(t, (size + spare,), f"reshape{suffix}"), self.between(0, spare)
            t = self.add(f"slice{suffix}", flat, start=start, stop=start + size, step=1, axis=0)
        return self.reshaped(t, shape, f"reshape{suffix}")

    def target(self):
        t = self.among(_is_writable)
        return self.fresh(self.choose(SHAPES), writable=True) if t is None else t

    def fresh(self, shape, writable=False):
        if writable:
            return self.record(self.choose(["init", "host_load"]), (), [shape], shape=shape)
        t = self.record("constant", (), [shape], shape=shape, key=self.between(0, 9))
        self.tensors[t] = -1 - self.tensors[t]
        return t

    # Steps

    def shapes(self, tensors):
        return [self.tensors[t].shape for t in tensors]

    def allocate(self, shape):
        self.tensors.append(self.addresses_used + np.arange(math.prod(shape)).reshape(shape))
        self.addresses_used += math.prod(shape)

    def record(self, name, inputs, result_shapes, **attrs):
        self.graph.steps.append(Step(name, tuple(inputs), attrs))
        if name in VIEWS:
            self.tensors.append(FUNCTIONS[name[:-1]](*(self.tensors[t] for t in inputs), **attrs))
        elif name.endswith("_"):
            self.tensors.append(self.tensors[inputs[0]])
        else:
            for shape in result_shapes:
                self.allocate(shape)
        return len(self.tensors) - 1

    def add(self, name, *inputs, **attrs):
        result = FUNCTIONS[name.removesuffix("_")](*(self.tensors[t] for t in inputs), **attrs)
        return self.record(name, inputs, [result.shape], **attrs)

    def reshaped(self, t, shape, op):
        return t if self.tensors[t].shape == shape else self.add(op, t, shape=shape)

    def axis_of(self, t):
        axis = self.between(0, self.tensors[t].ndim - 1)
        return axis, self.tensors[t].shape[axis]

    def resized(self, t, axis, extent):
        shape = self.tensors[t].shape
        return (*shape[:axis], extent, *shape[axis + 1 :])

    def update_window(self, op, t):
        axis, extent = self.axis_of(t)
        size = self.between(1, extent)
        self.add(op, t, self.any(), self.shaped(self.resized(t, axis, size)), axis=axis, size=size)

    # Moves

    def rearrange(self):
        t, kind = self.any(), self.choose(["slice", "transpose", "concat", "reshape", "detach"])
        # Of the views, only a concatenation has a gradient.
        as_view = self.between(0, 4) < 4 and (self.family.mutates or kind == "concat")
        op, addresses, (axis, extent) = kind + "_" * as_view, self.tensors[t], self.axis_of(t)
        if kind == "slice":
            low = self.between(0, extent - 1)
            high, step = self.between(low, extent - 1), self.choose([1, -1, 2, -2])
            start, stop = (low, high + 1) if step > 0 else (high, low - 1 - extent)
            self.add(op, t, start=start, stop=stop, step=step, axis=axis)
        elif kind == "concat" and addresses.size <= LARGEST_TENSOR // 2:
            other = self.shaped(self.resized(t, axis, self.between(1, extent)))
            self.add(op, *self.choose([(t, other), (other, t)]), axis=axis)
        elif kind == "reshape":
            rows = self.choose([n for n in range(1, 5) if addresses.size % n == 0])
            self.add(op, t, shape=(rows, addresses.size // rows))
        elif kind == "detach" and self.family.mutates:
            self.add(op, t)
        else:
            permutation = (*range(1, addresses.ndim), 0)
            self.add("transpose" + "_" * (as_view and self.family.mutates), t, permutation=permutation)

    def write(self):
        t = self.target()
        match self.choose(["add_", "copy_var_update_", "dynamic_update_", "add_", "relu_"]):
            case "relu_":
                self.add("relu_", t)
            case "dynamic_update_":
                self.update_window("dynamic_update_", t)
            case op:
                self.add(op, t, self.shaped(self.tensors[t].shape))

    def arithmetic(self):
        t = self.any()
        shape = self.choose([self.tensors[t].shape, self.resized(t, self.axis_of(t)[0], 1)[-2:]])
        self.add(self.choose(["add", "mul", "sub"]), *self.choose([list, reversed])([t, self.shaped(shape)]))

    def curve(self):
        t, op = self.any(), self.choose(["sin", "tanh", "sum"])
        self.add(op, t, **({"axis": self.axis_of(t)[0]} if op == "sum" else {}))

    def lookup(self):
        t, op = self.any(), self.choose(["gather", "dynamic_slice", "dynamic_update"])
        axis, extent = self.axis_of(t)
        if op == "gather":
            self.add(op, t, self.any(), axis=axis)
        elif op == "dynamic_slice":
            self.add(op, t, self.any(), axis=axis, size=self.between(1, extent))
        else:
            self.update_window(op, t)

    def decompress(self):
        shape, dim = self.choose([(2, 4), (4, 4), (3, 8)]), self.between(0, 1)
        self.record("decompress", (), [shape[:: 2 * dim - 1]], shape=shape, dim=dim, key=self.between(0, 9))
        if self.between(0, 1):
            self.product()

    def product(self):
        matrix = self.among(lambda addresses: addresses.ndim == 2)
        matrix = self.shaped((2, 2)) if matrix is None else matrix
        rows, columns = self.tensors[matrix].shape
        if self.between(0, 1):
            self.add("matmul", matrix, self.shaped(self.choose([(columns,), (columns, 2), (2, columns, 1)])))
        else:
            self.add("matmul", self.shaped(self.choose([(rows,), (2, rows), (2, 1, rows)])), matrix)

    def stream(self):
        shape = self.choose(SHAPES[:2])
        if self.between(0, 1):
            self.record("host_load", (), [shape], shape=shape)
        else:
            self.record("host_store", [self.shaped(shape)], [])

    def remote(self):
        shape, op = SHAPES[1], self.choose(["remote_store", "remote_load", "remote_store", "remote_load_"])
        moved = [] if op == "remote_load" else [self.shaped(shape, writable=op == "remote_load_")]
        self.record(op, [*moved, self.any()], [shape] * (op == "remote_load"), shape=shape)

    def collective(self):
        if not self.in_step:
            return self.stream()
        name, group = self.choose([*COLLECTIVES, "replicated_all_reduce_"]), self.grouping()
        t = self.target() if name.endswith("_") else self.any()
        gathers = name == "replicated_all_gather"
        attrs = {"axis": self.axis_of(t)[0]} if gathers else {"op": self.choose(list(REDUCTIONS))}
        result = COLLECTIVES[name.removesuffix("_")]([self.tensors[t]] * group.group_size, 0, **attrs)
        self.record(name, [t], [result.shape], group=group, **attrs)
        self.graph.communicates = True

    def callee(self, suits, in_step, by_ref=True, outputs=lambda input_shapes: None):
        """An earlier graph that suits, or a new one."""
        earlier = [g for g in self.program.graphs if suits(g) and (in_step or not g.communicates)]
        if earlier and self.between(0, 1):
            graph = self.choose(earlier)
        else:
            shapes = self.shapes([self.any() for _ in range(self.choose([1, 2, 2, 3, 0]))])
            writer = _Writer(self.tape, self.family, self.program, self.depth + 1, in_step)
            referenced = self.subset(len(shapes)) if by_ref and self.family.mutates else set()
            graph = writer.write_graph(shapes, referenced, outputs(shapes))
        self.graph.communicates |= graph.communicates
        return graph

    def arguments(self, graph, modified=()):
        """Those that are modified do not overlap each other, and each fills only one input."""
        passed = {}
        for index in sorted(modified):
            passed[index] = self.shaped(graph.input_shapes[index], writable=True, apart_from=passed.values())
        written = set(passed.values())
        for index, shape in enumerate(graph.input_shapes):
            if index not in passed:
                t = self.shaped(shape)
                passed[index] = self.add("detach_", t) if t in written else t
        return [passed[index] for index in sorted(passed)]

    def call(self):
        graph = self.callee(lambda g: True, self.in_step)
        marks = self.family.mutates and self.between(0, 1)
        marked = self.subset(len(graph.input_shapes)) - graph.by_ref if marks else set()
        inputs = self.arguments(graph, graph.by_ref | marked)
        self.record("call", inputs, graph.output_shapes, graph=graph, marked=marked)

    def repeat(self):
        graph = self.callee(
            lambda g: g.output_shapes == g.input_shapes[: len(g.outputs)],
            self.in_step,
            outputs=lambda shapes: shapes[: self.between(0, len(shapes))],
        )
        inputs = self.arguments(graph, graph.by_ref)
        self.record("repeat", inputs, graph.output_shapes, graph=graph, count=self.choose([2, 3, 1, 2, 0]))

    def conditional(self):
        picker = self.any()
        together = self.in_step and "collective" in self.family.moves and self.between(0, 3) == 3
        if together:
            everyone = Grouping(1, self.program.replicas)
            picker = self.record(
                "replicated_all_reduce", [picker], self.shapes([picker]), group=everyone, op="add"
            )
            self.graph.communicates = True
        first = self.callee(lambda g: not g.by_ref, together, by_ref=False)
        second = self.callee(
            lambda g: not g.by_ref and g.output_shapes == first.output_shapes,
            together,
            by_ref=False,
            outputs=lambda shapes: first.output_shapes,
        )
        inputs = [picker, *self.arguments(first), *self.arguments(second)]
        self.record("conditional", inputs, first.output_shapes, then_branch=first, else_branch=second)


def _is_writable(addresses):
    """A write to a constant, or two values for one element, would have no defined result."""
    return addresses.min() >= 0 and len(set(addresses.flat)) == addresses.size
