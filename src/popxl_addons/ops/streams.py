"""Making a stream and using it, in one step."""

import numpy as np

import popxl
from popxl import ops
from popxl.tensor import HostTensor
from popxl.utils import to_numpy

__all__ = ["host_load", "host_store"]


def host_load(
    t: HostTensor, dtype: popxl.dtype, name: str
) -> tuple[np.ndarray, popxl.HostToDeviceStream, popxl.Tensor]:
    """Host data as an array of `dtype`, a new stream `<name>_stream` of its shape, and a load from that."""
    array = to_numpy(t, dtype)
    stream = popxl.h2d_stream(array.shape, dtype, name=f"{name}_stream")
    return array, stream, ops.host_load(stream, name)


def host_store(t: popxl.Tensor) -> popxl.DeviceToHostStream:
    """Store `t` to a new stream `<t.name>_stream` of its shape, and return the stream."""
    stream = popxl.d2h_stream(t.shape, t.dtype, name=f"{t.name}_stream")
    ops.host_store(stream, t)
    return stream
