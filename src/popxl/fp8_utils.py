"""Float8 conversions on the host."""

from typing import Any

import numpy as np

from popxl import dtypes


def host_pow2scale_cast_to_fp8(
    src: Any, dtype: dtypes.dtype | None = None, log2_scale: int = 0, nan_on_overflow: bool = True
) -> np.ndarray:
    raise NotImplementedError
