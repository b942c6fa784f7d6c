"""Rotary position embedding that pairs each value of a head with the one half a head away."""

import numpy as np

import popxl
from abele.models.config import Config
from abele.models.layers import positions_from
from popxl import Tensor, ops
from popxl_addons import Module


def frequencies(config: Config, head_width: int) -> np.ndarray:
    """The angle by which each of the `head_width / 2` pairs turns from one position to the next."""
    # transformers 5 moved rope_theta and rope_scaling into rope_parameters.
    rope = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    for settings in (config, rope):
        settings.one_of("partial_rotary_factor", 1.0)
    base = rope.get("rope_theta", float, config.get("rope_theta", float, 10_000.0))
    angles = base ** -(np.arange(0, head_width, 2) / head_width)

    scaling = rope.one_of("rope_type" if "rope_type" in rope else "type", "default", "linear", "llama3")
    if scaling == "linear":
        angles /= rope.get("factor", float)
    elif scaling == "llama3":
        turns = rope.get("original_max_position_embeddings", int) * angles / (2 * np.pi)
        bounds = (rope.get("low_freq_factor", float), rope.get("high_freq_factor", float))
        angles *= np.interp(turns, bounds, (1 / rope.get("factor", float), 1))
    return angles.astype(np.float32)


class Rotation(Module):
    """Passes on `x (T, width)`, with the cosines and the sines `(T, 1, pairs)` of its positions."""

    def __init__(self, angles: np.ndarray) -> None:
        super().__init__()
        self.angles = angles

    def build(self, x: Tensor, start: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        positions = ops.cast(positions_from(start, x.shape[0]), popxl.float32)
        turned = positions.reshape((-1, 1, 1)) * popxl.constant(self.angles)
        return x, ops.cos(turned), ops.sin(turned)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x`, of shape `(T, heads, 2 * pairs)`, turned by a `Rotation`."""
    first, second = ops.split(x, 2, axis=2)
    return ops.concat([first * cos - second * sin, second * cos + first * sin], axis=2)
