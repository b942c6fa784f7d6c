from functools import partial

import torch

from popxl.ops import var_updates
from tests.popxl.ops.table import Case, integers, overwritten, positive, twice

SHAPE = (3, 4)


def _modifier(op, reference, inputs, label="", **settings):
    build = overwritten(partial(getattr(var_updates, op), **settings))
    return Case(op, build, twice(reference), inputs, label=label)


def _updater(op, reference, **settings):
    def build(m, v, w, step):
        return getattr(var_updates, op)(m, v, w, step, weight_decay=0.25, epsilon=0.125, **settings), step

    inputs = [SHAPE, positive(*SHAPE), SHAPE, integers(2, "uint32")]
    return Case(op, build, lambda m, v, w, step: (reference(m, v) + 0.25 * w, step + 1), inputs)


def _corrected_adam(m, v):
    return m / (1 - 0.5**3) / ((v / (1 - 0.75**3)).sqrt() + 0.125)


CASES = [
    _modifier("accumulate_", torch.add, [SHAPE, SHAPE]),
    _modifier("accumulate_", lambda t, x, f: t + f * x, [SHAPE, SHAPE, ()], "tensor"),
    _modifier("accumulate_square_", lambda t, x: t + 0.3 * x * x, [SHAPE, SHAPE], f=0.3),
    _modifier("accumulate_mean_", lambda t, x: (3 * t + x) / 4, [SHAPE, SHAPE], step=3),
    _modifier("accumulate_moving_average_", lambda t, x: x.lerp(t, 0.9), [SHAPE, SHAPE], f=0.9),
    _modifier("accumulate_moving_average_square_", lambda t, x, f: (x * x).lerp(t, f), [SHAPE, SHAPE, 0.8]),
    _modifier("accumulator_scale_", torch.mul, [SHAPE, ()]),
    _modifier("accumulator_zero_", torch.zeros_like, [SHAPE]),
    _modifier("copy_var_update_", lambda t, x: x, [SHAPE, SHAPE]),
    _modifier(
        "sparse_accumulate_",
        lambda t, x, indices: t.index_add(1, indices.flatten(), x.flatten(1), alpha=0.5),
        [SHAPE, (3, 2, 3), integers([[0, 3, 3], [1, 3, 0]], "uint32")],
        axis=1,
        f=0.5,
    ),
    _modifier(
        "adam_var_update",
        lambda t, x, r1, r2: t - 0.5 * 2 / 4 * x,
        [SHAPE, SHAPE, 9.0, 16.0],
        learning_rate=0.5,
        max_weight_norm=2,
    ),
    _updater("adam_updater", _corrected_adam, beta1=0.5, beta2=0.75),
    _updater("lamb_updater", _corrected_adam, beta1=0.5, beta2=0.75),
    _updater("adamax_updater", lambda m, v: m / (1 - 0.9**3) / (v + 0.125)),
]
