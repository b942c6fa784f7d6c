"""Constants that programs only pass on or record."""

import enum

DataType = enum.Enum(
    "DataType",
    "BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 FLOAT8_143 FLOAT8_152 FLOAT16 FLOAT DOUBLE "
    "COMPLEX64 COMPLEX128",
)


def versionString() -> str:
    """The version of the interface that is implemented."""
    return "3.4.0 (Abele)"
