"""The engine's two programs, for a flat batch of a fixed number of tokens. Rows that it lacks are padding."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

import popxl
from abele.generation.attention import PagedAttention
from abele.generation.kv_cache import KVCache
from abele.generation.pages import pages_for
from abele.generation.stepping import FIRST_INPUTS, SAMPLING, TAKE_STEPS
from abele.network.layer import StoredLayer, product
from abele.network.network import Network
from abele.network.programs import NamedGraph, run_alike
from abele.network.stages import Stages
from popxl import Tensor, ops
from popxl_addons import host_store

MOST_SEQUENCES = MOST_STEPS = MOST_STOPS = 16
_ALIGNMENT = 64

Shapes = Mapping[str, tuple[int, ...]]


class Program:
    """Write to its `arrays`, and then `run` it. `build` takes them, the cache and the weights, by name.

    Each stream costs a run some microseconds, so the `integers` travel as one.
    """

    def __init__(
        self,
        network: Network,
        cache: KVCache,
        build: Callable[[Network, Mapping[str, Tensor]], Sequence[Tensor]],
        integers: Shapes,
        others: Mapping[str, np.ndarray],
    ) -> None:
        sizes = [math.prod(shape) for shape in integers.values()]
        joined = np.zeros(sum(sizes), np.int32)
        views = zip(integers.items(), np.split(joined, np.cumsum(sizes)[:-1]), strict=True)
        self.arrays = {name: view.reshape(shape) for (name, shape), view in views} | dict(others)

        ir = network.new_ir()
        with ir.main_graph, popxl.in_sequence():
            self._inputs = {
                popxl.h2d_stream(x.shape, popxl.dtype.as_dtype(x)): x for x in (joined, *others.values())
            }
            whole, *loaded = map(ops.host_load, self._inputs)
            parts = zip(integers.items(), ops.split(whole, sizes), strict=True)
            tensors = {name: part.reshape(shape) for (name, shape), part in parts}
            tensors |= dict(zip(others, loaded, strict=True)) | cache.variables() | network.variables()
            self._outputs = [host_store(output) for output in build(network, tensors)]
        self._session = network.session(ir)

    def run(self) -> list[np.ndarray]:
        results = run_alike(self._session, self._inputs)
        return [results[stream] for stream in self._outputs]


def prefill_program(network: Network, cache: KVCache, rows: int) -> Program:
    """Only fills the cache, so XLA drops the work that only the logits need."""

    def build(network: Network, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        _last_hidden_state(network, tensors, is_step=False)
        return []

    return Program(network, cache, build, _batch(cache, rows), {})


def step_program(network: Network, cache: KVCache, rows: int) -> Program:
    """Gives the outputs of `TAKE_STEPS`."""

    def logits(tensors: Mapping[str, Tensor]) -> list[Tensor]:
        stages, x = _last_hidden_state(network, tensors, is_step=True)
        return [stages.head(x)]

    def build(_: Network, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        inputs = {name: tensors[name] for name in (*FIRST_INPUTS, *tensors) if name not in SAMPLING}
        step = NamedGraph.trace("step", logits, inputs, by_ref=inputs)
        return TAKE_STEPS.apply(
            *(tensors[name] for name in SAMPLING), *inputs.values(), step=step.graph
        ).outputs

    sampling = {"limit": (), "stops": (MOST_STOPS,), "seeds": (rows, 2), "recent": (rows, MOST_STEPS)}
    logits_shape = rows, network.architecture.vocabulary
    others = {
        "options": np.zeros((rows, 8), np.float32),
        "bias": _aligned_zeros(logits_shape, np.float32),
        "counts": _aligned_zeros(logits_shape, np.int32),
    }
    return Program(network, cache, build, {**_batch(cache, rows), **sampling}, others)


def _batch(cache: KVCache, rows: int) -> Shapes:
    each = dict.fromkeys(("tokens", "positions", "slots", "lengths"), (rows,))
    return {**each, "table": (min(rows, MOST_SEQUENCES), pages_for(cache.longest))}


def _last_hidden_state(
    network: Network, tensors: Mapping[str, Tensor], is_step: bool
) -> tuple[Stages, Tensor]:
    """Products skip rows of zeros, and rows with no expert. Padding starts as zeros, but biases fill it."""
    is_padded = tensors["tokens"].shape[0] > 1
    has_biases = any(name.endswith(".bias") and "qkv" not in name for name in network.architecture.weights)

    def project(layer: StoredLayer, role: str, x: Tensor, experts: Tensor | None) -> Tensor:
        slots = layer.tensors.get("slots", tensors["slots"])
        if is_padded and experts is not None:
            experts = _with_padding(experts, slots, -1)
        elif is_padded and has_biases:
            x = _with_padding(x, slots, 0)
        return product(layer, role, x, experts)

    attention = PagedAttention(tensors, is_step, network.int8_activations)
    stages = Stages(network, tensors, attention, project)
    positions = stages.positions(tensors["positions"], tensors["lengths"])
    x = stages.embed(tensors["tokens"], positions)
    return stages, stages.blocks(_with_padding(x, tensors["slots"], 0) if is_padded else x, positions)


def _with_padding(x: Tensor, slots: Tensor, value: int) -> Tensor:
    """`x`, whose entries are those of each token in turn, with `value` for those of padding."""
    is_real = ops.greater(slots, popxl.constant(-1)).reshape((-1, 1))
    return ops.where(is_real, x.reshape((slots.shape[0], -1)), popxl.constant(value, x.dtype)).reshape(
        x.shape
    )


def _aligned_zeros(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """A CPU reads these in place, so rows that are never used cost nothing."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
