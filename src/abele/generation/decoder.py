"""The programs that generate: one reads a chunk of a prompt, and one takes a step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import popxl
from abele.architectures.attention import AttentionSpec
from abele.network.network import Network
from abele.network.programs import run_alike
from abele.network.stages import Stages
from abele_kernels import cached_attention, store_in_cache
from popxl import Tensor, ops
from popxl.extend import Primitive
from popxl_addons import host_store

_CHUNK = 64


def _lower(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    *,
    spec: AttentionSpec,
    **given: jax.Array,
) -> list[jax.Array]:
    cos, sin = (given.get(name, jnp.zeros((len(q), 0), jnp.float32)) for name in ("cos", "sin"))
    place = given["layer"], given["start"]
    q, keys, values = store_in_cache(jnp.concatenate([q, k, v], axis=1), cos, sin, keys, values, *place)
    options = {"window": spec.window, "soft_cap": spec.soft_cap, "alibi_slopes": given.get("slopes")}
    return [cached_attention(q, keys, values, *place, scale=spec.scale, **options), keys, values]  # type: ignore[arg-type]


_CACHED_ATTENTION = Primitive(
    "CachedAttention", lambda q, *_, **__: q.spec, _lower, modifies=lambda op, effects: (3, 4)
)


@dataclass(frozen=True)
class _CachedAttention:
    keys: Tensor
    values: Tensor
    start: Tensor

    def operands(self, layer: int) -> Mapping[str, Tensor]:
        return {"keys": self.keys, "values": self.values, "start": self.start, "layer": popxl.constant(layer)}

    def __call__(
        self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, given: Mapping[str, Tensor]
    ) -> Tensor:
        own = {name: given[name] for name in ("layer", "start", "cos", "sin", "slopes") if name in given}
        return _CACHED_ATTENTION(q, k, v, given["keys"], given["values"], spec=spec, **own)


class _Program:
    def __init__(self, network: Network, cache: Sequence[popxl.SharedStorage], length: int) -> None:
        ir = network.new_ir()
        with ir.main_graph, popxl.in_sequence():
            self._request = popxl.h2d_stream((length + 2,), popxl.int32)
            tokens, start, count = ops.split(ops.host_load(self._request), [length, 1, 1])
            keys, values = map(popxl.variable, cache)
            stages = Stages(network, network.variables(), _CachedAttention(keys, values, start.reshape(())))
            positions = stages.positions(
                start + popxl.constant(np.arange(length, dtype=np.int32)), start + count
            )
            x = stages.blocks(stages.embed(tokens, positions), positions)
            self._logits = host_store(stages.head(ops.gather(x, count - 1)).reshape((-1,)))
        self._session = network.session(ir)

    def __call__(self, tokens: Sequence[int], start: int) -> np.ndarray:
        request = np.zeros(self._request.shape, np.int32)
        request[: len(tokens)], request[-2:] = tokens, (start, len(tokens))
        return run_alike(self._session, {self._request: request})[self._logits]


class Decoder:
    """Gives the logits that follow up to `capacity` tokens, keeping their keys and values on the device."""

    def __init__(self, network: Network, capacity: int) -> None:
        self.capacity = capacity
        self.tokens: list[int] = []
        size = network.architecture
        # The padding of the last chunk is written too.
        shape = (size.layers, network.kv_heads, capacity + _CHUNK, size.head_width)
        dtype = popxl.float16 if network.is_quantised else popxl.float32
        cache = [popxl.SharedStorage.empty(shape, dtype) for _ in range(2)]
        self._step, self._prefill = (_Program(network, cache, length) for length in (1, _CHUNK))

    def restart(self, tokens: Sequence[int]) -> int:
        """Forget what `tokens` does not start with, and its last token. Returns how many tokens remain."""
        pairs = zip(self.tokens, tokens[:-1], strict=False)
        shared = next((i for i, (a, b) in enumerate(pairs) if a != b), len(tokens) - 1)
        del self.tokens[shared:]
        return len(self.tokens)

    def append(self, tokens: Sequence[int]) -> np.ndarray:
        """Take one or more tokens, and give the float32 logits `(vocabulary,)` of the next."""
        for start in range(0, len(tokens), _CHUNK):
            chunk = tokens[start : start + _CHUNK]
            logits = (self._step if len(chunk) == 1 else self._prefill)(chunk, len(self.tokens))
            self.tokens += chunk
        return logits
