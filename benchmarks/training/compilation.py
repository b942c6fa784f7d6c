"""How the time to build and compile a program grows with it."""

import gc
import time
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import popxl
from benchmarks.measure import Result, in_turns
from benchmarks.training.programs import Build, streamed
from popxl import Tensor, ops
from popxl._compiler.program import Program

ROWS, WIDTH = 64, 256
CALLS = 48
FEW_OPS, MANY_OPS = 10_000, 100_000
# Two compilations of the same size differ by this much.
SAME_TIME = 1 / 1.2

_X = np.ones((ROWS, WIDTH), np.float32)


def _seconds(work: Callable[[], object]) -> float:
    jax.clear_caches()
    gc.collect()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _compile_seconds(build: Build) -> float:
    ir, _ = streamed(build, _X)
    return _seconds(lambda: popxl.Session(ir, "ipu_model"))


def _block(x: Tensor, up: Tensor, down: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return x + ops.gelu(ops.layer_norm(x, scale, shift) @ up) @ down


def _weights() -> list[Tensor]:
    shapes = [(WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH), WIDTH, WIDTH]
    return [popxl.variable(np.zeros(shape, np.float32)) for shape in shapes]


def _called(times: int, x: Tensor) -> Tensor:
    layers = [_weights() for _ in range(times)]
    graph = popxl.gir().create_graph(_block, x, *layers[0])
    for weights in layers:
        (x,) = ops.call(graph, x, *weights)
    return x


def _repeated(times: int, x: Tensor) -> Tensor:
    weights = _weights()
    return ops.repeat(popxl.gir().create_graph(_block, x, *weights), times, x, *weights)[0]


def _compared(work: str, seconds: dict[str, float], target: float) -> Result:
    (_, ours), (name, peer) = seconds.items()
    return Result(work, f"{ours:.3g} s", f"{name}: {peer:.3g} s", peer / ours, target)


def calls(rounds: int) -> Iterator[Result]:
    text = Program(streamed(partial(_called, CALLS), _X)[0]).lower().as_text()
    lowerings = text.count("stablehlo.tanh")
    yield Result(f"Lowerings of a graph that is called {CALLS} times", str(lowerings), "1", 1 / lowerings, 1)
    readers = {name: partial(_compile_seconds, partial(_called, n)) for name, n in (("", CALLS), ("once", 1))}
    yield _compared(f"Compiling a graph that is called {CALLS} times", in_turns(readers, rounds), 1 / 1.5)


def repeat(rounds: int) -> Iterator[Result]:
    readers = {f"{n} iterations": partial(_compile_seconds, partial(_repeated, n)) for n in (10**6, 10)}
    yield _compared("Compiling a `repeat` of a million iterations", in_turns(readers, rounds), SAME_TIME)


def _chain(count: int, x: Tensor, w: Tensor) -> Tensor:
    for _ in range(count // 4):
        x = ops.tanh(x * w) + ops.negate(x)
    return x


def _differentiated(count: int, x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    graph = popxl.gir().create_graph(_chain, count, x, w)
    gradient = popxl.transforms.autodiff(graph)
    forward = ops.call_with_info(graph, x, w)
    return ops.call(gradient.graph, forward.outputs[0], inputs_dict=gradient.inputs_dict(forward))


def _lower_in_jax(count: int) -> None:
    def chain(x: jax.Array, w: jax.Array) -> jax.Array:
        for _ in range(count // 4):
            x = jnp.tanh(x * w) + jnp.negative(x)
        return x

    def differentiated(x: jax.Array, w: jax.Array) -> tuple[jax.Array, ...]:
        y, backward = jax.vjp(chain, x, w)
        return backward(y)

    jax.jit(differentiated).lower(_X, _X)


def many_ops(rounds: int) -> Iterator[Result]:
    """One reading of each, as the larger ones take a minute or so."""

    def lower(count: int) -> None:
        Program(streamed(partial(_differentiated, count), _X, _X)[0]).lower()

    lower(100)
    seconds = {f"{count:,}": _seconds(partial(lower, count)) for count in (MANY_OPS, FEW_OPS)}
    yield _compared(f"Building, differentiating and lowering {MANY_OPS:,} ops", seconds, 1 / 12)
    in_jax = {"": seconds[f"{MANY_OPS:,}"], "the same in JAX": _seconds(partial(_lower_in_jax, MANY_OPS))}
    yield _compared(f"Building, differentiating and lowering {MANY_OPS:,} ops", in_jax, 1)
