"""Tracing a failure inside JAX or XLA back to the user's line."""

import jax

from popxl._compiler.labels import origins
from popxl._compiler.program import Program
from popxl._ir.op import Op

_MOST_SUSPECTS = 8


def uncompilable_op(program: Program) -> Op | None:
    """The first op that fails to compile on its own. One op of each primitive is tried."""
    # The rest need a scope, and are all Abele's own or written against it.
    samples = {op.primitive: op for op in reversed(_ops(program)) if not op.primitive.contextual}
    with jax.enable_x64(program.needs_64_bits), jax.numpy_rank_promotion("allow"):
        return next((op for op in sorted(samples.values(), key=lambda op: op.id) if not _compiles(op)), None)


def _compiles(op: Op) -> bool:
    types = [jax.ShapeDtypeStruct(t.shape, t.dtype.on_device) for t in op.inputs]
    try:
        traced = jax.jit(lambda *operands: op.lower(None, operands)).trace(*types)
    except Exception:
        # The whole program was traced, so this one lacks only the conversions that a scope makes.
        return True
    try:
        traced.lower().compile()
    except Exception:
        return False
    return True


def largest_result(program: Program) -> str:
    """The op to look at first when memory runs out."""
    results = [(t.nelms * t.dtype.on_device.itemsize, t, op) for op in _ops(program) for t in op.outputs]
    if not results:
        return ""
    size, tensor, op = max(results, key=lambda result: result[0])
    return f"\nThe largest tensor is {tensor.name}, of {size:,} bytes on each replica, made\n{op.describe()}"


def outside_calls(program: Program, hlo: str) -> str:
    """The ops that call a kernel or Python, which alone can refuse their data during a run."""
    suspects = list(dict.fromkeys(op for op, target in origins(hlo, program.graphs).values() if target))
    if not suspects:
        return ""
    lines = [op.describe() for op in suspects[:_MOST_SUSPECTS]]
    if len(suspects) > 1:
        lines.insert(0, f"It failed in one of the {len(suspects)} ops that call code outside XLA:")
    return "\n" + "\n".join(lines)


def _ops(program: Program) -> list[Op]:
    return [op for graph in program.graphs for op in graph._ops]
