"""The float weights of a model in Hugging Face's layout."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from abele._files import read_json
from abele._tensor_file import TensorFile
from abele.errors import AbeleError
from abele.models.architecture import Architecture
from abele.models.network import Network
from abele.quantization.saved import MANIFEST

# Small enough that a block and the temporaries of quantising it stay in the processor's cache.
_BLOCK_VALUES = 2**18
# Some checkpoints hold a second copy of a tied head, or tables that the configuration implies.
_REDUNDANT = ("lm_head.weight", ".inv_freq", ".attn.bias", ".attn.masked_bias")


class Checkpoint:
    """The safetensors files of a folder, which have been checked to hold the weights of `architecture`."""

    def __init__(self, folder: Path, architecture: Architecture) -> None:
        self.folder, self.architecture = folder, architecture
        unused = {name: file for file in map(TensorFile, _weight_files(folder)) for name in file.names}
        self._places: dict[str, tuple[TensorFile, str]] = {}
        for origin in architecture.weights.values():
            for piece, shape in origin.pieces.items():
                # A model that was saved without its head lacks the first part of each name.
                name = piece if piece in unused else piece.partition(".")[2]
                if name not in unused:
                    raise AbeleError(f"The weights in {folder} lack the tensor {piece}.")
                found, wanted = unused[name].spec(name), shape[::-1] if origin.transposed else shape
                if found.shape != wanted or found.dtype.kind in "iu":
                    raise AbeleError(
                        f"{name} in {folder} is {found}, where config.json needs floats {wanted}."
                    )
                self._places[piece] = unused.pop(name), name
        for name in unused:
            if not name.endswith(_REDUNDANT):
                raise AbeleError(f"The weights in {folder} have {name}, which config.json does not use.")

    def network(self) -> Network:
        """The unquantised model."""
        return Network(self.architecture, self.architecture.float_formats(), self.array)

    def blocks(self, name: str) -> Iterator[np.ndarray]:
        """One of the model's weights in float32, some rows at a time."""
        origin = self.architecture.weights[name]
        for piece, (rows, *rest) in origin.pieces.items():
            file, stored = self._places[piece]
            if origin.transposed:
                yield np.ascontiguousarray(file.read(stored).T, np.float32)
                continue
            step = max(1, _BLOCK_VALUES // math.prod(rest))
            for start in range(0, rows, step):
                yield file.read(stored, slice(start, start + step)).astype(np.float32)

    def array(self, name: str) -> np.ndarray:
        """A whole weight, by its name or that of its float32 variable."""
        return np.concatenate(
            list(self.blocks(name if name in self.architecture.weights else name.removesuffix(".weight")))
        )


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise AbeleError(
            f"{folder} has no {single.name}, nor the {MANIFEST} of a quantised model. Only safetensors "
            "weights are read; pickled ones, such as pytorch_model.bin, can run code and are never opened."
        )
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) and "/" not in s for s in shards.values()):
        raise AbeleError(f"The weight_map of {index} must map each tensor to a file in the same folder.")
    return [folder / shard for shard in sorted(set(shards.values()))]
