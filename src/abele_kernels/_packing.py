"""The byte layout of packed matrices, which docs/kernels.md defines."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

TILE_ROWS = 16
STEP_COLUMNS = 32
OFFSET_KINDS = ("none", "added", "zero_point")
SCALE_TYPES = ("float16", "bfloat16", "float32")
# A code is cut into planes of these widths, lowest bits first.
_PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
_EVERY_BYTE = 0x01010101


class Codes(NamedTuple):
    """A quantised matrix in no particular layout. `Grid` says what the numbers mean.

    Attributes:
        codes: uint8 `(rows, columns)`, each below `2 ** bits`.
        scales: `(rows, groups)`: floats, or with `scale_bits` integers that multiply `block_scales`.
        offsets: `(rows, groups)`: like `scales` if they are added, and integers if they are zero points.
        block_scales: floats `(rows, blocks)`, with `scale_bits` only.
        block_offsets: floats `(rows, blocks)`, with `scale_bits` and added offsets only.
    """

    codes: Any
    scales: Any
    offsets: Any = None
    block_scales: Any = None
    block_offsets: Any = None

    def select_rows(self, rows: slice | np.ndarray | jax.Array) -> Codes:
        """These rows, in this order."""
        return Codes(*(None if field is None else field[rows] for field in self))


class _Field(NamedTuple):
    """How a tile stores a field of `Codes`: so many `entries` for each row, of `bits` bits."""

    entries: int
    bits: int
    # None for floats.
    lowest: int | None


@dataclass(frozen=True)
class Grid:
    """The values that a quantised matrix can hold. Groups and blocks run along a row; the last may be short.

    | `offsets` | A weight is | A uniform `level` is |
    |---|---|---|
    | `"none"` | `level * scale` | `code - 2 ** (bits - 1)` |
    | `"added"` | `level * scale + offset` | `code` |
    | `"zero_point"` | `(level - offset) * scale`, for an offset from 0 to 255 | `code` |

    Attributes:
        bits: Of a code: 2, 3, 4, 5, 6 or 8.
        group_size: Columns that share a scale and an offset: 16, a multiple of 32, or 0 for a whole row.
        table: The int8 level of each code, for up to 4 bits. Without it levels are uniform.
        scale_type: Of the floats that are stored.
        scale_bits: If not 0, a group's scale and offset are integers of this many bits, each times a
            float of its block. They are unsigned with added offsets, and otherwise signed.
        block_size: With `scale_bits`, the columns in a block: whole groups, or 0 for a whole row.
    """

    bits: int
    group_size: int
    table: tuple[int, ...] | None = None
    offsets: Literal["none", "added", "zero_point"] = "none"
    scale_type: Literal["float16", "bfloat16", "float32"] = "float16"
    scale_bits: int = 0
    block_size: int = 0

    @property
    def levels(self) -> np.ndarray:
        """The float32 level of each code."""
        uniform = np.arange(2**self.bits) - (2 ** (self.bits - 1) if self.offsets == "none" else 0)
        return np.array(self.table or uniform, np.float32)

    @property
    def scale_dtype(self) -> np.dtype:
        """`scale_type` as a dtype."""
        return jnp.dtype(self.scale_type)

    @property
    def integer_scales(self) -> range:
        """What a group's integer scale may be."""
        lowest = 0 if self.offsets == "added" else -(2**self.scale_bits // 2)
        return range(lowest, lowest + 2**self.scale_bits)

    def groups(self, columns: int) -> int:
        """How many groups a row has."""
        return -(-columns // self.group_size) if self.group_size else 1

    def blocks(self, columns: int) -> int:
        """How many blocks a row has."""
        return -(-columns // self.block_size) if self.block_size else 1

    def scales_and_offsets(self, codes: Codes) -> tuple[Any, Any]:
        """Float32 `(rows, groups)` such that a weight is `level * scale + offset`. `offset` may be None."""

        def per_group(own: Any, block: Any) -> Any:
            if block is None:
                return own.astype(np.float32)
            sharing = self.block_size // self.group_size if self.block_size else 0
            return own.astype(np.float32) * _spread(block.astype(np.float32), sharing, own.shape[1])

        scale = per_group(codes.scales, codes.block_scales)
        if self.offsets == "none":
            return scale, None
        offset = per_group(codes.offsets, codes.block_offsets)
        return scale, offset if self.offsets == "added" else -offset * scale

    def values(self, codes: Codes) -> Any:
        """The float32 matrix, from NumPy or JAX arrays."""
        columns = codes.codes.shape[1]
        if self.table:
            levels = codes.codes.__array_namespace__().asarray(self.levels)[codes.codes]
        else:
            levels = codes.codes.astype(np.float32) + self.levels[0]
        scale, offset = self.scales_and_offsets(codes)
        if self.offsets == "zero_point":
            levels, offset = (
                levels - _spread(codes.offsets.astype(np.float32), self.group_size, columns),
                None,
            )
        weights = levels * _spread(scale, self.group_size, columns)
        return weights if offset is None else weights + _spread(offset, self.group_size, columns)


def _spread(values: Any, size: int, length: int) -> Any:
    return values.repeat(size, axis=1)[:, :length] if 0 < size < length else values


def check_packable(grid: Grid) -> None:
    """Refuses a grid that the layout cannot hold."""
    sizes = (grid.bits, grid.group_size, grid.scale_bits, grid.block_size)
    if any(type(size) is not int or not 0 <= size < 2**31 for size in sizes):
        raise ValueError(f"The sizes of a format must be integers, and not negative: {grid}.")
    if grid.bits not in _PLANES:
        raise ValueError(f"A code must have 2, 3, 4, 5, 6 or 8 bits, not {grid.bits}.")
    if grid.group_size != 16 and grid.group_size % STEP_COLUMNS:
        raise ValueError(
            f"The group size must be 16, a multiple of 32, or 0 for a row, not {grid.group_size}."
        )
    if grid.offsets not in OFFSET_KINDS:
        raise ValueError(f"offsets must be one of {OFFSET_KINDS}, not {grid.offsets!r}.")
    if grid.scale_type not in SCALE_TYPES:
        raise ValueError(f"scale_type must be one of {SCALE_TYPES}, not {grid.scale_type!r}.")
    if grid.table is not None and not (
        type(grid.table) is tuple
        and len(grid.table) == 2**grid.bits <= 16
        and all(type(level) is int and -128 <= level <= 127 for level in grid.table)
        and any(grid.table)
    ):
        raise ValueError(f"A table must be a tuple with an int8 for each code of up to 4 bits: {grid}.")
    if grid.scale_bits and not (
        2 <= grid.scale_bits <= 8 and grid.group_size and grid.offsets != "zero_point"
    ):
        raise ValueError(f"Integer scales need 2 to 8 bits and a group size, and no zero points: {grid}.")
    if grid.block_size and (not grid.scale_bits or grid.block_size % max(grid.group_size, STEP_COLUMNS)):
        raise ValueError(f"Blocks need integer scales, whole groups, and a multiple of 32 columns: {grid}.")


def _fields(grid: Grid, columns: int) -> dict[str, _Field]:
    """The fields that come before a tile's codes, in order."""
    floats = 8 * grid.scale_dtype.itemsize
    block, group = _Field(grid.blocks(columns), floats, None), _Field(grid.groups(columns), floats, None)
    fields = {}
    if grid.scale_bits:
        group = _Field(group.entries, grid.scale_bits, grid.integer_scales.start)
        fields = dict.fromkeys(("block_scales", "block_offsets")[: 1 + (grid.offsets == "added")], block)
    fields["scales"] = group
    if grid.offsets != "none":
        fields["offsets"] = group if grid.offsets == "added" else _Field(group.entries, 8, 0)
    return fields


def packed_shape(grid: Grid, rows: int, columns: int) -> tuple[int, int]:
    """The shape of the uint8 array that holds a matrix: its tiles, and the bytes of each."""
    bits = sum(field.entries * field.bits for field in _fields(grid, columns).values())
    bits += -(-columns // STEP_COLUMNS) * STEP_COLUMNS * grid.bits
    return -(-rows // TILE_ROWS), bits * TILE_ROWS // 8


def pack_tiles(grid: Grid, codes: Codes) -> np.ndarray:
    """The bytes of a matrix. Numbers that the grid cannot hold exactly are a `ValueError`."""
    rows, columns = codes.codes.shape
    fields = _fields(grid, columns)
    if extra := [
        name for name in Codes._fields[1:] if name not in fields and getattr(codes, name) is not None
    ]:
        raise ValueError(f"{grid} has no {extra[0]}.")
    sections = []
    for name, field in fields.items():
        values = getattr(codes, name)
        if np.shape(values) != (rows, field.entries):
            raise ValueError(f"{name} must have the shape {(rows, field.entries)}, not {np.shape(values)}.")
        if field.lowest is None:
            with np.errstate(over="ignore"):
                stored = values.astype(grid.scale_dtype, copy=False)
            if stored is not values and not np.array_equal(stored, values):
                raise ValueError(f"Some {name} are not {grid.scale_type} values.")
            sections.append(np.ascontiguousarray(_tiled(stored)).view(np.uint8))
        else:
            sections.append(
                _bit_strings(_tiled(_unsigned(name, values, field.lowest, field.bits)), field.bits)
            )
    sections.append(_code_planes(_unsigned("codes", codes.codes, 0, grid.bits), grid.bits))
    return np.concatenate([s.reshape(len(s), np.prod(s.shape[1:])) for s in sections], axis=1)


def _unsigned(name: str, values: np.ndarray, lowest: int, bits: int) -> np.ndarray:
    is_whole = values.dtype.kind in "iu" or np.array_equal(values, np.rint(values))
    if values.size and not (
        is_whole and lowest <= int(values.min()) and int(values.max()) < lowest + 2**bits
    ):
        raise ValueError(f"{name} must be integers from {lowest} to {lowest + 2**bits - 1}.")
    return (values.astype(np.int16) - lowest if lowest else values).astype(np.uint8, copy=False)


def _tiled(values: np.ndarray) -> np.ndarray:
    """`(rows, n)` as `(tiles, n, 16)`."""
    if missing := -len(values) % TILE_ROWS:
        values = np.pad(values, ((0, missing), (0, 0)))
    return values.reshape(len(values) // TILE_ROWS, TILE_ROWS, values.shape[1]).swapaxes(1, 2)


def _bit_strings(values: np.ndarray, bits: int) -> np.ndarray:
    """Every eight values along the last axis as `bits` bytes."""
    if bits == 8:
        return values
    spaced = np.ascontiguousarray(values).view(np.uint64)
    joined = sum(((spaced >> 8 * i) & 255) << bits * i for i in range(8))
    return np.asarray(joined)[..., None].view(np.uint8)[..., :bits]


def _code_planes(codes: np.ndarray, bits: int) -> np.ndarray:
    if missing := -codes.shape[1] % STEP_COLUMNS:
        codes = np.pad(codes, ((0, 0), (0, missing)))
    rows, steps = len(codes), codes.shape[1] // STEP_COLUMNS
    quads = np.ascontiguousarray(codes).view(np.uint32).reshape(rows, steps, 8)
    words, done = np.zeros((rows, steps, bits), np.uint32), 0
    for width in _PLANES[bits]:
        plane = quads if width == bits else (quads >> done) & (2**width - 1) * _EVERY_BYTE
        for word, place in itertools.product(range(width), range(8 // width)):
            words[..., done + word] |= plane[..., word * (8 // width) + place] << place * width
        done += width
    return np.ascontiguousarray(_tiled(words.reshape(rows, steps * bits))).view(np.uint8)


def unpack_tiles(grid: Grid, data: np.ndarray | jax.Array, columns: int) -> Codes:
    """What tiles `(tiles, bytes)` hold, with all 16 rows of each, as NumPy or JAX arrays like `data`."""
    xp, tiles = data.__array_namespace__(), len(data)

    def by_rows(values: Any, count: int) -> Any:
        rows = values.reshape(tiles, count, TILE_ROWS).swapaxes(1, 2).reshape(tiles * TILE_ROWS, count)
        return np.ascontiguousarray(rows) if xp is np else rows

    found, start = {}, 0
    for name, field in _fields(grid, columns).items():
        section = data[:, start : (start := start + field.entries * field.bits * TILE_ROWS // 8)]
        if field.lowest is None:
            values = section.view(grid.scale_dtype)
        else:
            strings = section.reshape(tiles, 2 * field.entries, field.bits).astype(np.int16)
            byte, shift = np.divmod(np.arange(8, dtype=np.int16) * field.bits, 8)
            pairs = strings[..., byte] | strings[..., np.minimum(byte + 1, field.bits - 1)] << 8
            values = ((pairs >> shift[None, None]) & 2**field.bits - 1) + field.lowest
        found[name] = by_rows(values, field.entries)

    steps, done, quads = -(-columns // STEP_COLUMNS), 0, 0
    words = by_rows(data[:, start:].view(np.uint32), steps * grid.bits)
    words = words.reshape(tiles * TILE_ROWS, steps, grid.bits)
    for width in _PLANES[grid.bits]:
        mask = np.uint32((2**width - 1) * _EVERY_BYTE)
        places = [(words[..., done : done + width] >> shift) & mask for shift in range(0, 8, width)]
        quads = quads | xp.stack(places, axis=-1).reshape(tiles * TILE_ROWS, steps * 8) << done
        done += width
    return Codes(xp.asarray(quads).view(np.uint8)[:, :columns], **found)
