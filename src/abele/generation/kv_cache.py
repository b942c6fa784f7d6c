"""The keys and values of every sequence, on the device, where all of a model's programs share them."""

import contextlib
import functools
import os
from collections.abc import Callable

import jax
import numpy as np
from jax import lax

import popxl
from abele._instances import from_first
from abele.errors import AbeleError
from abele.generation.page_format import PageFormat
from abele.generation.pages import PAGE_SIZE, Pages, pages_for
from abele.network.programs import run_alike
from popxl import Tensor, ops
from popxl.extend import Primitive, require_memory
from popxl.utils import readable

# Without a stated budget, the prefix cache keeps a context's worth of idle tokens, within these bounds.
_FEWEST_IDLE_TOKENS, _MOST_IDLE_TOKENS = 4096, 32768


class KVCache:
    """Room for `capacity` tokens, in `pages` that on a CPU take memory only once they are written.

    `budget` is in bytes. By default there is room for so many whole `sequences`, in at most half the memory.
    """

    def __init__(self, form: PageFormat, budget: int | None, sequences: int) -> None:
        self._network = network = form.network
        architecture, page_bytes = network.architecture, form.nbytes
        if budget is None:
            usual = functools.partial(_usual_pages, sequences * pages_for(architecture.context), page_bytes)
            count = usual() if network.replicas == 1 else from_first(usual)
            self._most_idle = pages_for(
                min(max(architecture.context, _FEWEST_IDLE_TOKENS), _MOST_IDLE_TOKENS)
            )
        elif budget < page_bytes:
            raise AbeleError(
                f"This model's KV cache needs at least {readable(page_bytes)}, not {budget} bytes."
            )
        else:
            require_memory(budget, "The KV cache")
            count = self._most_idle = budget // page_bytes
        self.capacity, self.token_bytes = count * PAGE_SIZE, page_bytes // PAGE_SIZE
        self.longest = min(architecture.context, self.capacity)
        replicas = (network.replicas,) if network.replicas > 1 else ()
        self._storages = {
            name: popxl.SharedStorage.empty((*replicas, count, *shape), dtype)
            for name, (shape, dtype) in form.parts.items()
        }
        self.pages = Pages(count, self._most_idle, self._copy)

    def variables(self) -> dict[str, Tensor]:
        """The parts of a `PagedCache`, as variables of the current Ir."""
        alone = popxl.gir().replica_grouping(group_size=1) if self._network.replicas > 1 else None
        return {
            name: popxl.variable(s, name=name, replica_grouping=alone) for name, s in self._storages.items()
        }

    def clear(self) -> None:
        """Forget every sequence, and give the memory back."""
        for storage in self._storages.values():
            storage.clear()
        self.pages = Pages(self.pages.count, self._most_idle, self._copy)

    def _copy(self, source: int, target: int) -> None:
        self._copier(np.array([source, target], np.int32))

    @functools.cached_property
    def _copier(self) -> Callable[[np.ndarray], object]:
        ir = self._network.new_ir()
        with ir.main_graph, popxl.in_sequence():
            stream = popxl.h2d_stream((2,), popxl.int32)
            indices = ops.host_load(stream)
            for variable in self.variables().values():
                _COPY_PAGE(variable, indices)
        session = self._network.session(ir)
        return lambda indices: run_alike(session, {stream: indices})


def _usual_pages(wanted: int, page_bytes: int) -> int:
    """The number is a part of every program, so it follows the memory that is free only by halves."""
    device = jax.local_devices()[0].memory_stats() or {}
    memory = device.get("bytes_limit") or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    count = min(wanted, memory // 2 // page_bytes)
    while count > 1:
        # The weights and a step's own arrays need room too.
        with contextlib.suppress(MemoryError):
            require_memory(3 * count * page_bytes // 2, "The KV cache")
            return count
        count //= 2
    return 1


def _copy_page(part: jax.Array, indices: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(part, lax.dynamic_index_in_dim(part, indices[0]), indices[1], 0)


_COPY_PAGE = Primitive("CopyPage", lambda part, _: part.spec, _copy_page, in_place=True)
