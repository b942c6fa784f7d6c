"""A program for tests that need their own XLA thread pool. Its argument is the number of devices."""

import functools
import hashlib
import itertools
import os
import sys

import jax
import numpy as np
from jax import P

from abele_kernels import available_kernels, cached_attention, int4_matmul, int8_matmul, packed_matmul
from tests.abele_kernels import attention_reference, int8_reference, packed_reference
from tests.abele_kernels.int4_reference import assert_is_product, random_weights, random_x


def print_digests(function, cases):
    """Cases that are split between threads, many at once so that the pool is already busy."""
    for result in jax.jit(lambda cases: [function(*case) for case in cases])(cases):
        print(hashlib.sha256(np.asarray(result)).hexdigest())


def int4_cases(transposed):
    layer, narrow = random_weights(1031, 70, 32), random_weights(70, 3, 32)
    cases = [(random_x(rows, layer, transposed), layer) for rows in (1, 3, 4, 9, 25)]
    deep = random_weights(3111, 9, 64)
    cases.append((random_x(2, deep, transposed), deep))
    cases.append((random_x(1003, narrow, transposed), narrow))
    cases.append((cases[0][0] * np.float32(1e-37), layer))
    cases.append((cases[1][0] * np.float32([[1], [np.inf], [1]]), layer))
    return [(x, *weights) for x, weights in cases]


def print_all_digests():
    for transposed, rounded in itertools.product([True, False], repeat=2):
        print_digests(
            functools.partial(int4_matmul, transposed=transposed, int8_activations=rounded),
            int4_cases(transposed),
        )
    heads = [int8_reference.random_operands(rows, 1031, 18, 32) for rows in (1, 3, 25)]
    for rounded in (True, False):
        print_digests(functools.partial(int8_matmul, int8_activations=rounded), heads)
    grid, shape = packed_reference.GRIDS["4-blocks"], (300, 1100)
    data, _ = packed_reference.random_matrix(grid, *shape)
    print_digests(
        lambda x: packed_matmul(x, data, grid, shape, transposed=True, int8_activations=True),
        [[packed_reference.random_x(rows, 1100)] for rows in (1, 150)],
    )
    print_digests(
        cached_attention, [attention_reference.random_operands(n, 700, 9, 3, 64) for n in (1, 2, 37)]
    )


def check_shard_map(transposed):
    """Each device has its own rows and the same weights, and the loop's carry must keep its type."""
    weights = random_weights(1088, 17, 64)
    x = random_x(4, weights, transposed)

    @jax.jit
    @functools.partial(
        jax.shard_map,
        mesh=jax.sharding.Mesh(jax.devices(), "rows"),
        in_specs=(P("rows"), P()),
        out_specs=P("rows"),
    )
    def run(x, weights):
        return jax.lax.fori_loop(0, 1, lambda _, x: int4_matmul(x, *weights, transposed=transposed), x)

    assert_is_product(run(x, weights), x, weights, transposed)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
    for kernel in available_kernels():
        os.environ["ABELE_KERNEL"] = kernel
        check_shard_map(transposed=True)
        check_shard_map(transposed=False)
        if kernel != "xla":
            print_all_digests()
