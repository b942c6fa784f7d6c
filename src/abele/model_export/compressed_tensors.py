"""Linear layers in compressed-tensors' pack-quantized layout: W4A16, or else W8A16."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from abele._tensor_file import ArraySpec
from abele.model_export.merging import Merged, regrouped
from abele.weights.formats import Format, Quantized
from abele.weights.spec import WeightSpec

# vLLM's kernels take groups of 32, 64 and 128.
_LARGEST_GROUP, _ROUNDED_GROUP = 128, 32


def _has_integer_levels(stored_as: Format) -> bool:
    """Whether its weights are signed bytes times a scale."""
    if not isinstance(stored_as, Quantized):
        return False
    return stored_as.offsets == "none" or (stored_as.offsets == "zero_point" and stored_as.bits < 8)


@dataclass(frozen=True)
class Scheme:
    """One for the whole model, since vLLM fuses neighbouring layers."""

    bits: int
    group_size: int
    has_zero_points: bool

    @classmethod
    def holding(cls, matrices: Iterable[tuple[Format, int]]) -> Self:
        """The smallest with the same values as all these formats, each with its number of columns.

        Those that none can hold, such as floats, are to be rounded to 8 bits.
        """
        bits, size, has_zero_points = 4, _LARGEST_GROUP, False
        for stored_as, columns in matrices:
            if isinstance(stored_as, Quantized) and _has_integer_levels(stored_as):
                is_asymmetric = stored_as.offsets == "zero_point"
                levels = stored_as.levels - 8 * is_asymmetric
                bits = bits if -8 <= levels.min() <= levels.max() < 8 else 8
                size, has_zero_points = (
                    math.gcd(size, stored_as.group_size, columns),
                    has_zero_points or is_asymmetric,
                )
            else:
                bits, size = 8, math.gcd(size, _ROUNDED_GROUP, columns)
        return cls(bits, size, has_zero_points and bits == 4)

    def __str__(self) -> str:
        return f"W{self.bits}A16"

    def settings(self, ignored: list[str]) -> dict[str, Any]:
        """The quantization_config of a model whose other linear layers are `ignored`."""
        weights = {
            "type": "int",
            "num_bits": self.bits,
            "strategy": "group",
            "group_size": self.group_size,
            "symmetric": not self.has_zero_points,
            "dynamic": False,
        }
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {
                "group_0": {"targets": ["Linear"], "weights": weights, "format": "pack-quantized"}
            },
            "ignore": ignored,
        }

    def arrays(self, rows: int, columns: int, dtype: np.dtype) -> dict[str, ArraySpec]:
        words, groups = np.dtype(np.int32), columns // self.group_size
        arrays = {
            "weight_packed": ArraySpec((rows, -(-columns * self.bits // 32)), words),
            "weight_scale": ArraySpec((rows, groups), dtype),
            "weight_shape": ArraySpec((2,), np.dtype(np.int64)),
        }
        return (
            arrays | {"weight_zero_point": ArraySpec((-(-rows // 8), groups), words)}
            if self.has_zero_points
            else arrays
        )

    def encoded(
        self, merged: Merged, spec: WeightSpec, start: int, stop: int
    ) -> Iterator[tuple[str, np.ndarray]]:
        """The `arrays` of the module that has these rows of a matrix."""
        stored_as, columns, middle = merged.format_of(spec, start, stop), spec.shape[1], 2 ** (self.bits - 1)
        if isinstance(stored_as, Quantized) and _has_integer_levels(stored_as):
            codes = merged.codes(spec, start, stop)
            scales = stored_as.scales_and_offsets(codes)[0]
            zeros = (
                np.zeros(scales.shape, np.int16) if codes.offsets is None else codes.offsets.astype(np.int16)
            )
            scales, zeros = (
                regrouped(x, stored_as.group_size, self.group_size, columns) for x in (scales, zeros)
            )
            levels = stored_as.levels.astype(np.int16)[codes.codes]
            if self.has_zero_points and stored_as.offsets == "zero_point":
                numbers = levels
            else:
                numbers, zeros = (
                    levels - zeros.repeat(self.group_size, axis=1) + middle,
                    np.full_like(zeros, middle),
                )
        else:
            groups = merged.floats(spec, start, stop).reshape(stop - start, -1, self.group_size)
            scales = np.abs(groups).max(axis=2) / (middle - 1)
            numbers = (
                np.rint(groups / np.where(scales, scales, 1)[..., None]).reshape(len(groups), -1) + middle
            )
        yield "weight_packed", self._words(numbers)
        yield "weight_scale", scales
        yield "weight_shape", np.array(numbers.shape)
        if self.has_zero_points:
            yield "weight_zero_point", self._words(zeros.T).T

    def _words(self, numbers: np.ndarray) -> np.ndarray:
        stream = np.pad(numbers.astype(np.uint8), ((0, 0), (0, -numbers.shape[1] % (32 // self.bits))))
        return np.ascontiguousarray(stream if self.bits == 8 else stream[:, ::2] | stream[:, 1::2] << 4).view(
            "<i4"
        )
