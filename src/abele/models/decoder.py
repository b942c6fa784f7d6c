"""The program that generates, a token at a time."""

from collections.abc import Sequence

import numpy as np

import popxl
from abele.models import programs
from abele.models.network import Network
from popxl import Tensor, ops
from popxl_addons import Module, NamedTensors, host_store

# How many tokens of a prompt one run takes. More would be wasted on the padding of short prompts.
_CHUNK = 64


class _Prefill(Module):
    """Fills the cache. The logits are unused, so XLA drops the work that only they need."""

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.model = model

    def build(self, tokens: Tensor, start: Tensor, *cache: Tensor) -> tuple[Tensor, ...]:
        return self.model(tokens, start, *cache)[1:]


class Decoder:
    """Gives the logits that follow up to `capacity` tokens, keeping their keys and values on the device.

    Sessions cannot share a variable, so one program both reads prompts and takes steps. A run puts up
    to a chunk of tokens into the cache, if it is given any, and then takes a step with one more.
    """

    def __init__(self, network: Network, capacity: int) -> None:
        self.capacity = capacity
        self.tokens: list[int] = []
        size = network.architecture
        # The padding of the last chunk is written too.
        shape = (size.layers, size.kv_heads, capacity + _CHUNK, size.head_width)
        empty = np.zeros(shape, np.float16 if network.is_quantised else np.float32)

        ir = network.new_ir()
        with ir.main_graph, popxl.in_sequence():
            weights = network.variables()
            variables = [popxl.variable(empty, name=name) for name in ("keys", "values")]
            self._request = popxl.h2d_stream((_CHUNK + 3,), popxl.int32)
            chunk, token, start, count = ops.split(ops.host_load(self._request), [_CHUNK, 1, 1, 1])
            start, count = start.reshape(()), count.reshape(())

            _, prefill = _Prefill(network.module()).create_graph(chunk, start, *variables)
            # The work is in the then-branch: in the other, XLA would copy the whole cache.
            cache = ops.conditional(
                ops.greater(count, popxl.constant(0)),
                prefill.graph,
                ir.create_graph(lambda keys, values: (keys, values), *variables),
                then_inputs=[chunk, start, *variables],
                else_inputs=variables,
                then_inputs_dict=prefill.bind(NamedTensors(model=weights)).args,
            )
            _, step = network.module().create_graph(token, start, *cache)
            logits, *stepped = step.bind(weights).call(token, start + count, *cache)
            for variable, updated in zip(variables, stepped, strict=True):
                ops.var_updates.copy_var_update_(variable, updated)
            self._logits = host_store(logits.reshape((-1,)))
        self._session = programs.attached_session(ir, network.int8_activations)
        # Brings the mapped weights into memory, so that no prompt is timed with that.
        self._run([0])

    def restart(self, tokens: Sequence[int]) -> int:
        """Forget what `tokens` does not start with, and its last token. Returns how many tokens remain."""
        pairs = zip(self.tokens, tokens[:-1], strict=False)
        shared = next((i for i, (a, b) in enumerate(pairs) if a != b), len(tokens) - 1)
        del self.tokens[shared:]
        return len(self.tokens)

    def append(self, tokens: Sequence[int]) -> np.ndarray:
        """Take one or more tokens, and give the float32 logits `(vocabulary,)` of the next."""
        if not 0 < len(tokens) <= self.capacity - len(self.tokens):
            raise ValueError(f"{len(tokens)} tokens cannot follow {len(self.tokens)} of {self.capacity}.")
        for start in range(0, len(tokens), _CHUNK + 1):
            part = tokens[start : start + _CHUNK + 1]
            logits = self._run(part)
            self.tokens += part
        return logits

    def _run(self, tokens: Sequence[int]) -> np.ndarray:
        request = np.zeros(_CHUNK + 3, np.int32)
        count = len(tokens) - 1
        request[:count] = tokens[:count]
        request[_CHUNK:] = tokens[count], len(self.tokens), count
        return programs.run_alike(self._session, self._request, request, self._logits)
