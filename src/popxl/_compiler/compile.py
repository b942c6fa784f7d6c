"""From a program to an XLA executable."""

from typing import Any

import jax

from popxl._compiler.program import Program
from popxl._logging import log


def compiler_options(program: Program) -> dict[str, Any]:
    """The settings that XLA needs to keep the program's meaning and its use of memory."""
    # Otherwise XLA may drop a rounding to float16 that the program asked for.
    options: dict[str, Any] = {"xla_allow_excess_precision": False}
    if jax.default_backend() == "cpu":
        # Otherwise a donated buffer is copied whole when one entry is read and then written.
        options["xla_cpu_copy_insertion_use_region_analysis"] = True
        if any(graph._recomputes for graph in program.graphs):
            # This pass removes barriers early enough for recomputation to be merged away.
            options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    return options


def compile_program(program: Program) -> jax.stages.Compiled:
    """Lower and compile `program` for the default device."""
    lowered = program.lower()
    log("INFO", "Starting compilation.")
    with jax.enable_x64(program.needs_64_bits):
        return lowered.compile(compiler_options(program))
