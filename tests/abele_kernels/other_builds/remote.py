"""A pytest plugin that sends every native call to host.cc, which the command in KERNEL_HOST starts."""

import functools
import os
import shlex
import struct
import subprocess
import threading

import jax
import numpy as np

from abele_kernels import _native

# XLA_FFI_DataType
TYPES = {"bool": 1, "int8": 2, "int32": 4, "int64": 5, "uint8": 6, "uint16": 7, "uint32": 8}
TYPES |= {"float16": 10, "float32": 11}
# XLA_FFI_AttrType
ARRAY, SCALAR, STRING = 1, 3, 4

host = subprocess.Popen(shlex.split(os.environ["KERNEL_HOST"]), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
lock = threading.Lock()


def number(value):
    return struct.pack("<q", value)


def sized(data):
    return number(len(data)) + data


def buffer(array):
    return number(TYPES[array.dtype.name]) + sized(np.int64(array.shape).tobytes()) + sized(array.tobytes())


def attribute(name, value):
    if isinstance(value, str):
        return sized(name.encode()) + number(STRING) + number(0) + sized(value.encode())
    array = np.asarray(value)
    kind = number(ARRAY if array.ndim else SCALAR) + number(TYPES[array.dtype.name])
    return sized(name.encode()) + kind + sized(array.tobytes())


def receive():
    size = host.stdout.read(8)
    assert size, "The host has stopped; its own message is above."
    return host.stdout.read(*struct.unpack("<q", size))


def call(handler, result_types, aliases, attributes, first_rank, *operands):
    operands = [np.asarray(operand) for operand in operands]
    types, structure = jax.tree.flatten(result_types)
    # `vmap` has put the same number of axes before each operand's own.
    batch_axes = operands[0].ndim - first_rank
    batch = np.broadcast_shapes(*(operand.shape[:batch_axes] for operand in operands))
    unwritten = [np.full(batch + result.shape, np.nan, result.dtype) for result in types]
    operand_of = {result: operand for operand, result in aliases.items()}
    request = [sized(handler.rpartition("_")[0].encode()), number(len(operands)), *map(buffer, operands)]
    request += [number(len(types)), *map(buffer, unwritten)]
    request += [number(operand_of.get(index, -1)) for index in range(len(types))]
    request += [number(len(attributes)), *(attribute(*item) for item in sorted(attributes.items()))]
    with lock:
        host.stdin.write(b"".join(request))
        host.stdin.flush()
        error = receive()
        results = [np.frombuffer(receive(), like.dtype).reshape(like.shape) for like in unwritten]
    if error:
        raise ValueError(error.decode())
    return structure.unflatten(results)


def ffi_call(handler, result_types, vmap_method=None, input_output_aliases=None):
    def send(*operands, **attributes):
        aliases = input_output_aliases or {}
        callback = functools.partial(call, handler, result_types, aliases, attributes, np.ndim(operands[0]))
        return jax.pure_callback(callback, result_types, *operands, vmap_method=vmap_method)

    return send


instruction_sets = tuple(receive().decode().split())
_native.instruction_sets = lambda: instruction_sets
jax.ffi.ffi_call = ffi_call


def pytest_unconfigure():
    host.stdin.close()
    assert host.wait() == 0
