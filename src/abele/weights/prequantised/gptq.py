"""GPTQ, as AutoGPTQ and GPTQModel save it: codes packed along the inputs, and a group for each input."""

import numpy as np

from abele.config import Config
from abele.weights.formats import Codes, Packed
from abele.weights.prequantised.scheme import Module, Plan, Scheme, unpacked, words_for
from abele.weights.safetensors import TensorFolder


class Gptq(Scheme):
    MARK, OTHERS = "qweight", ("qzeros", "scales", "g_idx")

    def __init__(self, tensors: TensorFolder, settings: Config) -> None:
        super().__init__(tensors)
        settings.refuse("is_marlin_format", "rotation", "adapter")
        settings.one_of("pack_dtype", "int32")
        key = "checkpoint_format" if "checkpoint_format" in settings else "format"
        # The first version stores each zero point less one.
        self._zero_shift = int(settings.one_of(key, "gptq", "gptq_v2") == "gptq")
        self._bits, self._group_size = (
            settings.one_of("bits", 4, 2, 3, 8),
            settings.values.get("group_size", 128),
        )
        self._group_size = -1 if self._group_size == -1 else settings.get("group_size", int, 128)
        # Some modules then have other bits or groups, which their shapes tell.
        self._is_mixed = bool(settings.values.get("dynamic"))

    def plan(self, module: Module) -> Plan:
        bits, size = self._bits, module.columns if self._group_size == -1 else self._group_size
        if self._is_mixed:
            bits = 32 * self.shape(module, "qweight", "iu", None, module.rows)[0] // module.columns
            found = self.shape(module, "scales", "f", None, module.rows)[0]
            size = size if found == -(-module.columns // size) else max(1, module.columns // found)
        groups = -(-module.columns // size)
        self.shape(module, "qweight", "iu", words_for(module.columns, bits), module.rows)
        self.shape(module, "qzeros", "iu", groups, words_for(module.rows, bits))
        self.shape(module, "scales", "f", groups, module.rows)
        return Plan(
            self.packed(module, bits, size, "zero_point", "scales"), self.column_order(module, "g_idx", size)
        )

    def codes(self, module: Module, stored_as: Packed) -> Codes:
        bits = stored_as.bits
        zeros = (
            unpacked(self.read(module, "qzeros"), bits, module.rows) + np.uint8(self._zero_shift)
        ) & 2**bits - 1
        return Codes(
            unpacked(self.read(module, "qweight").T, bits, module.columns),
            self.read(module, "scales").T,
            zeros.T,
        )
