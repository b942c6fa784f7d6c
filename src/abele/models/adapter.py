"""Low-rank adapters in PEFT's format: a folder with a configuration, and two factors for each module."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from abele._tensor_file import TensorFile, tensor_bytes
from abele.errors import AbeleError
from abele.models.adapter_config import AdapterConfig
from abele.models.architecture import Architecture
from abele.models.low_rank import LowRank
from abele.models.network import Network

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"


class AdapterFolder:
    """An adapter whose settings have been checked."""

    def __init__(self, folder: Path) -> None:
        if not (folder / CONFIG).exists():
            raise AbeleError(f"{folder} is not the folder of an adapter: it has no {CONFIG}.")
        self._config = AdapterConfig(folder / CONFIG)
        if not (folder / WEIGHTS).exists():
            raise AbeleError(
                f"{folder} has no {WEIGHTS}. Only safetensors weights are read; "
                "pickled ones, such as adapter_model.bin, can run code and are never opened."
            )
        self._file = TensorFile(folder / WEIGHTS)

    def added_to(self, network: Network) -> Network:
        """`network` with this adapter. Zeros stand for the pieces and the ranks that only others have."""
        architecture, factors = network.architecture, self._factors(network.architecture)
        low_ranks = {}
        for role, origin in architecture.projections().items():
            modules = (m for layer in range(architecture.layers) for m in _modules(architecture, layer, role))
            if rank := max((len(factors[m][0]) for m in modules if m in factors), default=0):
                low_ranks[role] = LowRank.of(origin, rank)
        stacks = zeros(architecture, low_ranks)
        for module, a, b in _by_module(architecture, low_ranks, stacks):
            if module in factors:
                rank = len(factors[module][0])
                a[:rank], b[:, :rank] = factors[module]
        added = {f"layers.{i}.{name}": x for name, stack in stacks.items() for i, x in enumerate(stack)}
        return replace(
            network,
            low_ranks=low_ranks,
            array=lambda name: added[name] if name in added else network.array(name),
        )

    def _factors(self, architecture: Architecture) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """A, and B with the scale in it, for each adapted module."""
        config, factors = self._config, {}
        for layer in range(architecture.layers):
            for origin in architecture.projections(layer).values():
                for piece, (outputs, inputs) in origin.pieces.items():
                    if config.targets(module := piece.removesuffix(".weight"), layer):
                        rank = config.rank(module)
                        a, b = map(self._read, _tensor_names(module), ((rank, inputs), (outputs, rank)))
                        factors[module] = a, b * config.scale(module)
        if unused := self._file.names - {name for module in factors for name in _tensor_names(module)}:
            raise AbeleError(
                f"{self._file.path} has {min(unused)}, which is not a factor of a projection that {CONFIG} "
                "names in this model's layers. Only those can be adapted."
            )
        if not factors:
            raise AbeleError(f"{self._file.path} adapts none of this model's projections.")
        self._file.verify()
        return factors

    def _read(self, name: str, shape: tuple[int, int]) -> np.ndarray:
        path = self._file.path
        if name not in self._file.names:
            raise AbeleError(f"{path} lacks the tensor {name}. Is it an adapter for this model?")
        found = self._file.spec(name)
        if found.shape != shape or found.dtype.kind in "iu":
            raise AbeleError(
                f"{name} in {path} is {found}, where this model and {CONFIG} need floats {shape}."
            )
        factor = self._file.read(name).astype(np.float32)
        if not np.isfinite(factor).all():
            raise AbeleError(f"{name} in {path} holds NaN or infinity.")
        return factor


def zeros(architecture: Architecture, low_ranks: Mapping[str, LowRank]) -> dict[str, np.ndarray]:
    """The variables of an adapter, such as "qkv.lora_a", each stacked over the layers."""
    return {
        f"{role}.{part}": np.zeros((architecture.layers, *shape), dtype)
        for role, low_rank in low_ranks.items()
        for part, (shape, dtype) in low_rank.parts().items()
    }


def adapter_files(
    architecture: Architecture, low_ranks: Mapping[str, LowRank], stacks: Mapping[str, np.ndarray], model: str
) -> dict[str, bytes]:
    """The files of the adapter whose variables are `stacks`. All of `low_ranks` have one rank and scale."""
    tensors: dict[str, np.ndarray] = {}
    for module, *factors in _by_module(architecture, low_ranks, stacks):
        tensors |= dict(zip(_tensor_names(module), factors, strict=True))
    role, low_rank = next(iter(low_ranks.items()))
    alpha = low_rank.scale * low_rank.rank
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "r": low_rank.rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted({m.split(".")[-1] for r in low_ranks for m in _modules(architecture, 0, r)}),
        "fan_in_fan_out": architecture.projections()[role].transposed,
        "inference_mode": True,
    }
    return {
        WEIGHTS: tensor_bytes(tensors, {"format": "pt"}),
        CONFIG: (json.dumps(config, indent=2) + "\n").encode(),
    }


def _by_module(
    architecture: Architecture, low_ranks: Mapping[str, LowRank], stacks: Mapping[str, np.ndarray]
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each module's name in transformers, with its A and B as views of `stacks`."""
    for layer in range(architecture.layers):
        for role, low_rank in low_ranks.items():
            factors = low_rank.factors(*(stacks[f"{role}.{part}"][layer] for part in low_rank.parts()))
            for module, (a, b) in zip(_modules(architecture, layer, role), factors, strict=True):
                yield module, a, b


def _modules(architecture: Architecture, layer: int, role: str) -> list[str]:
    return [piece.removesuffix(".weight") for piece in architecture.projections(layer)[role].pieces]


def _tensor_names(module: str) -> list[str]:
    return [f"base_model.model.{module}.lora_{factor}.weight" for factor in "AB"]
