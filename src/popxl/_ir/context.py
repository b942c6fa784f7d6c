"""The process-wide settings under which ops are being built."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from popxl._ir.source import Source, user_source

if TYPE_CHECKING:
    from popxl._ir.graph import Graph
    from popxl.ir import Ir


class Placement(NamedTuple):
    """Where an IPU would keep a tensor or run an op. It is checked and recorded, and changes no result."""

    ipu: int | None
    tile_set: str
    # False where it was taken from a call site, whose graph may place things as it likes.
    binding: bool = True


@dataclass(eq=False)
class Chain:
    """The ops of one graph within one `in_sequence` block, numbered in steps."""

    step: int = 0
    step_is_open: bool = False


class Order(NamedTuple):
    """An op follows every op of its chain that has a lower step."""

    chain: Chain
    step: int


@dataclass
class Context:
    graphs: list[Graph] = field(default_factory=list)
    ipu_id: int | None = 0
    io_tile_set: bool = False
    name_scopes: tuple[str, ...] = ()
    in_sequence: Any = None
    chains: dict[Graph, Chain] = field(default_factory=dict)
    checks_placement: bool = True
    source: Source | None = None
    source_frame_offset: int = 0

    @property
    def graph(self) -> Graph:
        if not self.graphs:
            raise RuntimeError("No graph is current. Build inside a block such as `with ir.main_graph:`.")
        return self.graphs[-1]

    @property
    def ir(self) -> Ir:
        return self.graph.ir

    @property
    def main_graph(self) -> Graph:
        return self.ir.main_graph

    @property
    def placement(self) -> Placement:
        return Placement(self.ipu_id, "io" if self.io_tile_set else "compute")

    def current_source(self) -> Source:
        """The line of the user's program that a new op is attributed to."""
        return self.source or user_source(self.source_frame_offset)

    def scoped(self, name: str | None) -> str:
        """`name` behind the active name scopes."""
        return "/".join((*self.name_scopes, name or "t"))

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
        previous = {name: getattr(self, name) for name in settings}
        vars(self).update(settings)
        try:
            yield
        finally:
            vars(self).update(previous)


CONTEXT = Context()
