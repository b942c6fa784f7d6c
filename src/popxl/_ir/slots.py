"""Hidden state: what ops use without its being passed to them as a tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from popxl._ir.op import Op
from popxl._ir.remote_buffer import RemoteBuffer
from popxl._ir.streams import DeviceToHostStream, HostToDeviceStream, Stream
from popxl._ir.tensor import Constant


@dataclass(frozen=True)
class Slot:
    """One array on each replica, which the compiler threads through every graph that needs it."""

    writable: ClassVar[bool] = True


@dataclass(frozen=True)
class InputData(Slot):
    """A stream's data for one run, of shape `(transfers, *stream.shape)`."""

    writable = False
    stream: HostToDeviceStream


@dataclass(frozen=True)
class OutputData(Slot):
    """A stream's results from one run, of shape `(transfers, *stream.shape)`."""

    stream: DeviceToHostStream


@dataclass(frozen=True)
class RemoteData(Slot):
    """A remote buffer, of shape `(entries, *buffer.tensor_shape)`. It persists between runs."""

    buffer: RemoteBuffer


@dataclass(frozen=True)
class ConstantData(Slot):
    """A constant that is too large to embed in the compiled code."""

    writable = False
    constant: Constant


@dataclass(frozen=True)
class RunNumber(Slot):
    """How many runs came before this one, as a uint32 scalar."""

    writable = False


@dataclass(frozen=True)
class Counter(Slot):
    """An int32 scalar that starts each run at zero. A run is not over until it has its final value."""

    def check(self, count: int) -> None:
        """Raise if the run, in which some replica counted this far, has failed."""


@dataclass(frozen=True)
class Cursor(Counter):
    """How many transfers a stream has made."""

    stream: Stream


@dataclass(frozen=True)
class Roundings(Counter):
    """How many results have been rounded stochastically."""


@dataclass(frozen=True)
class Fault(Counter):
    """Makes `Session.run` raise if it was counted at all."""

    error: type[Exception]
    message: str
    op: Op

    def check(self, count: int) -> None:
        if count:
            raise self.error(f"{self.message}\n{self.op.describe()}")
