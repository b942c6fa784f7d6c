from functools import partial

import numpy as np
import torch
from torch.nn import functional

from popxl import ops
from tests.popxl.ops.table import Case, integers, overwritten, positive, twice

# Zero is among them, where relu and abs have a kink.
SPREAD = np.linspace(-6, 6, 33).reshape(3, 11)
UNUSUAL = [np.nan, np.inf, -np.inf, -1.5, 0.0, 2.5]

ON_ANY_VALUE = {
    "abs": torch.abs,
    "sign": torch.sign,
    "floor": torch.floor,
    "ceil": torch.ceil,
    "sin": torch.sin,
    "cos": torch.cos,
    "tanh": torch.tanh,
    "exp": torch.exp,
    "relu": torch.relu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "geluerf": functional.gelu,
    "swish": functional.silu,
}
ON_POSITIVE_VALUES = {"log": torch.log, "log2": torch.log2, "sqrt": torch.sqrt}
WITH_MODIFIERS = ["exp", "relu", "gelu", "geluerf", "swish"]
KEEPING_NAN = ["floor", "ceil", "abs", "log", "sqrt", "exp", "tanh", "relu"]

CASES = [
    *(Case(name, getattr(ops, name), f, [SPREAD], wrt=(0,)) for name, f in ON_ANY_VALUE.items()),
    *(
        Case(name, getattr(ops, name), f, [positive(2, 3)], wrt=(0,))
        for name, f in ON_POSITIVE_VALUES.items()
    ),
    *(
        Case(f"{name}_", overwritten(getattr(ops, f"{name}_")), twice(ON_ANY_VALUE[name]), [SPREAD])
        for name in WITH_MODIFIERS
    ),
    Case(
        "floor",
        lambda t: [getattr(ops, name)(t) for name in KEEPING_NAN],
        lambda t: [getattr(torch, name)(t) for name in KEEPING_NAN],
        [UNUSUAL],
        label="and others on unusual values",
    ),
    Case("sign", ops.sign, lambda t: t.nan_to_num().sign(), [UNUSUAL], label="unusual"),
    Case(
        "abs",
        lambda t: [getattr(ops, name)(t) for name in ("abs", "sign", "floor", "ceil", "relu")],
        lambda t: [t.abs(), t.sign(), t, t, t.relu()],
        [integers([-(2**30) - 1, 0, 2**30 + 1])],
        label="and others on int32",
        dtypes=["int32"],
    ),
    Case("clip", lambda t: ops.clip(t, -1, 2.5), lambda t: t.clamp(-1, 2.5), [SPREAD], wrt=(0,)),
    Case("clip", lambda t: ops.clamp(t, -1, 2), lambda t: t.clamp(-1, 2), [UNUSUAL], label="unusual"),
    Case(
        "clip",
        lambda t: [ops.clip(t, min=0), ops.clip(t, max=2.9), ops.clip(t, -1e20, 1e20)],
        lambda t: [t.clamp(min=0), t.clamp(max=2), t],
        [integers([-(2**31), -1, 3, 2**31 - 1])],
        label="int32",
        dtypes=["int32"],
    ),
    Case("increment_mod", lambda t: ops.increment_mod(t, 1.5, 4), lambda t: (t + 1.5).fmod(4), [SPREAD]),
    Case(
        "increment_mod_",
        overwritten(lambda t: ops.increment_mod_(t, 1.0, 3.0)),
        twice(lambda t: (t + 1) % 3),
        [integers([0, 1, 2, 2**32 - 2], "uint32")],
        dtypes=["uint32"],
    ),
]
