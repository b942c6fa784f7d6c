"""Where mutation becomes values: the current contents of each tensor as a graph is lowered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from popxl._ir.deferred import Value, dense
from popxl._ir.op import Op
from popxl._ir.tensor import Tensor


@dataclass(eq=False, slots=True)
class _Place:
    """Storage of its own or, with `view`, a window on other places, whose value is None once they change."""

    value: Value | None
    view: Op | None = None
    sources: list[_Place] = field(default_factory=list)
    windows: list[_Place] = field(default_factory=list)
    # The places under a view that own storage, and whether it reaches one of them along two paths.
    owners: frozenset[_Place] = frozenset()
    may_repeat: bool = False


class Storage:
    """`first_value` supplies tensors that no op has made, and `evaluate` lowers a view again."""

    def __init__(
        self, first_value: Callable[[Tensor], Value], evaluate: Callable[[Op, list[Value]], Value]
    ) -> None:
        self._first_value = first_value
        self._evaluate = evaluate
        self._places: dict[Tensor, _Place] = {}

    def define(self, tensor: Tensor, value: Value) -> None:
        """Give `tensor` storage of its own."""
        self._places[tensor] = _Place(value)

    def define_alias(self, tensor: Tensor, target: Tensor) -> None:
        """Make `tensor` another handle to the storage of `target`."""
        self._places[tensor] = self._place(target)

    def define_view(self, op: Op, value: Value) -> None:
        """Make the output of `op` a window on its inputs."""
        place = _Place(value, op, [self._place(t) for t in op.inputs])
        owners = [owner for source in place.sources for owner in source.owners or [source]]
        place.owners = frozenset(owners)
        place.may_repeat = len(place.owners) < len(owners) or any(s.may_repeat for s in place.sources)
        for source in place.sources:
            source.windows.append(place)
        self._places[op.output] = place

    def read(self, tensor: Tensor) -> Value:
        """The present contents of `tensor`."""
        return self._read(self._place(tensor))

    def write(self, tensor: Tensor, value: Value) -> None:
        """Overwrite `tensor`, and with it all that overlaps it."""
        target = self._place(tensor)
        # An element that is reached twice must take the value that was written, and not its stale twin.
        written = jnp.ones(tensor.shape, bool) if target.may_repeat else None
        # Depth first: of two windows on one tensor, the second must see what the first has written.
        pending = [(target, value, written)]
        while pending:
            place, value, written = pending.pop()
            if place.view is None:
                if written is not None:
                    value = jnp.where(written, dense(value), dense(self._read(place)))
                self._outdate_windows(place)
                place.value = value
                continue
            old = [dense(self._read(source)) for source in place.sources]
            values = _write_back(place.view, dense(value), old)
            masks: Sequence[jax.Array | None] = [None] * len(old)
            if written is not None:
                masks = _write_back(place.view, written, [jnp.zeros(x.shape, bool) for x in old])
            pending += reversed(list(zip(place.sources, values, masks, strict=True)))

    def _place(self, tensor: Tensor) -> _Place:
        if tensor not in self._places:
            self.define(tensor, self._first_value(tensor))
        return self._places[tensor]

    def _read(self, wanted: _Place) -> Value:
        pending = [wanted]
        while wanted.value is None:
            place = pending[-1]
            outdated = [source for source in place.sources if source.value is None]
            if outdated:
                pending.append(outdated[0])
            else:
                assert place.view is not None
                place.value = self._evaluate(place.view, [self._read(source) for source in place.sources])
                pending.pop()
        return wanted.value

    @staticmethod
    def _outdate_windows(changed: _Place) -> None:
        pending = list(changed.windows)
        while pending:
            place = pending.pop()
            if place.value is not None:
                place.value = None
                pending += place.windows


def _write_back(view: Op, new: jax.Array, old: list[jax.Array]) -> Sequence[jax.Array]:
    assert view.primitive.write_back is not None
    return view.primitive.write_back(new, *old, **view.attrs)
