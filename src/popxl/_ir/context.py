"""The settings under which ops are being built."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

from popxl._ir.source import Source, user_source

if TYPE_CHECKING:
    from popxl._ir.graph import Graph

# `popxl.Ir` is built on this package, so the records here hold theirs without naming its class.
Ir: TypeAlias = Any


class Placement(NamedTuple):
    """Where an IPU would keep a tensor or run an op. It is checked and recorded, and changes no result."""

    ipu: int | None
    tile_set: str
    # False where it was taken from a call site, whose graph may place things as it likes.
    binding: bool = True


_placement = functools.lru_cache(typed=True)(Placement)


@dataclass(eq=False)
class Chain:
    """The ops of one graph within one `in_sequence` block, numbered in steps."""

    step: int = 0
    step_is_open: bool = False


class Order(NamedTuple):
    """An op follows every op of its chain that has a lower step."""

    chain: Chain
    step: int


_DEFAULTS: dict[str, Any] = {
    "ipu_id": 0,
    "io_tile_set": False,
    "name_scopes": (),
    "in_sequence": None,
    "chains": {},
    "checks_placement": True,
    "source": None,
    "source_frame_offset": 0,
}


class Context(threading.local):
    """Each thread has its own, so that several can build Irs at once.

    A thread that has not entered another Ir is helping the main thread, and sees that one's graph and
    settings wherever it has none of its own.
    """

    ipu_id: int | None
    io_tile_set: bool
    name_scopes: tuple[str, ...]
    in_sequence: Any
    chains: dict[Graph, Chain]
    checks_placement: bool
    source: Source | None
    source_frame_offset: int
    _of_main_thread: ClassVar[dict[str, Any]] = {"graphs": []}

    def __init__(self) -> None:
        self.graphs: list[Graph] = []
        if threading.current_thread() is threading.main_thread():
            vars(self).update(_DEFAULTS)
            Context._of_main_thread = vars(self)

    def __getattr__(self, name: str) -> Any:
        if name not in _DEFAULTS:
            raise AttributeError(f"The context has no setting {name!r}.")
        helped = self._of_main_thread["graphs"][:1]
        is_helping = helped and (not self.graphs or self.graphs[0].ir is helped[0].ir)
        return (self._of_main_thread if is_helping else _DEFAULTS)[name]

    @property
    def graph(self) -> Graph:
        graphs = self.graphs or self._of_main_thread["graphs"][-1:]
        if not graphs:
            raise RuntimeError("No graph is current. Build inside a block such as `with ir.main_graph:`.")
        return graphs[-1]

    @property
    def ir(self) -> Ir:
        return self.graph.ir

    @property
    def main_graph(self) -> Graph:
        return self.ir.main_graph

    @property
    def placement(self) -> Placement:
        return _placement(self.ipu_id, "io" if self.io_tile_set else "compute")

    def current_source(self) -> Source:
        """The line of the user's program that a new op is attributed to."""
        return self.source or user_source(self.source_frame_offset)

    def scoped(self, name: str | None) -> str:
        """`name` behind the active name scopes."""
        scopes = self.name_scopes
        return "/".join((*scopes, name or "t")) if scopes else name or "t"

    def next_order(self) -> Order | None:
        """The place in the current graph's chain of an op that is being added."""
        if self.in_sequence is None:
            return None
        if not isinstance(self.in_sequence, bool):
            raise ValueError(
                f"The mode of in_sequence must be True, False or 'pass', not {self.in_sequence!r}."
            )
        chain = self.chains.setdefault(self.graph, Chain())
        if self.in_sequence or not chain.step_is_open:
            chain.step += 1
        chain.step_is_open = not self.in_sequence
        return Order(chain, chain.step)

    @contextmanager
    def using(self, **settings: Any) -> Iterator[None]:
        """Change some settings for the length of a block."""
        own = vars(self)
        previous = {name: own[name] for name in settings if name in own}
        own.update(settings)
        try:
            yield
        finally:
            own.update(previous)
            for name in settings.keys() - previous.keys():
                del own[name]


CONTEXT = Context()
