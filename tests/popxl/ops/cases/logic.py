import numpy as np
import torch

from popxl import ops
from tests.popxl.ops.table import Case, integers

PAIR = [[[0.0], [1.0], [np.nan]], [0.0, 1.0, 0.5, np.nan]]
MASK = np.array([[True], [False]])
UNUSUAL = [np.nan, np.inf, -np.inf, 0.0, 65504.0]

CASES = [
    Case("equal", ops.equal, torch.eq, PAIR),
    Case("greater", ops.greater, torch.gt, PAIR),
    Case("logical_and", ops.logical_and, torch.logical_and, PAIR),
    Case("logical_or", ops.logical_or, torch.logical_or, [MASK, integers([0, 2, -1])], dtypes=["int32"]),
    Case("logical_not", ops.logical_not, torch.logical_not, [UNUSUAL]),
    Case("isnan", ops.isnan, torch.isnan, [UNUSUAL]),
    Case("isinf", ops.isinf, torch.isinf, [UNUSUAL]),
    Case("isfinite", ops.isfinite, torch.isfinite, [UNUSUAL]),
    Case("where", ops.where, torch.where, [MASK, (3,), (4, 1, 1)], wrt=(1, 2)),
    Case("where", ops.where, lambda c, a, b: a.where(c != 0, b), [[0.5, 0.0], (2,), ()], label="float mask"),
]
