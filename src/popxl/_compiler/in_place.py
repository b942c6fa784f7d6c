"""Letting XLA's CPU compiler update buffers in place, but only where it does so correctly."""

import re
from typing import Any, TypeVar

import jax
from jax import lax

T = TypeVar("T")

# Without it, a buffer is copied whole whenever a read of it and a write to it have no order. With it,
# XLA adds the missing order, but overlooks reads inside a loop, which then see the later write.
REGION_ANALYSIS = "xla_cpu_copy_insertion_use_region_analysis"

# A kernel is called under two conditionals that XLA folds away. This is the first, which gives constants.
_CHOICE_OF_PLATFORM = re.compile(
    r'"stablehlo\.case"\(%\w+\) \('
    r"(?:\{\s+%\w+ = stablehlo\.constant .*\s+stablehlo\.return .*\s+\}(?:, )?)+\)"
)


def settled(values: T) -> T:
    """`values`, all of them computed before any is used.

    XLA otherwise fuses the making of a window into its write, and may read what it has just overwritten.
    """
    return lax.optimization_barrier(values) if jax.default_backend() == "cpu" else values


def has_control_flow(text: str) -> bool:
    """Whether a module, as StableHLO or as compiled HLO, holds a loop or a conditional."""
    found = re.findall(r"stablehlo\.(?:while|case|if)\b| (?:while|conditional)\(", text)
    return len(found) > 2 * len(_CHOICE_OF_PLATFORM.findall(text))


def cpu_options(text: str) -> dict[str, Any]:
    """The compiler's settings for a StableHLO module."""
    options: dict[str, Any] = {REGION_ANALYSIS: not has_control_flow(text)}
    if "stablehlo.optimization_barrier" in text:
        # The first removes barriers before they have had any effect. The second makes one kernel of a
        # small loop, and aborts the process on a barrier that is still in it.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander,small-while-loop-hoisting"
    return options
