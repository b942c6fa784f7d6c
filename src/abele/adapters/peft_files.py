"""Adapters in PEFT's format: a folder with a configuration, and two factors for each module."""

import json
import re
from pathlib import Path

import numpy as np

from abele._tensor_file import TensorFile, tensor_bytes
from abele.adapters.base_model import best_sketch, check_base, default_base
from abele.adapters.lora import Adapter, Lora
from abele.adapters.peft_config import AdapterConfig
from abele.adapters.sketch import Sketch
from abele.architectures.architecture import Architecture
from abele.checkpoints.checkpoint import Checkpoint
from abele.checkpoints.names import ADAPTER_CONFIG, split_revision
from abele.errors import AbeleError
from abele.weights.spec import Kind, Piece, WeightSpec

CONFIG = ADAPTER_CONFIG
WEIGHTS = "adapter_model.safetensors"
_SKETCH, _PREFIX = "abele_base_sketch", "base_model.model."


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
        architecture, terms, used = model.architecture, {}, set()
        arrays: dict[str, np.ndarray] = {}
        for spec in (spec for spec in architecture.weights.values() if spec.kind is Kind.PROJECTION):
            modules = [self._module(architecture, piece) for piece in spec.pieces]
            found = [self._factors(spec, *pair) for pair in zip(spec.pieces, modules, strict=True)]
            if rank := max((len(factors[0]) for factors in found if factors), default=0):
                terms[spec.name] = lora = Lora.of(spec, rank)
                zeros = {f"{spec.name}.{part}": np.zeros(*array) for part, array in lora.parts().items()}
                for module, factors, (a, b) in zip(
                    modules, found, lora.factors(*zeros.values()), strict=True
                ):
                    if factors:
                        a[: len(factors[0])], b[:, : len(factors[0])] = factors
                        used |= {*_tensor_names(module)}
                arrays |= zeros
        # PEFT adapts a vision tower too, which text never passes through.
        used |= {name for name in self._file.names if architecture.is_redundant(name.removeprefix(_PREFIX))}
        if unused := self._file.names - used:
            raise AbeleError(
                f"{self._file.path} has {min(unused)}, which is not a factor of a projection that {CONFIG} "
                "names in this model's layers. Only those can be adapted."
            )
        if not terms:
            raise AbeleError(f"{self._file.path} adapts none of this model's projections.")
        self._file.verify()
        if self._config.base:
            check_base(self.folder, self._config.base, self._config.revision, self._sketch(), model)
        return Adapter(terms, arrays)

    def _sketch(self) -> Sketch | None:
        try:
            return Sketch.from_json(self._file.metadata[_SKETCH]) if _SKETCH in self._file.metadata else None
        except ValueError as error:
            raise AbeleError(f"{_SKETCH} in {self._file.path} is damaged: {error}.") from error

    def _module(self, architecture: Architecture, piece: Piece) -> str:
        """The name that this adapter has for the module that holds a piece."""
        names = architecture.module_names(piece)
        return next((name for name in names if _tensor_names(name)[0] in self._file.names), names[0])

    def _factors(self, spec: WeightSpec, piece: Piece, module: str) -> tuple[np.ndarray, np.ndarray] | None:
        """A, and B with the scale in it, if the module is adapted."""
        assert spec.layer is not None
        if not self._config.targets(module, spec.layer):
            return None
        rank, (outputs, inputs) = self._config.rank(module), piece.shape
        a, b = map(self._read, _tensor_names(module), ((rank, inputs), (outputs, rank)))
        return a, b * self._config.scale(module)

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
    architecture = model.architecture
    tensors: dict[str, np.ndarray] = {}
    for name in adapter.terms:
        for piece, factors in zip(architecture.weights[name].pieces, adapter.factors(name), strict=True):
            tensors |= dict(zip(_tensor_names(architecture.module_names(piece)[0]), factors, strict=True))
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
        WEIGHTS: tensor_bytes(tensors, {"format": "pt", _SKETCH: best_sketch(model).to_json()}),
        CONFIG: (json.dumps(config, indent=2) + "\n").encode(),
    }


def _targets(architecture: Architecture, adapter: Adapter) -> list[str] | str:
    pieces = [piece for name in adapter.terms for piece in architecture.weights[name].pieces]
    ends = sorted({piece.module.rpartition(".")[2] for piece in pieces})
    outer = architecture.module_names(pieces[0])[0].removesuffix(pieces[0].module.partition(".")[2])
    # Within a larger model, other parts have modules of the same names.
    return ends if outer.count(".") == 1 else rf"{re.escape(outer)}.*\.({'|'.join(ends)})"


def _tensor_names(module: str) -> list[str]:
    return [f"{_PREFIX}{module}.lora_{factor}.weight" for factor in "AB"]
