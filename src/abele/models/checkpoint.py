"""The float weights of a model in Hugging Face's layout."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from abele._files import read_json
from abele._tensor_file import TensorFile
from abele.errors import AbeleError
from abele.models.architecture import Origin

# Small enough that a block and the temporaries of quantising it stay in the processor's cache.
_BLOCK_VALUES = 2**18
# Some checkpoints hold a second copy of a tied head, or tables that the configuration implies.
_REDUNDANT = ("lm_head.weight", ".inv_freq")


class Checkpoint:
    """The safetensors files of a folder, which have been checked to hold `origins`."""

    def __init__(self, folder: Path, origins: dict[str, Origin]) -> None:
        self._origins = origins
        files = [TensorFile(path) for path in _weight_files(folder)]
        self._file_of = {name: file for file in files for name in file.names}
        for origin in origins.values():
            for name, shape in origin.pieces.items():
                if name not in self._file_of:
                    raise AbeleError(f"The weights in {folder} lack the tensor {name}.")
                found = self._file_of[name].spec(name)
                if found.shape != shape or found.dtype.kind in "iu":
                    raise AbeleError(
                        f"{name} in {folder} is {found}, where config.json needs floats {shape}."
                    )

        used = {name for origin in origins.values() for name in origin.pieces}
        for name in self._file_of.keys() - used:
            if not name.endswith(_REDUNDANT):
                raise AbeleError(f"The weights in {folder} have {name}, which config.json does not use.")

    def blocks(self, name: str) -> Iterator[np.ndarray]:
        """One of the model's weights in float32, some rows at a time."""
        for piece, (rows, *rest) in self._origins[name].pieces.items():
            step = max(1, _BLOCK_VALUES // math.prod(rest))
            for start in range(0, rows, step):
                yield self._file_of[piece].read(piece, slice(start, start + step)).astype(np.float32)

    def array(self, name: str) -> np.ndarray:
        """A variable of the unquantised model."""
        return np.concatenate(
            list(self.blocks(name if name in self._origins else name.removesuffix(".weight")))
        )


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise AbeleError(
            f"{folder} has no {single.name}. Only safetensors weights are read; "
            "pickled ones, such as pytorch_model.bin, can run code and are never opened."
        )
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) and "/" not in s for s in shards.values()):
        raise AbeleError(f"The weight_map of {index} must map each tensor to a file in the same folder.")
    return [folder / shard for shard in sorted(set(shards.values()))]
