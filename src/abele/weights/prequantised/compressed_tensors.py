"""compressed-tensors, which vLLM runs, where only the weights are quantised: W4A16 and W8A16."""

import numpy as np

from abele.config import Config
from abele.errors import AbeleError
from abele.weights.formats import Codes, Packed
from abele.weights.prequantised.scheme import Module, Plan, Scheme, unpacked, words_for
from abele.weights.safetensors import TensorFolder

_LAYOUTS = ("pack-quantized", "int-quantized", "naive-quantized", "mixed-precision")


class CompressedTensors(Scheme):
    MARK = "weight_scale"
    OTHERS = ("weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx")

    def __init__(self, tensors: TensorFolder, settings: Config) -> None:
        super().__init__(tensors)
        settings.refuse("kv_cache_scheme", "transform_config")
        settings.section("sparsity_config").one_of("format", "dense")
        settings.one_of("format", *_LAYOUTS)
        groups = settings.section("config_groups")
        # The bits and group size of each group of modules. A module's shapes tell which it is in.
        self._schemes = []
        for group in map(groups.section, groups.values):
            group.refuse("input_activations", "output_activations")
            weights = group.section("weights")
            weights.one_of("type", "int")
            by_groups = weights.one_of("strategy", "group", "channel") == "group" and "group_size" in weights
            size = weights.get("group_size", int) if by_groups and weights.values["group_size"] != -1 else 0
            self._schemes.append((weights.one_of("num_bits", 8, 2, 3, 4, 5, 6), size))

    def plan(self, module: Module) -> Plan:
        _, groups = self.shape(module, "weight_scale", "f", module.rows, None)
        is_packed = self.has(module, "weight_packed")
        _, words = self.shape(
            module, *(("weight_packed", "iu") if is_packed else ("weight", "i")), module.rows, None
        )
        for bits, size in self._schemes:
            size = size or module.columns
            if (groups, words) == (
                -(-module.columns // size),
                words_for(module.columns, bits) if is_packed else module.columns,
            ):
                offsets = "zero_point" if self.has(module, "weight_zero_point") else "none"
                stored_as = self.packed(module, bits if is_packed else 8, size, offsets, "weight_scale")  # type: ignore[arg-type]
                return Plan(stored_as, self.column_order(module, "weight_g_idx", size))
        raise AbeleError(f"The shapes of {module.name} in {self.tensors.path} fit none of the config_groups.")

    def codes(self, module: Module, stored_as: Packed) -> Codes:
        bits, scales = stored_as.bits, self.read(module, "weight_scale")

        def unsigned(signed: np.ndarray) -> np.ndarray:
            return (signed.astype(np.int16) + 2 ** (bits - 1)).astype(np.uint8)

        if self.has(module, "weight_packed"):
            codes = unpacked(self.read(module, "weight_packed"), bits, module.columns)
        else:
            codes = unsigned(self.read(module, "weight"))
        if stored_as.offsets == "none":
            return Codes(codes, scales)
        zeros = self.read(module, "weight_zero_point")
        is_packed = zeros.itemsize > 1
        rows = words_for(module.rows, bits) if is_packed else module.rows
        self.shape(module, "weight_zero_point", "i", rows, scales.shape[1])
        return Codes(codes, scales, unpacked(zeros.T, bits, module.rows).T if is_packed else unsigned(zeros))
