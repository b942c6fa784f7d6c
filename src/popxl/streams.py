"""Declaring the inputs and outputs of a run."""

from collections.abc import Iterable

from popxl import dtypes
from popxl._ir.streams import DeviceToHostStream, HostToDeviceStream, Stream

__all__ = ["DeviceToHostStream", "HostToDeviceStream", "Stream", "d2h_stream", "h2d_stream"]


def h2d_stream(shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None) -> HostToDeviceStream:
    """Declare an input. `shape` is that of one transfer on one replica."""
    return HostToDeviceStream._create(shape, dtype, name or "h2d_stream")


def d2h_stream(shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None) -> DeviceToHostStream:
    """Declare an output. `shape` is that of one transfer on one replica."""
    return DeviceToHostStream._create(shape, dtype, name or "d2h_stream")
