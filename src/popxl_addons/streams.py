"""Ordered, named sets of streams."""

from collections.abc import Iterable, Iterator
from typing import Any, Self, TypeVar

import popxl
from popxl_addons.utils import OrderedDict

__all__ = ["InputStreams", "OutputStreams"]

_Stream = TypeVar("_Stream", popxl.HostToDeviceStream, popxl.DeviceToHostStream)


class _Streams(OrderedDict[str, _Stream]):
    @classmethod
    def from_streams(cls, streams: Iterable[_Stream]) -> Self:
        """Streams that exist already, each under its `tensor_id`."""
        named = cls()
        named.update((stream.tensor_id, stream) for stream in streams)
        return named

    def __getattr__(self, name: str) -> _Stream:
        if name not in self:
            raise AttributeError(f"There is no stream {name!r} among {list(self.keys())}.")
        return self[name]

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else list(self.values())[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values())

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self.values())


class InputStreams(_Streams[popxl.HostToDeviceStream]):
    """A new input stream for each `name=(shape, dtype)`.

    They are found by attribute, name, position or slice. Iteration yields the streams, not the names.
    """

    def __init__(self, /, **specs: tuple[Iterable[int], popxl.dtype]) -> None:
        super().__init__((name, popxl.h2d_stream(*spec, name=name)) for name, spec in specs.items())


class OutputStreams(_Streams[popxl.DeviceToHostStream]):
    """A new output stream for each `name=(shape, dtype)`, found as those of `InputStreams` are."""

    def __init__(self, /, **specs: tuple[Iterable[int], popxl.dtype]) -> None:
        super().__init__((name, popxl.d2h_stream(*spec, name=name)) for name, spec in specs.items())
