"""Lists of dtypes for parametrising tests."""

from popxl import dtypes


def get_all_int_dtypes(include_signed: bool = True, include_unsigned: bool = True) -> list[dtypes.dtype]:
    """The signed integer types and then the unsigned ones, each from 8 to 64 bits."""
    kinds = ["int"] * include_signed + ["uint"] * include_unsigned
    return [dtypes.dtype.from_name(f"{kind}{bits}") for kind in kinds for bits in (8, 16, 32, 64)]


def get_all_dtypes() -> list[dtypes.dtype]:
    """Every type but `bool`: the integers, the floats and the complex numbers."""
    floats = [dtypes.float8_143, dtypes.float8_152, dtypes.float16, dtypes.float32, dtypes.float64]
    return [*get_all_int_dtypes(), *floats, dtypes.complex64, dtypes.complex128]
