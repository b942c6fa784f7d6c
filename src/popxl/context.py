"""The current graph, and the settings that new ops take on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from popxl._ir.context import CONTEXT, Context
from popxl._ir.graph import Graph
from popxl.ir import Ir


def get_current_context() -> Context:
    """The settings in force on this thread."""
    return CONTEXT


def get_current_graph() -> Graph:
    """The graph of the innermost `with graph:` block."""
    return CONTEXT.graph


def get_main_graph() -> Graph:
    """The main graph of the current graph's Ir."""
    return CONTEXT.main_graph


def get_ir() -> Ir:
    """The Ir of the current graph."""
    return CONTEXT.ir


gcg = get_current_graph
gmg = get_main_graph
gir = get_ir


@contextmanager
def name_scope(name: str) -> Iterator[list[str]]:
    """Put `name/` before the names of new tensors and streams. Yields the active scopes."""
    with CONTEXT.using(name_scopes=(*CONTEXT.name_scopes, name)):
        yield list(CONTEXT.name_scopes)


@contextmanager
def ipu(ipu: int | None) -> Iterator[int | None]:
    """Record new ops as belonging to this IPU. It changes no result."""
    with CONTEXT.using(ipu_id=ipu):
        yield ipu


@contextmanager
def io_tiles() -> Iterator[None]:
    """Record new ops as belonging to the IO tiles. It changes no result."""
    with CONTEXT.using(io_tile_set=True):
        yield


@contextmanager
def in_sequence(mode: bool | Literal["pass"] = True) -> Iterator[bool | None]:
    """Declare that new ops run in the order that they are made.

    Within such a block, `False` declares a set of ops that may run in any order among themselves,
    and `"pass"` ends the sequence. Ops always do run in the order made; the declaration is what
    allows a tensor to be both read and modified in place.
    """
    if mode is None:
        raise TypeError("`None` cannot be passed to `in_sequence`; use True, False or 'pass'.")
    if mode == "pass" and CONTEXT.graphs:
        CONTEXT.chains.pop(CONTEXT.graph, None)
    chains = {} if CONTEXT.in_sequence is None else CONTEXT.chains
    with CONTEXT.using(in_sequence=None if mode == "pass" else mode, chains=chains):
        yield CONTEXT.in_sequence


def op_debug_context(name: str | Callable[..., Any]) -> Any:
    """Decorate a function so that the ops that it adds are attributed to the line that calls it."""
    if not callable(name):
        return op_debug_context

    @functools.wraps(name)
    def attributed(*args: Any, **kwargs: Any) -> Any:
        with CONTEXT.using(source=CONTEXT.current_source()):
            return name(*args, **kwargs)

    return attributed


@contextmanager
def debug_context_frame_offset(i: int) -> Iterator[None]:
    """Attribute new ops to the line `i` calls further out."""
    with CONTEXT.using(source_frame_offset=CONTEXT.source_frame_offset + i):
        yield
