"""Programs as plain data, which both the interpreter and the builder read."""

import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

# A program has one input stream, one output stream and one remote buffer for each shape that it moves.
ENTRIES = 3
UNWRITTEN = -77


class Step(NamedTuple):
    """One op. The tensors of a graph are numbered: first its inputs, then the results of its steps."""

    op: str
    inputs: tuple
    attrs: dict


@dataclass(eq=False)
class Graph:
    name: str
    input_shapes: list
    by_ref: set
    steps: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    output_shapes: list = field(default_factory=list)
    communicates: bool = False

    def __repr__(self):
        return self.name


class Grouping(NamedTuple):
    stride: int
    group_size: int

    def group(self, replica):
        return replica % self.stride + self.stride * (replica // (self.stride * self.group_size))

    def members(self, replica, replicas):
        return [other for other in range(replicas) if self.group(other) == self.group(replica)]


@dataclass(eq=False)
class Program:
    """The main graph comes last. Its inputs are variables, one for each of `groupings`."""

    dtype: str
    whole_numbers: bool
    replicas: int
    seed: int
    groupings: list = field(default_factory=list)
    graphs: list = field(default_factory=list)

    @property
    def main(self):
        return self.graphs[-1]

    def data(self, shape, *label):
        """The numbers that `label` stands for in this program."""
        random = np.random.default_rng([self.seed, zlib.crc32(repr((shape, label)).encode())])
        values = random.integers(-9, 10, shape) if self.whole_numbers else random.uniform(-2, 2, shape)
        return np.asarray(values, self.dtype)

    def quantised(self, shape, key):
        """Codes `(rows, groups, 4)`, with a scale and a bias for each group."""
        groups = (shape[0], shape[1] // 4, 1)
        codes = np.random.default_rng([self.seed, key]).integers(0, 16, (*groups[:2], 4))
        scale, bias = self.data(groups, "scale", key), self.data(groups, "bias", key)
        return codes, np.fmod(scale, 3) if self.whole_numbers else scale / 16, bias

    def __repr__(self):
        lines = [f"{self.dtype} on {self.replicas} replicas, seed {self.seed}, {self.groupings}"]
        for graph in self.graphs:
            lines.append(f"{graph}{graph.input_shapes}, by reference {graph.by_ref} -> {graph.outputs}")
            lines += [f"    {step.op} {step.inputs} {step.attrs}" for step in graph.steps]
        return "\n".join(lines)
