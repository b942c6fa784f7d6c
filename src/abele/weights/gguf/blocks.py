"""Between GGUF's blocks and plain codes, exactly, in both directions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import gguf
import numpy as np

from abele.weights.formats import Codes


class _Plane(NamedTuple):
    """Bytes `start` to `stop` of a block hold `bits` bits of each number.

    They come in runs of `run` bytes: the lowest bits of a run's bytes give `run` numbers, the next bits
    the next `run`, and so on.
    """

    start: int
    stop: int
    bits: int
    run: int

    @property
    def shifts(self) -> np.ndarray:
        return np.arange(0, 8, self.bits, dtype=np.uint8)[:, None]


@dataclass(frozen=True)
class _Block:
    """Where a block has its `codes`, and its float16 `scale` and `offset`.

    In the K types those floats multiply small `integers`: the scales of the groups, then any offsets.
    """

    codes: tuple[_Plane, ...]
    scale: int = 0
    offset: int | None = None
    integers: tuple[_Plane, ...] = ()


_Q4 = _Block((_Plane(2, 18, 4, 16),))
# Twelve bytes hold sixteen integers of 6 bits, in a way that no planes describe.
_SIXES = _Plane(4, 16, 8, 12)
_BLOCKS = {
    "Q4_0": _Q4,
    "IQ4_NL": _Q4,
    "Q4_1": _Block((_Plane(4, 20, 4, 16),), offset=2),
    "Q5_0": _Block((_Plane(6, 22, 4, 16), _Plane(2, 6, 1, 1))),
    "Q5_1": _Block((_Plane(8, 24, 4, 16), _Plane(4, 8, 1, 1)), offset=2),
    "Q8_0": _Block((_Plane(2, 34, 8, 32),)),
    "IQ4_XS": _Block((_Plane(8, 136, 4, 16),), integers=(_Plane(4, 8, 4, 1), _Plane(2, 4, 2, 1))),
    "Q2_K": _Block((_Plane(16, 80, 2, 32),), 80, 82, (_Plane(0, 16, 4, 16),)),
    "Q3_K": _Block(
        (_Plane(32, 96, 2, 32), _Plane(0, 32, 1, 32)),
        108,
        None,
        (_Plane(96, 104, 4, 8), _Plane(104, 108, 2, 4)),
    ),
    "Q4_K": _Block((_Plane(16, 144, 4, 32),), 0, 2, (_SIXES,)),
    "Q5_K": _Block((_Plane(48, 176, 4, 32), _Plane(16, 48, 1, 32)), 0, 2, (_SIXES,)),
    "Q6_K": _Block((_Plane(0, 128, 4, 64), _Plane(128, 192, 2, 32)), 208, None, (_Plane(192, 208, 8, 16),)),
}


def codes_from(name: str, rows: np.ndarray) -> Codes:
    """What the bytes of some `rows` of a type hold, as `GGUF_FORMATS[name]` means it."""
    block = _BLOCKS[name]
    blocks = rows.reshape(-1, _block_bytes(name))

    def half(place: int) -> np.ndarray:
        return np.ascontiguousarray(blocks[:, place : place + 2]).view("<f2").reshape(len(rows), -1)

    codes, scale = _numbers(blocks, block.codes).reshape(len(rows), -1), half(block.scale)
    if not block.integers:
        return Codes(
            codes ^ 128 if name == "Q8_0" else codes, scale, half(block.offset) if block.offset else None
        )
    integers = _numbers(blocks, block.integers)
    if not block.offset:
        signed = integers.view(np.int8) if name == "Q6_K" else integers.astype(np.int8) - 32
        return Codes(codes, signed.reshape(len(rows), -1), None, scale)
    halves = np.split(_from_sixes(integers) if _SIXES in block.integers else integers, 2, axis=1)
    scales, offsets = (half_.reshape(len(rows), -1) for half_ in halves)
    return Codes(codes, scales, offsets, scale, -half(block.offset))


def bytes_from(name: str, codes: Codes) -> np.ndarray:
    """The inverse of `codes_from`."""
    block, count = (
        _BLOCKS[name],
        codes.codes.size // gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][0],
    )
    blocks = np.zeros((count, _block_bytes(name)), np.uint8)

    def put_half(place: int, values: np.ndarray) -> None:
        blocks[:, place : place + 2] = np.ascontiguousarray(values, "<f2").reshape(count, 1).view(np.uint8)

    _put(blocks, block.codes, codes.codes ^ 128 if name == "Q8_0" else codes.codes)
    put_half(block.scale, codes.block_scales if block.integers else codes.scales)
    if block.offset:
        put_half(block.offset, -codes.block_offsets if block.integers else codes.offsets)
    if block.integers and block.offset:
        both = np.hstack([field.reshape(count, -1) for field in (codes.scales, codes.offsets)]).astype(
            np.uint8
        )
        _put(blocks, block.integers, _to_sixes(both) if _SIXES in block.integers else both)
    elif block.integers:
        _put(blocks, block.integers, codes.scales + (0 if name == "Q6_K" else 32))
    return blocks.reshape(len(codes.codes), -1)


def _block_bytes(name: str) -> int:
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1]


def _numbers(blocks: np.ndarray, planes: Sequence[_Plane]) -> np.ndarray:
    numbers, done = np.uint8(0), 0
    for plane in planes:
        runs = blocks[:, plane.start : plane.stop].reshape(len(blocks), -1, 1, plane.run)
        numbers = (
            numbers | ((runs >> plane.shifts) & np.uint8(2**plane.bits - 1)).reshape(len(blocks), -1) << done
        )
        done += plane.bits
    return np.asarray(numbers)


def _put(blocks: np.ndarray, planes: Sequence[_Plane], numbers: np.ndarray) -> None:
    numbers = numbers.astype(np.uint8)
    for plane in planes:
        own = (numbers & np.uint8(2**plane.bits - 1)).reshape(len(blocks), -1, 8 // plane.bits, plane.run)
        blocks[:, plane.start : plane.stop] = np.bitwise_or.reduce(own << plane.shifts, axis=2).reshape(
            len(blocks), -1
        )
        numbers = numbers >> plane.bits % 8


def _from_sixes(packed: np.ndarray) -> np.ndarray:
    """The first four scales and offsets have a byte each, whose top bits belong to the other four."""
    scales, offsets, shared = np.split(packed, 3, axis=1)
    return np.hstack(
        [scales & 63, shared & 15 | scales >> 6 << 4, offsets & 63, shared >> 4 | offsets >> 6 << 4]
    )


def _to_sixes(integers: np.ndarray) -> np.ndarray:
    scales, later_scales, offsets, later_offsets = np.split(integers, 4, axis=1)
    shared = later_scales & 15 | later_offsets << 4
    return np.hstack([scales | later_scales >> 4 << 6, offsets | later_offsets >> 4 << 6, shared])
