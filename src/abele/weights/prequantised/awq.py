"""AWQ, as AutoAWQ saves it for its GEMM kernel: codes packed along the outputs, in a shuffled order."""

import numpy as np

from abele.config import Config
from abele.weights.formats import Codes, Packed
from abele.weights.prequantised.scheme import Module, Plan, Scheme, unpacked
from abele.weights.safetensors import TensorFolder

# The nibble of a word that holds each of its eight outputs.
_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


class Awq(Scheme):
    MARK, OTHERS = "qweight", ("qzeros", "scales")

    def __init__(self, tensors: TensorFolder, settings: Config) -> None:
        super().__init__(tensors)
        settings = settings.with_aliases({"w_bit": "bits", "q_group_size": "group_size"})
        settings.one_of("bits", 4)
        settings.one_of("zero_point", True)
        for key in ("version", "format"):
            settings.one_of(key, "gemm", "GEMM")
        self._group_size = (
            0 if settings.values.get("group_size") == -1 else settings.get("group_size", int, 128)
        )

    def plan(self, module: Module) -> Plan:
        size, words = self._group_size or module.columns, -(-module.rows // len(_NIBBLES))
        groups = -(-module.columns // size)
        self.shape(module, "qweight", "iu", module.columns, words)
        self.shape(module, "qzeros", "iu", groups, words)
        self.shape(module, "scales", "f", groups, module.rows)
        return Plan(self.packed(module, 4, size, "zero_point", "scales"))

    def codes(self, module: Module, stored_as: Packed) -> Codes:
        def by_output(part: str) -> np.ndarray:
            words = self.read(module, part)
            nibbles = unpacked(words, 4, words.shape[1] * len(_NIBBLES)).reshape(*words.shape, -1)
            return nibbles[..., _NIBBLES].reshape(len(words), -1).T[: module.rows]

        return Codes(by_output("qweight"), self.read(module, "scales").T, by_output("qzeros"))
