"""Adapters in PEFT's format: a folder with a configuration, and two factors for each module."""

import json
from pathlib import Path

import numpy as np

from abele._tensor_file import TensorFile, tensor_bytes
from abele.adapters.base_model import SKETCH, WEIGHTS, check_base, default_base, sketch_of
from abele.adapters.lora import Adapter, Lora
from abele.adapters.peft_config import AdapterConfig
from abele.architectures.architecture import Architecture
from abele.checkpoints.checkpoint import Checkpoint
from abele.checkpoints.names import ADAPTER_CONFIG, split_revision
from abele.errors import AbeleError
from abele.weights.spec import Kind, Piece, WeightSpec

CONFIG = ADAPTER_CONFIG


class AdapterFolder:
    """An adapter whose settings have been checked."""

    def __init__(self, folder: Path) -> None:
        if not (folder / CONFIG).exists():
            raise AbeleError(f"{folder} is not the folder of an adapter: it has no {CONFIG}.")
        self.folder, self._config = folder, AdapterConfig(folder / CONFIG)
        if not (folder / WEIGHTS).exists():
            raise AbeleError(
                f"{folder} has no {WEIGHTS}. Only safetensors weights are read; "
                "pickled ones, such as adapter_model.bin, can run code and are never opened."
            )
        self._file = TensorFile(folder / WEIGHTS)

    def base(self) -> str:
        """The name of the model that it was made for."""
        return default_base(self.folder, self._config.base, self._config.revision)

    def adapter_for(self, model: Checkpoint) -> Adapter:
        """Its terms, if it was made for `model`. Zeros fill in for pieces with a lower rank, or none."""
        terms, arrays, used = {}, {}, set()
        for spec in model.architecture.weights.values():
            found = (
                [self._factors(spec, piece) for piece in spec.pieces] if spec.kind is Kind.PROJECTION else []
            )
            if rank := max((len(factors[0]) for factors in found if factors), default=0):
                terms[spec.name] = lora = Lora.of(spec, rank)
                zeros = {f"{spec.name}.{part}": np.zeros(*array) for part, array in lora.parts().items()}
                for piece, factors, (a, b) in zip(
                    spec.pieces, found, lora.factors(*zeros.values()), strict=True
                ):
                    if factors:
                        a[: len(factors[0])], b[:, : len(factors[0])] = factors
                        used |= {*_tensor_names(piece)}
                arrays |= zeros
        if unused := self._file.names - used:
            raise AbeleError(
                f"{self._file.path} has {min(unused)}, which is not a factor of a projection that {CONFIG} "
                "names in this model's layers. Only those can be adapted."
            )
        if not terms:
            raise AbeleError(f"{self._file.path} adapts none of this model's projections.")
        self._file.verify()
        check_base(self.folder, self._config.base, self._file.metadata.get(SKETCH), model)
        return Adapter(terms, arrays)

    def _factors(self, spec: WeightSpec, piece: Piece) -> tuple[np.ndarray, np.ndarray] | None:
        """A, and B with the scale in it, if the module is adapted."""
        assert spec.layer is not None
        if not self._config.targets(piece.module, spec.layer):
            return None
        rank, (outputs, inputs) = self._config.rank(piece.module), piece.shape
        a, b = map(self._read, _tensor_names(piece), ((rank, inputs), (outputs, rank)))
        return a, b * self._config.scale(piece.module)

    def _read(self, name: str, shape: tuple[int, int]) -> np.ndarray:
        path, base = self._file.path, self._config.base
        hint = f"It was made for {base}." if base else "Is it an adapter for this model?"
        if name not in self._file.names:
            raise AbeleError(f"{path} lacks the tensor {name}. {hint}")
        found = self._file.spec(name)
        if found.shape != shape or found.dtype.kind in "iu":
            raise AbeleError(
                f"{name} in {path} is {found}, where this model and {CONFIG} need floats {shape}. {hint}"
            )
        factor = self._file.read(name).astype(np.float32)
        if not np.isfinite(factor).all():
            raise AbeleError(f"{name} in {path} holds NaN or infinity.")
        return factor


def adapter_files(model: Checkpoint, adapter: Adapter) -> dict[str, bytes]:
    """The files of an adapter for `model`, whose terms all have one rank and scale."""
    architecture, tensors = model.architecture, {}
    for name in adapter.terms:
        for piece, factors in zip(architecture.weights[name].pieces, adapter.factors(name), strict=True):
            tensors |= dict(zip(_tensor_names(piece), factors, strict=True))
    name, lora = next(iter(adapter.terms.items()))
    alpha, (base, revision) = lora.scale * lora.rank, split_revision(model.name)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _targets(architecture, adapter),
        "fan_in_fan_out": architecture.weights[name].transposed,
        "inference_mode": True,
    }
    return {
        WEIGHTS: tensor_bytes(tensors, {"format": "pt", SKETCH: sketch_of(model)}),
        CONFIG: (json.dumps(config, indent=2) + "\n").encode(),
    }


def _targets(architecture: Architecture, adapter: Adapter) -> list[str]:
    pieces = (piece for name in adapter.terms for piece in architecture.weights[name].pieces)
    return sorted({piece.module.rpartition(".")[2] for piece in pieces})


def _tensor_names(piece: Piece) -> list[str]:
    return [f"base_model.model.{piece.module}.lora_{factor}.weight" for factor in "AB"]
