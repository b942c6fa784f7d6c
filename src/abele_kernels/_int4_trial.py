"""The Pallas kernel is used only after it has agreed with plain JAX on this machine's GPU."""

import functools
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from abele_kernels._int4_tiles import MIN_DOT_SIZE, STORED_ROWS, x_rows_for

Kernel = Callable[..., jax.Array]

# Of the size that a sum has. Float32 is off by about 1e-6, and a single TF32 product by 1e-3.
_TOLERANCE = 1e-4
# Enough tiles for the kernel to loop, and to split its sum.
_TILES = 5
_MOST_COLUMNS = 4096


class Form(NamedTuple):
    """What decides the code of the kernel for a call."""

    rows: int
    stored_rows: int
    group_size: int
    scale_dtype: np.dtype
    transposed: bool

    def sample(self) -> "Form":
        """A small call with the same tiles, whose last ones are full or not as these are."""
        tile = x_rows_for(self.rows)
        return self._replace(
            rows=tile - bool(self.rows % tile),
            stored_rows=_TILES * STORED_ROWS - bool(self.stored_rows % STORED_ROWS),
        )


@dataclass
class _Record:
    passed: dict[Form, Kernel] = field(default_factory=dict)
    has_failed: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


_record = _Record()


def trusted_kernel(form: Form, decompress: Kernel) -> Kernel | None:
    """The kernel, after a trial the first time that it meets a form. One failure ends its use for all."""
    if form.group_size % MIN_DOT_SIZE:
        return None
    sample = form.sample()
    with _record.lock:
        if not _record.has_failed and sample not in _record.passed:
            # The caller may be tracing, perhaps under a mesh. JAX keeps such state for each thread.
            trial = _in_new_thread(functools.partial(_try, sample, decompress, jax.default_device.value))
            if error := trial.exception():
                _record.has_failed = True
                reason = str(error).strip().partition("\n")[0]
                warnings.warn(
                    f"Abele's GPU kernel failed its trial ({type(error).__name__}: {reason}), so 4-bit "
                    "products take plain JAX, which is slower. ABELE_KERNEL=xla skips the trial.",
                    RuntimeWarning,
                    stacklevel=1,
                )
            else:
                _record.passed[sample] = trial.result()
        return None if _record.has_failed else _record.passed[sample]


def _in_new_thread(work: Callable[[], Kernel]) -> Future[Kernel]:
    """A pool would refuse the work once the main thread had ended."""
    outcome: Future[Kernel] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run).start()
    return outcome


def _load() -> Kernel:
    # Pallas is slow to import, and JAX means to drop its Triton back end.
    from abele_kernels import _int4_gpu

    return _int4_gpu.matmul


def _try(form: Form, decompress: Kernel, device: object) -> Kernel:
    """The kernel, if it can be imported, compiled and run, and gives the right product."""
    kernel, (x, *weights) = _load(), _random_operands(form)

    def by_plain_jax(x: jax.Array, *weights: jax.Array) -> jax.Array:
        matrix = decompress(*weights)
        return jnp.matmul(x, matrix.T if form.transposed else matrix, precision="highest")

    with jax.default_device(device):
        found = np.asarray(jax.jit(functools.partial(kernel, transposed=form.transposed))(x, *weights))
        expected = np.asarray(jax.jit(by_plain_jax)(x, *weights))
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        raise ArithmeticError(f"it gave {found.dtype} {found.shape}, not {expected.dtype} {expected.shape}")
    error = np.abs(found - expected).max() / expected.std()
    if not error <= _TOLERANCE:
        raise ArithmeticError(f"its relative error is {error:.1e} for groups of {form.group_size}")
    return kernel


def _random_operands(form: Form) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    groups = _TILES if _TILES * form.group_size <= _MOST_COLUMNS else 2
    codes = rng.integers(2**16, size=(form.stored_rows, groups, form.group_size // 4), dtype=np.uint16)
    scale = rng.uniform(0.05, 0.1, codes.shape[:2])
    bias = -scale * rng.uniform(5, 10, scale.shape)
    depth = groups * form.group_size if form.transposed else form.stored_rows
    x = rng.standard_normal((form.rows, depth), np.float32)
    return x, codes, scale.astype(form.scale_dtype), bias.astype(form.scale_dtype)
