"""The two float8 formats, from their definition."""

import numpy as np

import popxl

FORMATS = [popxl.float8_143, popxl.float8_152]
NAN = 0x80


def magnitudes(dtype):
    """The values of the codes 0 to 127, and the one that would come next."""
    bits, bias = (3, 8) if dtype is popxl.float8_143 else (2, 16)
    exponent, mantissa = np.divmod(np.arange(129), 2**bits)
    return ((exponent > 0) + mantissa / 2**bits) * 2.0 ** (np.maximum(exponent, 1) - bias)


def every_code(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype.as_numpy())


def decode(codes, dtype):
    values = magnitudes(dtype)[:128]
    return np.array([*values, np.nan, *-values[1:]])[codes.view(np.uint8)]


def encode(x, dtype, log2_scale=0, saturate=False):
    values = magnitudes(dtype)
    with np.errstate(all="ignore"):
        size = abs(x.astype(np.float64)) * 2.0**log2_scale
    down, up = (np.searchsorted((values[:-1] + values[1:]) / 2, size, side) for side in ("left", "right"))
    code = np.where(down % 2 == 0, down, up)
    code = np.minimum(code, 127) if saturate else code
    signed = code + 128 * (np.signbit(x) & (code > 0))
    return np.where((code > 127) | ~np.isfinite(x), NAN, signed).astype(np.uint8)


def hard_values(dtype, source):
    """Every float16; or in a wider `source`, every tie with its neighbours, and the extremes."""
    if source == "float16":
        return np.arange(2**16, dtype=np.uint16).view(np.float16)
    values, limits = magnitudes(dtype).astype(source), np.finfo(source)
    ties = (values[:-1] + values[1:]) / 2
    extremes = np.array([limits.smallest_subnormal, limits.max, np.inf, np.nan], source)
    positive = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), extremes])
    return np.concatenate([positive, -positive])
