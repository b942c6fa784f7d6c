"""Comparing all that a program leaves behind, over several runs, with the interpreter."""

from typing import NamedTuple

import numpy as np

import popxl
from tests.harness import store
from tests.random_programs.building import Builder, per_group
from tests.random_programs.interpreter import Machine
from tests.random_programs.language import UNWRITTEN

# The session is entered once for each of these, and makes these runs.
VISITS = [(0, 1), (2,)]
# Whole numbers are exact in float32 up to 2**24. The rest is room for the partial sums of a product.
LARGEST_EXACT = 2**17


class Expected(NamedTuple):
    """`outputs` and `stores` are indexed by run and replica, and `buffers` by replica."""

    outputs: list
    stores: list
    variables: list
    buffers: list
    transfers: int


def _initial(program, index, group):
    return program.data(program.main.input_shapes[index], "variable", index, group)


def expect(program):
    """What the interpreter makes of `program`, or None if float32 would have to round."""
    machine = Machine(program)
    replicas, groupings = machine.replicas, list(enumerate(program.groupings))
    variables = {r: [_initial(program, i, g.group(r.index)) for i, g in groupings] for r in replicas}
    outputs, stores, transfers = [], [], 1
    for runs in VISITS:
        for run in runs:
            for replica in replicas:
                replica.start_run(run)
            with np.errstate(all="ignore"):
                variables, results = machine.call(program.main, variables)
            outputs.append([results[r][0] for r in replicas])
            stores.append([r.stores for r in replicas])
            for r in replicas:
                transfers = max([transfers, *r.loads.values(), *map(len, r.stores.values())])
            if program.dtype == "float32" and not machine.largest() <= LARGEST_EXACT:
                return None
        # Leaving the session keeps only the first replica of each group.
        variables = {
            r: [variables[replicas[g.members(r.index, len(replicas))[0]]][i] for i, g in groupings]
            for r in replicas
        }
    kept = [list({g.group(r.index): variables[r][i] for r in replicas}.values()) for i, g in groupings]
    return Expected(outputs, stores, kept, [r.buffer for r in replicas], transfers)


class _Built:
    def __init__(self, ir, program, expected, fused):
        self.program, self.expected, self.builder = program, expected, Builder(ir, program, fused)
        self.variables = []
        for index, grouping in enumerate(program.groupings):
            groups = range(program.replicas // grouping.group_size)
            data = per_group([_initial(program, index, group) for group in groups])
            self.variables.append(popxl.variable(data, replica_grouping=ir.replica_grouping(*grouping)))
        self.output = store(*self.builder.inline(program.main, self.variables))

    def inputs(self, run, transfers):
        replicas = range(self.program.replicas)
        return {
            stream: np.stack(
                [
                    per_group([self.program.data(shape, "stream", run, slot, r) for r in replicas])
                    for slot in range(transfers)
                ]
            )
            for shape, stream in self.builder.sources.items()
        }

    def compare_run(self, run, outputs):
        wanted = {self.output: [[x] for x in self.expected.outputs[run]]}
        for shape, stream in self.builder.sinks.items():
            wanted[stream] = [stores[shape] for stores in self.expected.stores[run]]
        for stream, replicas in wanted.items():
            array = np.full((len(outputs[stream]), len(replicas), *stream.shape), UNWRITTEN)
            for replica, values in enumerate(replicas):
                array[: len(values), replica] = np.reshape(values, (-1, *stream.shape))
            np.testing.assert_array_equal(outputs[stream].reshape(array.shape), array, f"run {run}, {stream}")

    def compare_variables(self, session):
        wanted = dict(zip(self.variables, self.expected.variables, strict=True))
        for shape, variables in self.builder.remote_variables.items():
            for entry, variable in enumerate(variables):
                wanted[variable] = [buffer(shape)[entry] for buffer in self.expected.buffers]
        for variable, groups in wanted.items():
            np.testing.assert_array_equal(session.get_tensor_data(variable), per_group(groups), str(variable))


def compare(cases, fused=True):
    """Run the programs of `cases`, each paired with what is expected of it, side by side in one session."""
    ir = popxl.Ir(cases[0][0].replicas)
    ir.num_host_transfers = transfers = max(2, *(expected.transfers for _, expected in cases))
    with ir.main_graph, popxl.in_sequence():
        built = [_Built(ir, program, expected, fused) for program, expected in cases]
    session = popxl.Session(ir, "ipu_model")
    for runs in VISITS:
        with session:
            for run in runs:
                outputs = session.create_host_outputs()
                for array in outputs.values():
                    array.fill(UNWRITTEN)
                inputs = {s: data for one in built for s, data in one.inputs(run, transfers).items()}
                session.run_with_outputs(inputs, outputs)
                for one in built:
                    one.compare_run(run, outputs)
    for one in built:
        one.compare_variables(session)
