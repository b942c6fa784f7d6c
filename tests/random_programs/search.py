"""Drawing programs, and running many of them in each session."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import hypothesis
import jax

from popxl._compiler import compile as compiler
from tests.random_programs import derivatives, states
from tests.random_programs.generation import COMPRESSED, DIFFERENTIABLE, STATEFUL, STRAIGHT, Family, programs

PROGRAMS_PER_SESSION = 10
REPLICAS = [1, 4, 1, 2, 1, 6, 1]
# The passes over XLA's own graph still run. Only the making of machine code is hurried.
QUICK_CODE = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}
# Later releases refuse this option.
if jax.__version_info__ < (0, 11):
    QUICK_CODE["xla_cpu_use_fusion_emitters"] = False


class Check(NamedTuple):
    family: Family
    expect: Callable
    compare: Callable


def _gradients(**schedule):
    return Check(DIFFERENTIABLE, derivatives.expect, functools.partial(derivatives.compare, **schedule))


CHECKS = {
    "state": Check(STATEFUL, states.expect, states.compare),
    "straight": Check(STRAIGHT, states.expect, states.compare),
    "fused": Check(COMPRESSED, states.expect, states.compare),
    "dense": Check(COMPRESSED, states.expect, functools.partial(states.compare, fused=False)),
    "gradient": _gradients(),
    "recomputed": _gradients(recomputed=True),
    "serialised": _gradients(serialised="compute"),
    "recomputed_and_overlapped": _gradients(recomputed=True, serialised="io_overlapped"),
}


def draw_cases(check, replicas, seed, count):
    """A session's worth of programs, each with what is expected of it."""
    cases = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count + 1,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs(check.family, replicas))
    def collect(program):
        expected = check.expect(program)
        hypothesis.assume(expected is not None)
        cases.append((program, expected))

    collect()
    # Hypothesis starts with the simplest program, whatever the seed.
    return cases[-count:]


@contextlib.contextmanager
def quick_code():
    options = compiler.compiler_options
    with mock.patch.object(compiler, "compiler_options", lambda *args: options(*args) | QUICK_CODE):
        yield


def run_session(name, seed, replicas=None, quick=True, count=PROGRAMS_PER_SESSION):
    """Check one session of programs, and return them. A failure lists the first that also fails alone."""
    check = CHECKS[name]
    cases = draw_cases(check, replicas or REPLICAS[seed % len(REPLICAS)], seed, count)
    with quick_code() if quick else contextlib.nullcontext():
        try:
            check.compare(cases)
        except Exception:
            for case in cases:
                try:
                    check.compare([case])
                except Exception as error:
                    error.add_note(f"Check {name!r}, seed {seed}:\n{case[0]}")
                    raise error from None
            raise
    return [program for program, _ in cases]
