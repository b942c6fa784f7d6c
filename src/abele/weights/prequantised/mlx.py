"""MLX's affine quantisation: codes packed along the inputs, with a scale and a bias for each group."""

from abele.config import Config
from abele.weights.formats import Codes, Packed
from abele.weights.prequantised.scheme import Module, Plan, Scheme, unpacked, words_for
from abele.weights.safetensors import TensorFolder
from abele.weights.spec import WeightSpec


class Mlx(Scheme):
    MARK, OTHERS = "scales", ("weight", "biases")

    def __init__(self, tensors: TensorFolder, settings: Config) -> None:
        super().__init__(tensors)
        self._settings = settings

    def plan(self, module: Module) -> Plan:
        settings = self._settings
        if isinstance(settings.values.get(module.name), dict):
            settings = settings.section(module.name)
        settings.one_of("mode", "affine")
        bits, size = settings.get("bits", int, 4), settings.get("group_size", int, 64)
        self.shape(module, "weight", "iu", module.rows, words_for(module.columns, bits))
        for part in ("scales", "biases"):
            self.shape(module, part, "f", module.rows, -(-module.columns // size))
        return Plan(self.packed(module, bits, size, "added", "scales"))

    def codes(self, module: Module, stored_as: Packed) -> Codes:
        codes = unpacked(self.read(module, "weight"), stored_as.bits, module.columns)
        return Codes(codes, self.read(module, "scales"), self.read(module, "biases"))


def stacked_experts(spec: WeightSpec, tensors: TensorFolder) -> list[Module]:
    """The modules of a matrix of experts, if it is stored in MLX's way, with a tensor for each projection."""
    assert spec.split
    parts = ("down",) if spec.split.axis else ("gate", "up")
    rows, columns = spec.shape[0] // spec.experts // len(parts), spec.shape[1]
    for block in ("mlp", "block_sparse_moe"):
        names = [f"model.layers.{spec.layer}.{block}.switch_mlp.{part}_proj" for part in parts]
        if f"{names[0]}.scales" in tensors.files:
            return [
                Module(name, rows, columns, spec.experts, n) for n in range(spec.experts) for name in names
            ]
    return []
