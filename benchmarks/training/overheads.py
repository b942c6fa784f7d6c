"""What a run costs beyond its arithmetic."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial

import jax
import numpy as np

import popxl
from benchmarks.measure import Result, in_turns, timer
from benchmarks.training.programs import running, streamed
from popxl import Tensor, ops
from popxl_addons.layers import LayerNorm
from popxl_addons.layers.layer_norm_distributed import LayerNormDistributed

ENTRY = 256
# Buffers of 16 KB and of 256 MB.
FEW, MANY = 16, 2**18
# A cost that grew with the buffer would be thousands of times larger; this much is noise.
SAME_COST = 1 / 1.5
NORMALISED = (1024, 4096)
REPLICAS = 4

Runs = Mapping[str, AbstractContextManager[Callable[[], object]]]


def _compared(work: str, runs: Runs, rounds: int, target: float) -> Result:
    """The first of two runs against the second."""
    with ExitStack() as sessions:
        times = in_turns({name: timer(sessions.enter_context(run)) for name, run in runs.items()}, rounds)
    (_, ours), (name, peer) = times.items()
    return Result(work, f"{1e6 * ours:,.0f} µs", f"{name}: {1e6 * peer:,.0f} µs", peer / ours, target)


def trivial_run(rounds: int) -> Iterator[Result]:
    x = np.ones(16, np.float32)
    bare = jax.jit(lambda x: x + 1)
    ir, inputs = streamed(lambda x: x + 1, x)
    with popxl.Session(ir, "ipu_model") as session:
        runs = {"ours": partial(session.run, inputs), "`jax.jit`": lambda: np.asarray(bare(x))}
        yield _compared("`Session.run` of `x + 1`", {k: nullcontext(v) for k, v in runs.items()}, rounds, 0.5)


def _update_in_place(entries: int, index: Tensor) -> Tensor:
    table = popxl.variable(np.zeros((entries, ENTRY), np.float32))
    entry = ops.dynamic_slice(table, index, [0], [1], True)
    ops.dynamic_update_(table, index, entry + 1, [0], [1], True)
    return entry


def _update_remote(entries: int, index: Tensor) -> Tensor:
    buffer = popxl.remote_buffer((ENTRY,), popxl.float32, entries)
    entry = ops.remote_load(buffer, index)
    ops.remote_store(buffer, index, entry + 1)
    return entry


def single_entries(rounds: int) -> Iterator[Result]:
    cases = {
        "`dynamic_slice` and `dynamic_update_`": (_update_in_place, np.array([3], np.uint32)),
        "`remote_load` and `remote_store`": (_update_remote, np.array(3, np.uint32)),
    }
    for name, (build, index) in cases.items():
        runs = {f"of {entries}": running(partial(build, entries), index) for entries in (MANY, FEW)}
        yield _compared(f"{name} of one entry of {MANY:,}", runs, rounds, SAME_COST)


def _normalise(layer: type[LayerNorm | LayerNormDistributed], x: Tensor) -> Tensor:
    variables, graph = layer().create_graph(x)
    return graph.bind(variables.init()).call(x)[0]


def layer_norm(rounds: int) -> Iterator[Result]:
    x = np.random.default_rng(0).standard_normal(NORMALISED, np.float32)
    shards = np.stack(np.split(x, REPLICAS, axis=1))
    runs = {
        "ours": running(partial(_normalise, LayerNormDistributed), shards, replicas=REPLICAS),
        "`LayerNorm`": running(partial(_normalise, LayerNorm), x),
    }
    yield _compared(f"`LayerNormDistributed` of {NORMALISED} on {REPLICAS} replicas", runs, rounds, 1 / 1.5)
