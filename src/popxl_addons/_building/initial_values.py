"""Drawing a variable's first values from a callable or an iterable."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

Source: TypeAlias = Callable[[], Any] | Iterable[Any]


class InitialValues(Iterator[Any]):
    """The arrays of a source. The first is drawn at once, for its shape, and held until asked for."""

    def __init__(self, source: Source, name: str | None) -> None:
        self._label = f"The initial data of {name or 'a variable'}"
        if callable(source):
            # Seeded programs count on this extra draw from NumPy's global generator.
            try:
                source()
            except Exception as error:
                raise ValueError(
                    f"{self._label} comes from a callable that failed when called without arguments: "
                    f"{error!r}."
                ) from error
            self._draw = source
        else:
            try:
                self._draw = iter(source).__next__
            except TypeError:
                raise ValueError(
                    f"{self._label} must be a callable or an iterable of arrays, not {type(source).__name__}."
                ) from None
        self._held: list[Any] = []
        first = self._checked_next()
        self._held.append(first)
        self.shape: tuple[int, ...] = tuple(first.shape)
        self.dtype = first.dtype

    def __next__(self) -> Any:
        return self._held.pop() if self._held else self._draw()

    def take(self) -> Any:
        """The next array, which must have the shape of the first."""
        value = self._checked_next()
        if tuple(value.shape) != self.shape:
            raise ValueError(f"{self._label} changed shape, from {self.shape} to {tuple(value.shape)}.")
        return value

    def _checked_next(self) -> Any:
        try:
            value = next(self)
        except StopIteration:
            raise ValueError(
                f"{self._label} ran out. Each variable takes one array per replica group."
            ) from None
        if not all(hasattr(value, attribute) for attribute in ("__array__", "shape", "dtype")):
            raise ValueError(
                f"{self._label} must be NumPy arrays or torch tensors, not {type(value).__name__}."
            )
        return value
