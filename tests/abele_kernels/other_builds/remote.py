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
TYPES = {"int8": 2, "int32": 4, "uint16": 7, "uint8": 6, "uint32": 8, "float16": 10, "float32": 11}

host = subprocess.Popen(shlex.split(os.environ["KERNEL_HOST"]), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
lock = threading.Lock()


def number(value):
    return struct.pack("<q", value)


def sized(data):
    return number(len(data)) + data


def buffer(array):
    return number(TYPES[array.dtype.name]) + sized(np.int64(array.shape).tobytes()) + sized(array.tobytes())


def attribute(name, value):
    is_flag = isinstance(value, bool)
    return sized(name.encode()) + number(is_flag) + sized(bytes([value]) if is_flag else value.encode())


def receive():
    size = host.stdout.read(8)
    assert size, "The host has stopped; its own message is above."
    return host.stdout.read(*struct.unpack("<q", size))


def call(handler, result_type, attributes, *operands):
    operands = [np.asarray(operand) for operand in operands]
    # `vmap` has put the same number of axes before the first operand's and the result's.
    batch_axes = operands[0].ndim - result_type.ndim
    batch = np.broadcast_shapes(*(operand.shape[:batch_axes] for operand in operands))
    unwritten = np.full(batch + result_type.shape, np.nan, result_type.dtype)
    request = [sized(handler.rpartition("_")[0].encode()), number(len(operands))]
    request += [*map(buffer, operands), buffer(unwritten), number(len(attributes))]
    request += [attribute(*item) for item in sorted(attributes.items())]
    with lock:
        host.stdin.write(b"".join(request))
        host.stdin.flush()
        error, result = receive(), receive()
    if error:
        raise ValueError(error.decode())
    return np.frombuffer(result, unwritten.dtype).reshape(unwritten.shape)


def ffi_call(handler, result_type, vmap_method=None):
    def send(*operands, **attributes):
        callback = functools.partial(call, handler, result_type, attributes)
        return jax.pure_callback(callback, result_type, *operands, vmap_method=vmap_method)

    return send


instruction_sets = tuple(receive().decode().split())
_native.instruction_sets = lambda: instruction_sets
jax.ffi.ffi_call = ffi_call


def pytest_unconfigure():
    host.stdin.close()
    assert host.wait() == 0
