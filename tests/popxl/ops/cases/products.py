import numpy as np
import torch

from popxl import ops
from tests.popxl.ops.table import Case

SHAPES = [
    ((3, 4), (4, 5)),
    ((4,), (4,)),
    ((4,), (4, 5)),
    ((3, 4), (4,)),
    ((2, 3, 4), (4, 5)),
    ((3, 4), (2, 4, 5)),
    ((4,), (2, 4, 5)),
    ((2, 3, 4), (4,)),
    ((2, 1, 3, 4), (5, 4, 2)),
    ((1, 3, 4), (1, 1, 4, 1)),
]

CASES = [Case("matmul", ops.matmul, torch.matmul, pair, wrt=(0, 1), label=str(pair)) for pair in SHAPES]
CASES.append(
    Case(
        "matmul",
        ops.matmul,
        torch.matmul,
        [np.arange(6, dtype=np.int32).reshape(2, 3), np.arange(-6, 6, dtype=np.int32).reshape(3, 4)],
        label="int32",
        dtypes=["int32"],
    )
)
