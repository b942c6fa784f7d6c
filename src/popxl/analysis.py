"""Finding out about a program without running it, for tools such as `abele inspect`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from popxl._compiler.compile import compile_afresh
from popxl._compiler.labels import origins
from popxl._compiler.program import Program
from popxl._compiler.scope import OBSERVER
from popxl._ir.deferred import Deferred, Value
from popxl._ir.graph import Graph
from popxl._ir.op import Op
from popxl._ir.tensor import Tensor
from popxl._ir.transposed import as_stored
from popxl._ir.variable import Variable
from popxl._observing import SessionRequest
from popxl._runtime import layout
from popxl.errors import popart_exception
from popxl.ir import Ir
from popxl.session import Session

__all__ = ["Analysis", "analyse", "graphs_called_by", "graphs_run_by", "is_resident", "shard_count"]

_OUR_KERNELS = "abele_"


@dataclass
class Analysis:
    """What compiling a program shows about it.

    A graph is lowered for each form of its inputs, so a tensor can be in both of the first two sets.

    Attributes:
        deferred: The operands that were lowered as `Deferred` values.
        arrays: The operands that were lowered as arrays.
        compiled: The ops that XLA kept instructions of.
        kernels: The native kernel of each op that calls one.
        memory: Bytes on one device, by use.
        error: Why the program does not compile.
    """

    deferred: set[Tensor] = field(default_factory=set)
    arrays: set[Tensor] = field(default_factory=set)
    compiled: set[Op] = field(default_factory=set)
    kernels: dict[Op, str] = field(default_factory=dict)
    memory: dict[str, int] = field(default_factory=dict)
    error: str | None = None

    def _observe(self, op: Op, operands: Sequence[Value]) -> None:
        for tensor, value in zip(op.inputs, operands, strict=True):
            (self.deferred if isinstance(as_stored(value), Deferred) else self.arrays).add(tensor)


def analyse(subject: Ir | Session | SessionRequest) -> Analysis:
    """Compile an Ir as a Session would, or a Session's program with its settings. Nothing is changed."""
    if isinstance(subject, Ir):
        program = Program(subject)
    else:
        settings = subject._program if isinstance(subject, Session) else subject
        program = Program(subject.ir, settings.int8_activations)
    analysis = Analysis()
    token = OBSERVER.set(analysis._observe)
    try:
        executable = compile_afresh(program)
    except popart_exception as error:
        return Analysis(error=str(error))
    finally:
        OBSERVER.reset(token)

    for op, target in origins(executable.as_text(), program.graphs).values():
        analysis.compiled.add(op)
        if target and target.startswith(_OUR_KERNELS):
            analysis.kernels[op] = target.removeprefix(_OUR_KERNELS).rpartition("_v")[0]
    if plan := executable.memory_analysis():
        analysis.memory = {
            "Variables, remote buffers and inputs": plan.argument_size_in_bytes,
            "Outputs": plan.output_size_in_bytes - plan.alias_size_in_bytes,
            "Temporaries": plan.temp_size_in_bytes,
        }
        analysis.memory["Total"] = sum(analysis.memory.values())
    return analysis


def graphs_run_by(ir: Ir) -> list[Graph]:
    """The main graph and all that it calls at any depth, in the order made, without loops' wrappers."""
    reached = set(ir.main_graph._reachable())
    return [graph for graph in ir._graphs.values() if graph in reached and not graph._is_loop_wrapper]


def graphs_called_by(op: Op) -> list[Graph]:
    """The graph of a call, the body of a loop, or the two branches of a conditional."""
    return [graph._unwrapped() for graph in op.graphs]


def is_resident(variable: Variable) -> bool:
    """Whether a variable, or its shard, is held in a tensor rather than in a remote buffer."""
    return variable._resident is not None


def shard_count(variable: Variable) -> int:
    """How many replicas share the variable's value between them; 1 if it is not sharded."""
    if not (variable._is_sharded and variable._remote):
        return 1
    return layout._shard_count(variable, math.prod(variable._remote.buffer.tensor_shape))
