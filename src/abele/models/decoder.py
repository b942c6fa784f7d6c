"""The program that generates, a few tokens a run."""

from collections.abc import Collection, Sequence

import numpy as np

import popxl
from abele.models import programs
from abele.models.network import Network
from abele.models.sampling import Sampler
from abele.models.stepping import take_steps
from popxl import Tensor, ops
from popxl_addons import Module, NamedTensors, host_store

# How many tokens of a prompt one run takes. More would be wasted on the padding of short prompts.
_CHUNK = 64
# A run takes as many steps as read this many bytes of weights, so that text still flows.
_BYTES_A_RUN, _MOST_STEPS = 2**31, 16
_NO_DRAWS = np.zeros((0, 2))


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
    to a chunk of tokens into the cache, if it is given any, takes a step with one more, and may go on
    with tokens that it draws, as far as one of `stops`.
    """

    def __init__(self, network: Network, capacity: int, stops: Collection[int] = ()) -> None:
        self.capacity = capacity
        self.tokens: list[int] = []
        self._steps = min(_MOST_STEPS, _BYTES_A_RUN // network.weight_bytes + 1)
        size = network.architecture
        # The padding of the last chunk is written too.
        shape = (size.layers, size.kv_heads, capacity + _CHUNK, size.head_width)
        empty = np.zeros(shape, np.float16 if network.is_quantised else np.float32)

        ir = network.new_ir()
        with ir.main_graph, popxl.in_sequence():
            weights = network.variables()
            variables = [popxl.variable(empty, name=name) for name in ("keys", "values")]
            self._request = popxl.h2d_stream((_CHUNK + 4,), popxl.int32)
            self._draws = popxl.h2d_stream((_MOST_STEPS + 1, 2), popxl.float32)
            chunk, token, *numbers = ops.split(ops.host_load(self._request), [_CHUNK, 1, 1, 1, 1])
            start, count, steps = (number.reshape(()) for number in numbers)
            draws = ops.host_load(self._draws)
            temperature, uniforms = draws[0, 0], draws[1:]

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
            inputs, stops = [token, start + count, *cache], [t for t in stops if 0 <= t < size.vocabulary]
            taken, logits, *stepped = take_steps(
                step.bind(weights), inputs, steps, temperature, uniforms, sorted(stops)
            )
            for variable, updated in zip(variables, stepped, strict=True):
                ops.var_updates.copy_var_update_(variable, updated)
            self._taken, self._logits = host_store(taken), host_store(logits.reshape((-1,)))
        self._session = programs.attached_session(ir, network.int8_activations)
        # Brings the mapped weights into memory, so that no prompt is timed with that.
        self._run([0])
        self.tokens.clear()

    def restart(self, tokens: Sequence[int]) -> int:
        """Forget what `tokens` does not start with, and its last token. Returns how many tokens remain."""
        pairs = zip(self.tokens, tokens[:-1], strict=False)
        shared = next((i for i, (a, b) in enumerate(pairs) if a != b), len(tokens) - 1)
        del self.tokens[shared:]
        return len(self.tokens)

    def append(self, tokens: Sequence[int]) -> np.ndarray:
        """Take one or more tokens, and give the float32 logits `(vocabulary,)` of the next."""
        self._require_room(len(tokens))
        for start in range(0, len(tokens), _CHUNK + 1):
            logits = self._run(tokens[start : start + _CHUNK + 1])
        return logits

    def extend(self, token: int, sampler: Sampler, most: int) -> np.ndarray:
        """Append `token` and some that `sampler` would draw after it, up to `most` in all."""
        self._require_room(most)
        return self._run([token], sampler.temperature, sampler.uniforms(min(most, self._steps) - 1))

    def _require_room(self, count: int) -> None:
        if not 0 < count <= self.capacity - len(self.tokens):
            raise ValueError(f"{count} tokens cannot follow {len(self.tokens)} of {self.capacity}.")

    def _run(
        self, tokens: Sequence[int], temperature: float = 0, uniforms: np.ndarray = _NO_DRAWS
    ) -> np.ndarray:
        request, draws = np.zeros(self._request.shape, np.int32), np.zeros(self._draws.shape, np.float32)
        *known, last = tokens
        request[: len(known)] = known
        request[_CHUNK:] = last, len(self.tokens), len(known), 1 + len(uniforms)
        draws[0], draws[1 : 1 + len(uniforms)] = temperature, uniforms
        results = programs.run_alike(self._session, {self._request: request, self._draws: draws})
        self.tokens += known + [token for token in results[self._taken].tolist() if token >= 0]
        return results[self._logits]
