"""Products with 8192x8192 layers on a GPU, against a float16 matmul. It gives nothing without one."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from abele.weights.formats import Codes, Packed
from abele_kernels import int4_decompress, int4_matmul, kernel_name, packed_matmul
from abele_kernels.backends import GPU, Traits, current_backend
from benchmarks.inference import stacks
from benchmarks.measure import Result, in_turns, report, timer

# Enough layers to exceed the GPU's cache, and to hide the cost of starting a run.
WIDTH, LAYERS, ROWS = 8192, 32, (1, 2, 4, 8, 16)
TARGET = 3
# Making a layer takes the host about a second, so the rest are copies, each in its own memory.
_DISTINCT_LAYERS = 4
_PACKED = Packed(4, stacks.GROUP_SIZE)


def _int4_layer(x: jax.Array, layer: list[jax.Array]) -> jax.Array:
    return int4_matmul(x, *layer, transposed=True)


def _packed_layer(x: jax.Array, tiles: jax.Array) -> jax.Array:
    return packed_matmul(x, tiles, _PACKED, (x.shape[1],) * 2, transposed=True, int8_activations=True)


def _half_layer(x: jax.Array, weight: jax.Array) -> jax.Array:
    return x.astype(jnp.float16) @ weight.T


def _chain(multiply: Callable[..., jax.Array], x: jax.Array, layers: list[Any]) -> jax.Array:
    for layer in layers:
        x = multiply(x, layer)
    return x.astype(jnp.float32)


def _weights(layer: stacks.Layer) -> tuple[list[jax.Array], jax.Array, jax.Array]:
    """One layer on the device: in the format of LinearGQ, packed, and in float16."""
    words, scale, bias = stacks.packed(layer)
    int4 = jax.device_put([words, scale[..., 0], bias[..., 0]])
    (tiles,) = _PACKED.pack(Codes(layer.codes.reshape(len(layer.codes), -1), layer.scale[..., 0]))
    return int4, jax.device_put(tiles), int4_decompress(*int4).astype(jnp.float16)


def measure(width: int, count: int, rounds: int) -> Iterator[Result]:
    distinct = [_weights(stacks.random_layer(width, seed)) for seed in range(min(count, _DISTINCT_LAYERS))]
    int4, packed, half = zip(
        *(jax.tree.map(jnp.copy, distinct[index % len(distinct)]) for index in range(count)), strict=True
    )
    # Ours get the options that a Session gives them, and the peer XLA's own.
    ours = partial(jax.jit, compiler_options=current_backend().options(Traits()))
    for rows in ROWS:
        x = jax.random.normal(jax.random.key(0), (rows, width))
        runs = {
            "int4": partial(ours(partial(_chain, _int4_layer)), x, int4),
            "packed": partial(ours(partial(_chain, _packed_layer)), x, packed),
            "half": partial(jax.jit(partial(_chain, _half_layer)), x, half),
        }
        expected = runs["half"]()
        assert all(
            jnp.linalg.norm(run() - expected) < 0.1 * jnp.linalg.norm(expected) for run in runs.values()
        )
        timers = {name: timer(lambda run=run: run().block_until_ready()) for name, run in runs.items()}
        micros = {name: 1e6 * seconds / count for name, seconds in in_turns(timers, rounds).items()}
        for name, kernel in ("int4", kernel_name([stacks.GROUP_SIZE])), ("packed", kernel_name([])):
            work, peer = f"{rows}-row {name} layer, kernel {kernel}", micros["half"]
            yield Result(
                work, f"{micros[name]:.1f} µs", f"float16: {peer:.1f} µs", peer / micros[name], TARGET
            )


def results(rounds: int) -> Iterator[Result]:
    if current_backend() is GPU:
        yield from measure(WIDTH, LAYERS, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        "python -m benchmarks.inference.gpu", description="On JAX's default device."
    )
    parser.add_argument("--width", type=int, default=WIDTH)
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--rounds", type=int, default=5, help="how many turns each contender takes")
    options = parser.parse_args()
    report(measure(options.width, options.layers, options.rounds))
