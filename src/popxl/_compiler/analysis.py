"""What compiling a program shows about it, for reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from popxl._compiler.compile import compile_afresh
from popxl._compiler.labels import origins
from popxl._compiler.program import Program
from popxl._compiler.scope import OBSERVER
from popxl._ir.deferred import Deferred, Value
from popxl._ir.op import Op
from popxl._ir.tensor import Tensor
from popxl._ir.transposed import as_stored
from popxl.errors import popart_exception
from popxl.ir import Ir

_OUR_KERNELS = "abele_"


@dataclass
class Analysis:
    """A graph is lowered for each form of its inputs, so a tensor can be in both of the first two sets.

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

    def observe(self, op: Op, operands: Sequence[Value]) -> None:
        for tensor, value in zip(op.inputs, operands, strict=True):
            (self.deferred if isinstance(as_stored(value), Deferred) else self.arrays).add(tensor)


def analyse(ir: Ir, int8_activations: bool) -> Analysis:
    """Compile `ir` as a Session would, and leave it as it is."""
    program = Program(ir, int8_activations)
    analysis = Analysis()
    token = OBSERVER.set(analysis.observe)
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
