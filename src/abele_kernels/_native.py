"""The compiled library, and its handlers' registration with XLA."""

import ctypes
import itertools
from collections.abc import Callable
from importlib import resources

import jax

# Compiled programs refer to a handler by this name, so a change to its arguments needs a new one.
INT4_MATMUL = "abele_int4_matmul_v1"
INT8_MATMUL = "abele_int8_matmul_v1"
PACKED_MATMUL = "abele_packed_matmul_v1"
PACKED_ROWS = "abele_packed_rows_v1"
ROUTED_MATMUL = "abele_routed_matmul_v1"
CACHED_ATTENTION = "abele_cached_attention_v4"
ATTENTION_GRADIENTS = "abele_attention_gradients_v1"
STORE_IN_CACHE = "abele_store_in_cache_v2"
SAMPLE_TOKENS = "abele_sample_tokens_v1"
RMS_NORM = "abele_rms_norm_v1"
CONVOLUTION = "abele_convolution_v1"
DENSE_MATMUL = "abele_dense_matmul_v1"

# Loaded on import, because a program read from a cache calls the handlers without being traced.
_library = ctypes.CDLL(str(resources.files("abele_kernels") / "libabele_kernels.so"))
_library.abele_supported_isa.argtypes = [ctypes.c_size_t]
_library.abele_supported_isa.restype = ctypes.c_char_p
for _name in (
    INT4_MATMUL,
    INT8_MATMUL,
    PACKED_MATMUL,
    PACKED_ROWS,
    ROUTED_MATMUL,
    CACHED_ATTENTION,
    ATTENTION_GRADIENTS,
    STORE_IN_CACHE,
    SAMPLE_TOKENS,
    RMS_NORM,
    CONVOLUTION,
    DENSE_MATMUL,
):
    _handler = _library[_name.rpartition("_")[0]]
    jax.ffi.register_ffi_target(_name, jax.ffi.pycapsule(_handler), platform="cpu")


def instruction_sets() -> tuple[str, ...]:
    """The native paths that this processor can run, fastest first."""
    names = map(_library.abele_supported_isa, itertools.count())
    return tuple(name.decode() for name in itertools.takewhile(bool, names))


def host_function(name: str) -> Callable[..., int]:
    """A function of the library that is called directly, and not by XLA."""
    return _library[name]
