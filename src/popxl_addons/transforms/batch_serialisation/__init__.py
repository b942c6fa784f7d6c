"""Running a graph over many micro-batches, with its inputs and outputs in streams and remote buffers."""

from popxl_addons.transforms.batch_serialisation._gradient import batch_serialise_fwd_and_grad
from popxl_addons.transforms.batch_serialisation._handles import RemoteHandle, batch_serial_buffer
from popxl_addons.transforms.batch_serialisation._loop import (
    BatchSerialResult,
    batch_serialise,
    batch_serialise_non_overlapped,
    batch_serialise_overlapped,
)
from popxl_addons.utils import null_context

__all__ = [
    "BatchSerialResult",
    "RemoteHandle",
    "batch_serial_buffer",
    "batch_serialise",
    "batch_serialise_fwd_and_grad",
    "batch_serialise_non_overlapped",
    "batch_serialise_overlapped",
    "null_context",
]
