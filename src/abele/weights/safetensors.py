"""The weights of a model in Hugging Face's layout."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from abele._files import read_json
from abele._tensor_file import TensorFile, aligned_empty
from abele.errors import AbeleError
from abele.weights.formats import Float32
from abele.weights.matrix import Band, Layout
from abele.weights.source import WeightSource
from abele.weights.spec import Described, Piece, WeightSpec

_COMPARED_ROWS = 256


class TensorFolder:
    """The tensors in the safetensors files of a folder, whole or sharded."""

    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.files: dict[str, TensorFile] = {}
        for file in map(TensorFile, _weight_files(folder)):
            if repeated := file.names & self.files.keys():
                name = min(repeated)
                raise AbeleError(f"Both {self.files[name].path} and {file.path} hold the tensor {name}.")
            self.files |= dict.fromkeys(file.names, file)

    def find(self, model: Described, name: str) -> str | None:
        """The name that these files have for a tensor of `model`."""
        return next((spelling for spelling in model.spellings(name) if spelling in self.files), None)

    def are_equal(self, first: str, second: str) -> bool:
        """Whether two matrices have the same values."""
        shape, other = (self.files[name].spec(name).shape for name in (first, second))
        if shape != other or len(shape) != 2:
            return False
        for start in range(0, shape[0], _COMPARED_ROWS):
            rows = slice(start, start + _COMPARED_ROWS)
            ours, theirs = (self.files[n].read(n, rows).astype(np.float32) for n in (first, second))
            if not np.array_equal(ours, theirs):
                return False
        return True


class FloatWeights(WeightSource):
    """Float tensors, which are checked to be the weights of `model` and nothing else."""

    is_quantised = False

    def __init__(self, tensors: TensorFolder, model: Described) -> None:
        self._tensors, self._model = tensors, model
        self._pieces = {name: self._locate(spec) for name, spec in model.weights.items()}
        require_used(tensors, model)

    def layout(self, spec: WeightSpec) -> Layout:
        return Layout.whole(Float32(), spec.shape)

    def bands(self, spec: WeightSpec) -> list[Band]:
        return [Band.encode(Float32(), self.floats(spec))]

    def vector(self, spec: WeightSpec) -> np.ndarray:
        pieces = self._pieces[spec.name]
        return np.concatenate([self._tensors.files[name].read(name) for name, _ in pieces], dtype=np.float32)

    def float_type(self, spec: WeightSpec) -> np.dtype:
        first, *others = {self._tensors.files[name].spec(name).dtype for name, _ in self._pieces[spec.name]}
        return first if first.itemsize == 2 and not others else np.dtype(np.float32)

    def matrix_as(self, spec: WeightSpec, dtype: np.dtype) -> np.ndarray:
        (name, _), *others = self._pieces[spec.name]
        file = self._tensors.files[name]
        if others or spec.transposed or file.spec(name).dtype != dtype:
            return self._rows(spec, 0, spec.shape[0], dtype)
        return file.read_rows(name, slice(None))

    def rows(self, spec: WeightSpec, start: int, stop: int) -> np.ndarray:
        return self._rows(spec, start, stop, np.dtype(np.float32))

    def blocks(self, spec: WeightSpec, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        if not spec.transposed:
            return super().blocks(spec, start, stop)
        # Any row of a transposed matrix takes reading all of it.
        return iter([self.rows(spec, start, spec.shape[0] if stop is None else stop)])

    def _rows(self, spec: WeightSpec, start: int, stop: int, dtype: np.dtype) -> np.ndarray:
        result = aligned_empty((stop - start, spec.shape[1]), dtype)
        first = 0
        for piece in self._pieces[spec.name]:
            low, high, file = (
                max(start, first),
                min(stop, first + piece.rows),
                self._tensors.files[piece.name],
            )
            if low < high:
                own = slice(low - first, high - first)
                rows = file.read(piece.name).T[own] if spec.transposed else file.read_rows(piece.name, own)
                result[low - start : high - start] = rows
            first += piece.rows
        return result

    def _locate(self, spec: WeightSpec) -> Sequence[Piece]:
        """The pieces of a weight, under the names that they are stored by."""
        tensors, model = self._tensors, self._model
        form = next(
            (f for f in (spec.pieces, *spec.alternatives) if tensors.find(model, f[0].name)), spec.pieces
        )
        return [located(tensors, model, piece, spec.transposed) for piece in form]


def located(tensors: TensorFolder, model: Described, piece: Piece, transposed: bool) -> Piece:
    """A piece that is stored as floats, under the name that it is stored by."""
    if (name := tensors.find(model, piece.name)) is None:
        raise AbeleError(f"The weights in {tensors.path} lack the tensor {piece.name}.")
    found, wanted = tensors.files[name].spec(name), piece.shape[:: -1 if transposed else 1]
    if found.shape != wanted or found.dtype.kind in "iu":
        raise AbeleError(f"{name} in {tensors.path} is {found}, where config.json needs floats {wanted}.")
    return Piece(name, piece.shape)


def require_used(tensors: TensorFolder, model: Described, others: Collection[str] = ()) -> None:
    """Require that every tensor is a piece of a weight, is known to be redundant, or is among `others`."""
    forms = (form for spec in model.weights.values() for form in (spec.pieces, *spec.alternatives))
    used = {tensors.find(model, piece.name) for form in forms for piece in form}
    for name in tensors.files:
        if name not in used and name not in others and not model.is_redundant(name):
            raise AbeleError(f"The weights in {tensors.path} have {name}, which config.json does not use.")


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise AbeleError(
            f"{folder} has no {single.name}, nor the abele.json of a quantised model. Only safetensors "
            "weights are read; pickled ones, such as pytorch_model.bin, can run code and are never opened."
        )
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) and "/" not in s for s in shards.values()):
        raise AbeleError(f"The weight_map of {index} must map each tensor to a file in the same folder.")
    return [folder / shard for shard in sorted(set(shards.values()))]
