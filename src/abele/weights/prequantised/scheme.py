"""What the readers of the several tools' layouts share."""

import abc
import math
from typing import Literal, NamedTuple

import numpy as np

from abele.errors import AbeleError
from abele.weights.formats import Codes, Packed
from abele.weights.safetensors import TensorFolder

_WORD_BITS = 32


class Module(NamedTuple):
    """A linear layer or a table, by the name that the files have for it.

    If its tensors hold those of several `experts`, it is number `expert` on their first axis.
    """

    name: str
    rows: int
    columns: int
    experts: int = 0
    expert: int = 0


class Plan(NamedTuple):
    """The format that holds a module's codes, and the order that gathers its columns into their groups."""

    format: Packed
    column_order: np.ndarray | None = None


class Scheme(abc.ABC):
    """One tool's way of storing a quantised module, in tensors whose names end in `MARK` and `OTHERS`."""

    MARK: str
    OTHERS: tuple[str, ...]

    def __init__(self, tensors: TensorFolder) -> None:
        self.tensors = tensors

    @abc.abstractmethod
    def plan(self, module: Module) -> Plan:
        """Found from the shapes and the small tensors, which are checked."""

    @abc.abstractmethod
    def codes(self, module: Module, stored_as: Packed) -> Codes:
        """With the columns in the module's own order."""

    def has(self, module: Module, part: str) -> bool:
        return f"{module.name}.{part}" in self.tensors.files

    def shape(self, module: Module, part: str, kinds: str, *wanted: int | None) -> tuple[int, ...]:
        """That of a tensor, which must be of one of NumPy's `kinds` and have the `wanted` extents."""
        name = f"{module.name}.{part}"
        if name not in self.tensors.files:
            raise AbeleError(f"The weights in {self.tensors.path} lack the tensor {name}.")
        found, wanted = (
            self.tensors.files[name].spec(name),
            (module.experts, *wanted) if module.experts else wanted,
        )
        fits = len(found.shape) == len(wanted) and all(
            w in (None, f) for w, f in zip(wanted, found.shape, strict=True)
        )
        # NumPy takes bfloat16 for an opaque type.
        if not fits or 0 in found.shape or found.dtype.kind.replace("V", "f") not in kinds:
            extents = ", ".join("any" if extent is None else str(extent) for extent in wanted)
            needed = "floats" if kinds == "f" else "integers"
            raise AbeleError(
                f"{name} in {self.tensors.path} is {found}, where config.json needs {needed} ({extents})."
            )
        return found.shape

    def read(self, module: Module, part: str) -> np.ndarray:
        name = f"{module.name}.{part}"
        file = self.tensors.files[name]
        return (
            file.read(name, slice(module.expert, module.expert + 1))[0] if module.experts else file.read(name)
        )

    def packed(
        self,
        module: Module,
        bits: int,
        group_size: int,
        offsets: Literal["none", "added", "zero_point"],
        scales: str,
    ) -> Packed:
        """The format for these codes, with floats like those of the tensor `scales`."""
        name = f"{module.name}.{scales}"
        dtype = self.tensors.files[name].spec(name).dtype
        try:
            return Packed(bits, 0 if group_size >= module.columns else group_size, None, offsets, dtype.name)  # type: ignore[arg-type]
        except ValueError as error:
            raise AbeleError(f"{module.name} in {self.tensors.path} cannot be run: {error}") from error

    def column_order(self, module: Module, part: str, group_size: int) -> np.ndarray | None:
        """From a tensor that gives the group of each column, if there is one and the groups are scattered."""
        if not self.has(module, part):
            return None
        self.shape(module, part, "i", module.columns)
        groups, plain = self.read(module, part), np.arange(module.columns) // group_size
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], plain):
            raise AbeleError(
                f"{module.name}.{part} in {self.tensors.path} does not make groups of {group_size}."
            )
        return None if np.array_equal(groups, plain) else order


def words_for(count: int, bits: int) -> int:
    """How many 32-bit words hold `count` numbers."""
    return -(-count * bits // _WORD_BITS)


def unpacked(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` numbers in each row of `words`, which is a stream of bits with the lowest first."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    together = math.lcm(bits, 8) // 8
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % together))).reshape(len(stream), -1, together)
    numbers = np.empty((*stream.shape[:2], 8 * together // bits), np.uint8)
    for index in range(numbers.shape[2]):
        byte, shift = divmod(index * bits, 8)
        numbers[..., index] = stream[..., byte] >> shift
        if shift + bits > 8:
            numbers[..., index] |= stream[..., byte + 1] << (8 - shift)
    return numbers.reshape(len(stream), -1)[:, :count] & np.uint8(2**bits - 1)
