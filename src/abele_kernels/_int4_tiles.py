"""The tiles of the Pallas kernel, which can be known without importing Pallas."""

from dataclasses import dataclass

STORED_ROWS = 64
MIN_DOT_SIZE = 16
_MAX_X_ROWS = 64


@dataclass(frozen=True)
class Tiling:
    """Sizes of a tile, which Triton needs to be powers of two. Its stored columns lie in one group."""

    x_rows: int
    stored_columns: int
    transposed: bool

    @property
    def depth(self) -> int:
        return self.stored_columns if self.transposed else STORED_ROWS

    @property
    def width(self) -> int:
        return STORED_ROWS if self.transposed else self.stored_columns


def x_rows_for(rows: int) -> int:
    """The rows of a tile of `x`."""
    return 1 if rows == 1 else min(max(1 << (rows - 1).bit_length(), MIN_DOT_SIZE), _MAX_X_ROWS)
