"""Comparing a program's gradients, however they are scheduled, with finite differences."""

from typing import NamedTuple

import numpy as np

import popxl
import popxl_addons as addons
from popxl import ops
from tests.random_programs.building import Builder
from tests.random_programs.interpreter import Machine

SAMPLES = 2
DIRECTIONS = 2
STEP = 1e-6


class Expected(NamedTuple):
    """`slopes[d]` is the derivative of `sum(output * seed)` along `directions[d]`, one array per input.

    Every array starts with the axes (sample, replica).
    """

    inputs: list
    output: np.ndarray
    seed: np.ndarray
    directions: list
    slopes: list


def expect(program):
    """Central differences in float64, or None near a jump or where float32 is too coarse."""
    machine, leading = Machine(program), (SAMPLES, program.replicas)

    def draw(*label):
        shapes = enumerate(program.main.input_shapes)
        return [program.data((*leading, *shape), *label, i).astype(float) for i, shape in shapes]

    def forward(inputs):
        outputs = []
        for sample in range(SAMPLES):
            arguments = {r: [x[sample, r.index] for x in inputs] for r in machine.replicas}
            _, results = machine.call(program.main, arguments)
            outputs.append([results[r][0] for r in machine.replicas])
        return np.array(outputs)

    def moved(direction, distance):
        return forward([x + distance * d for x, d in zip(inputs, direction, strict=True)])

    inputs = draw("input")
    output = forward(inputs)
    if machine.margin < 1e-3 or machine.largest() > 100:
        return None
    seed = program.data(output.shape, "seed")
    directions = [draw("direction", index) for index in range(DIRECTIONS)]
    slopes = [((moved(d, STEP) - moved(d, -STEP)) * seed).sum(-1) / (2 * STEP) for d in directions]
    return Expected(inputs, output, seed, directions, slopes)


class _Built:
    def __init__(self, ir, program, expected, recomputed, serialised):
        self.expected = expected
        forward = addons.GraphWithNamedArgs(Builder(ir, program).graph(program.main))
        inputs, (output,) = forward.graph.inputs, forward.graph.outputs
        backward = addons.autodiff(forward)
        backward = addons.recompute_graph(backward) if recomputed else backward
        self.sources = {t: popxl.h2d_stream(t.shape, t.dtype) for t in (*inputs, backward.graph.inputs[0])}
        self.sinks = {t: popxl.d2h_stream(t.shape, t.dtype) for t in (output, *backward.graph.outputs)}
        if serialised:
            for loop in addons.batch_serialise_fwd_and_grad(
                forward,
                backward,
                addons.NamedTensors(),
                SAMPLES,
                self.sources,
                self.sinks,
                {},
                io_mode=serialised,
            ):
                loop.graph.call(0)
        else:
            *loaded, seed = map(ops.host_load, self.sources.values())
            site = forward.call_with_info(*loaded)
            gradients = backward.call(seed, args=backward.grad_graph_info.inputs_dict(site))
            for stream, t in zip(self.sinks.values(), (site.outputs[0], *gradients), strict=True):
                ops.host_store(stream, t)
        self.samples = slice(SAMPLES if serialised else 1)

    def inputs(self, host_shape):
        arrays = zip(self.sources.values(), (*self.expected.inputs, self.expected.seed), strict=True)
        return {stream: x.astype(np.float32).reshape(host_shape + stream.shape) for stream, x in arrays}

    def compare(self, outputs):
        expected, samples = self.expected, self.samples
        leading = expected.output.shape[:2]
        output, *gradients = (outputs[stream].reshape(*leading, -1) for stream in self.sinks.values())
        np.testing.assert_allclose(output[samples], expected.output[samples], rtol=1e-4, atol=1e-4)
        for direction, slope in zip(expected.directions, expected.slopes, strict=True):
            terms = np.concatenate(gradients, -1) * np.concatenate(
                [d.reshape(*leading, -1) for d in direction], -1
            )
            scale = 1 + np.abs(terms[samples]).sum(-1)
            np.testing.assert_allclose(
                terms[samples].sum(-1) / scale, slope[samples] / scale, rtol=0, atol=2e-4
            )


def compare(cases, recomputed=False, serialised=None):
    """Differentiate the programs of `cases` in one session. `serialised` is an `io_mode`."""
    replicas = cases[0][0].replicas
    ir = popxl.Ir(replicas)
    ir.num_host_transfers = SAMPLES
    ir._pb_ir.getSessionOptions().numIOTiles = 32
    with ir.main_graph, popxl.in_sequence():
        built = [_Built(ir, program, expected, recomputed, serialised) for program, expected in cases]
    host_shape = (SAMPLES, replicas) if replicas > 1 else (SAMPLES,)
    with popxl.Session(ir, "ipu_model") as session:
        outputs = session.run({s: data for one in built for s, data in one.inputs(host_shape).items()})
    for one in built:
        one.compare(outputs)
