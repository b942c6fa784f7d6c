"""The ops' building blocks in NumPy and plain Python, sharing no code with the package."""

import math
import struct

import ml_dtypes
import numpy as np
import torch

INT4, INT8, UINT8, INT32 = (-8, 7), (-128, 127), (0, 255), (-(2**31), 2**31 - 1)


def f32(tensor):
    return tensor.cpu().float().numpy()


def narrowed(values, dtype):
    """float32 values, rounded to those that a 16-bit `dtype` holds."""
    return values.astype(np.float16 if dtype == torch.float16 else ml_dtypes.bfloat16).astype(np.float32)


def rounded(values, limits):
    """One at a time with Python's `round`, which takes ties to even."""
    low, high = limits
    codes = [0 if math.isnan(v) else round(min(max(v, low), high)) for v in np.ravel(values).tolist()]
    return np.array(codes, np.int64).reshape(np.shape(values))


def packed(codes):
    nibbles = (np.asarray(codes, np.int64) % 16).reshape(*codes.shape[:-1], codes.shape[-1] // 8, 8)
    return (nibbles * 16 ** np.arange(8)).sum(-1).astype(np.uint32).view(np.int32)


def stored(values, limits):
    """Rounded, and in the form that an op returns."""
    codes = rounded(values, limits)
    return (
        packed(codes)
        if limits == INT4
        else codes.astype({INT8: np.int8, UINT8: np.uint8, INT32: np.int32}[limits])
    )


def scale_of_each_row(scales, ends):
    return np.repeat(f32(scales), np.diff(ends.cpu().numpy(), prepend=0), axis=0)


def encoded(scale, offset):
    """The 64-bit word for one scale and one offset."""
    bits = f"{struct.unpack('<I', struct.pack('<f', scale))[0]:032b}"
    shift = int(rounded(offset, (-256, 255))) % 512
    return int(f"1{shift:09b}00000{bits[:19]}{'0' * 13}", 2)


def truncated(scales):
    """float32 values with 11 significant bits, rounded towards zero."""
    mantissa, exponent = np.frexp(scales)
    return np.ldexp(np.trunc(mantissa * 2048) / 2048, exponent).astype(np.float32)


def f64(tensor):
    return tensor.detach().cpu().double().numpy()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def swiglu(a, b):
    return a * sigmoid(a) * b
