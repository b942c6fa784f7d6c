"""Being told of each session as it is made."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from popxl.ir import Ir


@dataclass(frozen=True)
class SessionRequest:
    """What a `Session` has been asked to compile."""

    ir: Ir
    int8_activations: bool
    check_finite: bool


_observers: list[Callable[[SessionRequest], object]] = []


@contextmanager
def observe_sessions(observer: Callable[[SessionRequest], object]) -> Iterator[None]:
    """Inside the block, call `observer` whenever any thread makes a `Session`, before it compiles.

    What `observer` raises comes out of `Session(...)`, and nothing is compiled.
    """
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def announce(request: SessionRequest) -> None:
    for observer in tuple(_observers):
        observer(request)
