"""Products with 8192x8192 layers on a GPU, against a float16 matmul. It gives nothing without one."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp

from abele_kernels import int4_decompress, int4_matmul, kernel_name
from benchmarks.inference import stacks
from benchmarks.measure import Result, in_turns, timer

# Enough layers to exceed the GPU's cache, and to hide the cost of starting a run.
WIDTH, LAYERS, ROWS = 8192, 32, (1, 2, 4, 8, 16)


@jax.jit
def _packed_chain(x: jax.Array, layers: list[list[jax.Array]]) -> jax.Array:
    for layer in layers:
        x = int4_matmul(x, *layer, transposed=True)
    return x


@jax.jit
def _half_chain(x: jax.Array, weights: list[jax.Array]) -> jax.Array:
    x = x.astype(jnp.float16)
    for weight in weights:
        x = x @ weight.T
    return x.astype(jnp.float32)


def measure(width: int, count: int, rounds: int) -> Iterator[Result]:
    parts = (stacks.packed(stacks.random_layer(width, seed)) for seed in range(count))
    layers = [jax.device_put([words, scale[..., 0], bias[..., 0]]) for words, scale, bias in parts]
    weights = [int4_decompress(*layer).astype(jnp.float16) for layer in layers]
    for rows in ROWS:
        x = jax.random.normal(jax.random.key(0), (rows, width))
        runs = (partial(_packed_chain, x, layers), partial(_half_chain, x, weights))
        assert jnp.linalg.norm(runs[0]() - runs[1]()) < 0.05 * jnp.linalg.norm(runs[1]())
        timers = {run: timer(lambda run=run: run().block_until_ready()) for run in runs}
        ours, peer = (1e6 * seconds / count for seconds in in_turns(timers, rounds).values())
        yield Result(
            f"{rows}-row layer on a GPU", f"{ours:.1f} µs", f"float16: {peer:.1f} µs", peer / ours, 3
        )


def results(rounds: int) -> Iterator[Result]:
    if kernel_name() == "gpu":
        yield from measure(WIDTH, LAYERS, rounds)
