"""The name of the path that products really take."""

from collections.abc import Iterable

import numpy as np

from abele_kernels._int4 import gpu_kernel
from abele_kernels._int4_tiles import STORED_ROWS
from abele_kernels._int4_trial import Form
from abele_kernels.backends import current_backend


def kernel_name(int4_group_sizes: Iterable[int] = (64,)) -> str:
    """The path that a program traced now takes on JAX's default device.

    Args:
        int4_group_sizes: Those of the program's calls of `int4_matmul`. Only that has a kernel for a GPU,
            so the name is "gpu" only if the kernel passes its trial for one of these.
    """
    forms = (Form(1, STORED_ROWS, size, np.dtype(np.float16), True) for size in int4_group_sizes)
    return "gpu" if any(map(gpu_kernel, forms)) else current_backend().kernel()
