"""A program for a test that needs its own XLA thread pool. Its argument is the number of devices."""

import hashlib
import sys

import jax
import numpy as np
from jax import P

from tests.abele_kernels.convolution_reference import LARGE_CASES


def print_digests():
    """Of real values, whose sums show the order of additions."""
    rng = np.random.default_rng(0)
    for case in LARGE_CASES.values():
        for result in jax.jit(case.compute)(*(rng.standard_normal(shape, np.float32) for shape in case[:3])):
            print(hashlib.sha256(np.asarray(result)).hexdigest())


def check_shard_map():
    """Each device has its own images and the same weight."""
    case = LARGE_CASES["many images"]

    def on_device(x, weight, dy):
        y, dx, dweight = case.compute(x, weight, dy)
        return y, dx, jax.lax.psum(dweight, "images")

    specs = P("images"), P(), P("images")
    mesh = jax.sharding.Mesh(jax.devices(), "images")
    sharded = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=(P("images"), P("images"), P()))
    operands = case.operands()
    for found, whole in zip(jax.jit(sharded)(*operands), case.compute(*operands), strict=True):
        np.testing.assert_array_equal(found, whole)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
    check_shard_map()
    print_digests()
