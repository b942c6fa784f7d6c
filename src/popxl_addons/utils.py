"""Small containers and helpers."""

import collections
import logging
import re
import time
from collections.abc import Hashable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any, TypeVar

import popxl
from popxl.tensor import Variable
from popxl_addons import _wandb

__all__ = [
    "OrderedDict",
    "WeightsDict",
    "duplicate_items",
    "null_context",
    "overrides",
    "suffix_graph_name",
    "timer",
]

_K = TypeVar("_K")
_V = TypeVar("_V")
_H = TypeVar("_H", bound=Hashable)

_logger = logging.getLogger(__name__)


class OrderedDict(collections.OrderedDict[_K, _V]):
    """An ordered dict whose values can also be read by position."""

    def idx(self, idx: int) -> _V:
        """The value at position `idx`."""
        return list(self.values())[idx]

    def __repr__(self) -> str:
        return "{\n" + "".join(f"{key}: {value},\n" for key, value in self.items()) + "}"


class WeightsDict(MutableMapping[Variable, Any]):
    """Data for variables, built like a dict. Each array must have its variable's dtype and host shape."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._data: dict[Variable, Any] = {}
        self.update(*args, **kwargs)

    def __setitem__(self, key: Variable, value: Any) -> None:
        if not isinstance(key, Variable):
            raise ValueError(f"The keys of a WeightsDict are variables, not {key!r}.")
        if (dtype := popxl.dtype.as_dtype(value)) is not key.dtype:
            raise ValueError(f"The data for {key.name} has the dtype {dtype.name}, not {key.dtype.name}.")
        if tuple(value.shape) != key.shape_on_host:
            raise ValueError(
                f"The data for {key.name} has the shape {tuple(value.shape)}, not {key.shape_on_host}."
            )
        self._data[key] = value

    def __getitem__(self, key: Variable) -> Any:
        return self._data[key]

    def __delitem__(self, key: Variable) -> None:
        del self._data[key]

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Variable]:
        return iter(self._data)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._data})"


@contextmanager
def null_context() -> Iterator[None]:
    """A block with no effect."""
    yield


@contextmanager
def timer(title: str | None = None, log_to_wandb: bool = True) -> Iterator[None]:
    """Log the start of a block and the minutes that it took, at INFO.

    An active Weights & Biases run gets the minutes in its summary: as `load_data_mins` for "Load data".
    """
    label = title or "timer"
    _logger.info("Starting %s", label)
    start = time.perf_counter()
    yield
    minutes = (time.perf_counter() - start) / 60
    _logger.info("%s duration: %.2f mins", label, minutes)
    if title and log_to_wandb:
        _wandb.set_summary(f"{title.lower().replace(' ', '_')}_mins", minutes)


def suffix_graph_name(name: str, suffix: str) -> str:
    """A name for a graph that is derived from the one called `name`."""
    return re.sub(r"_subgraph\(\d+\)", "", name) + f"_{suffix}"


def overrides(cls: type, base_cls: type, method: str) -> bool:
    """Whether `cls` has another method of that name than the one that `base_cls` gives it."""
    return getattr(cls, method) is not getattr(base_cls, method)


def duplicate_items(iterable: Iterable[_H]) -> list[_H]:
    """The items that occur more than once, in the order first seen."""
    return [item for item, count in collections.Counter(iterable).items() if count > 1]
