"""Streams and events. Every op has finished when it returns, so they only keep books."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch

from torch_npu._device.memory import Device, check_device

_DEVICE_TYPE = int(torch._C._autograd.DeviceType.PrivateUse1)  # type: ignore[call-overload]
_stream_ids = itertools.count()


class Event:
    """A point in a stream's work."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self.enable_timing = enable_timing
        self._seconds: float | None = None

    def record(self, stream: torch.Stream | None = None) -> None:
        """Note the host's time."""
        self._seconds = time.perf_counter()

    def wait(self, stream: torch.Stream | None = None) -> None:
        """Return at once."""

    def synchronize(self) -> None:
        """Return at once."""

    def query(self) -> bool:
        """True: the work before the event is done."""
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        """The milliseconds of host time from this event to `end_event`."""
        if not (self.enable_timing and end_event.enable_timing):
            raise RuntimeError("elapsed_time needs both events to be made with enable_timing=True")
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("elapsed_time needs both events to be recorded first")
        return (end_event._seconds - self._seconds) * 1000


class Stream(torch.Stream):
    """A queue of work, which is always empty."""

    priority: int

    def __new__(cls, device: Device = None, priority: int = 0) -> Self:
        check_device(device)
        create: Any = super().__new__
        self = create(cls, stream_id=next(_stream_ids), device_index=0, device_type=_DEVICE_TYPE)
        self.priority = priority
        return self

    @property
    def npu_stream(self) -> int:
        """A number that no other stream has."""
        return self.stream_id

    def wait_stream(self, stream: torch.Stream) -> None:
        """Return at once."""

    def wait_event(self, event: Any) -> None:
        """Return at once."""

    def record_event(self, event: Any = None) -> Any:
        """Record `event`, or a new one, and return it."""
        event = Event() if event is None else event
        event.record(self)
        return event

    def synchronize(self) -> None:
        """Return at once."""

    def query(self) -> bool:
        """True: all work is done."""
        return True

    def is_capturing(self) -> bool:
        """False, since graph capture is not emulated."""
        return False

    def __enter__(self) -> Self:
        _selection.outer.append(_selection.stream)
        set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        set_stream(_selection.outer.pop())


_DEFAULT = Stream()


class _Selection(threading.local):
    def __init__(self) -> None:
        self.stream = _DEFAULT
        self.outer: list[Stream] = []


_selection = _Selection()


def default_stream(device: Device = None) -> Stream:
    """The stream on which every thread starts."""
    check_device(device)
    return _DEFAULT


def current_stream(device: Device = None) -> Stream:
    """The stream that this thread has selected."""
    check_device(device)
    return _selection.stream


def set_stream(stream: Stream | None) -> None:
    """Select a stream for this thread. None changes nothing."""
    if stream is not None:
        check_device(stream.device)
        _selection.stream = stream


@contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    """Select a stream for a `with` block. None changes nothing."""
    if stream is None:
        yield
    else:
        with stream:
            yield


def is_current_stream_capturing() -> bool:
    """False, since graph capture is not emulated."""
    return False
