"""Freeing the host copies of Irs that were dropped.

An Ir refers to itself, so only Python's collector frees it. That counts objects and not bytes, and would
let hundreds of large ones pile up.
"""

import gc

from popxl._compiler.program import Program
from popxl._ir.tensor import HostBacked

# Copying this much takes about as long as a collection.
_WORTH_COLLECTING = 2**26
_bytes_since_collecting = 0


def collect_if_due(program: Program) -> None:
    """Count the host copies of a new session's program, and collect once there are enough."""
    global _bytes_since_collecting
    held: list[HostBacked] = [t for graph in program.graphs for t in graph.constants]
    held += [v for v in program.variables if v._memmap_arr is None and v._storage is None]
    _bytes_since_collecting += sum(t._data.nbytes for t in held)
    if _bytes_since_collecting >= _WORTH_COLLECTING:
        _bytes_since_collecting = 0
        gc.collect()
