"""The programs that take a training step and that measure a loss."""

from dataclasses import dataclass
from typing import Self

import numpy as np

import popxl
from abele._instances import own_replicas, shared_ir
from abele.finetuning.data import Windows
from abele.finetuning.frozen import Arrays, Frozen
from abele.finetuning.loops import Tensors, entry, fold, prefixed
from abele.finetuning.passes import Passes
from abele.models import adapter, programs
from popxl import Tensor, ops
from popxl_addons import NamedTensors, host_store
from popxl_addons.optimizers import AdamOptimizerStep

_LARGEST_GRADIENT_NORM = 1.0
_ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0, "first_order_dtype": popxl.float32}


@dataclass(frozen=True)
class State:
    """The adapter's stacks and Adam's two moments of each, by the same names, after `step` steps."""

    step: int
    adapter: Arrays
    first_order: Arrays
    second_order: Arrays

    GROUPS = ("adapter", "first_order", "second_order")

    @classmethod
    def initial(cls, model: Frozen, seed: int) -> Self:
        """A random A and a zero B, so that the adapter starts with no effect."""
        stacks, first, second = (adapter.zeros(model.architecture, model.low_ranks) for _ in cls.GROUPS)
        generator = np.random.default_rng(seed)
        for role, low_rank in model.low_ranks.items():
            a, bound = stacks[f"{role}.lora_a"], low_rank.inputs**-0.5
            a[...] = generator.uniform(-bound, bound, a.shape)
        return cls(0, stacks, first, second)

    @classmethod
    def from_arrays(cls, step: int, arrays: Arrays) -> Self:
        """The inverse of `arrays`."""
        groups: dict[str, dict[str, np.ndarray]] = {group: {} for group in cls.GROUPS}
        for key, array in arrays.items():
            group, _, name = key.partition(".")
            groups[group][name] = array
        return cls(step, **groups)

    def arrays(self) -> dict[str, np.ndarray]:
        """Every array, as "GROUP.NAME"."""
        return {f"{group}.{name}": x for group in self.GROUPS for name, x in getattr(self, group).items()}


class Trainer:
    """Takes Adam steps from `state`, each on `batch_size` windows that `replicas` share equally."""

    def __init__(
        self,
        model: Frozen,
        state: State,
        *,
        context: int,
        batch_size: int,
        learning_rate: float,
        replicas: int = 1,
        low_memory: bool = False,
    ) -> None:
        self._steps, self._replicas = state.step, replicas
        ir = shared_ir(replicas)
        with ir.main_graph, popxl.in_sequence():
            shape = (batch_size // replicas, context)
            self._inputs = [popxl.h2d_stream(shape, dtype) for dtype in (popxl.int32, popxl.float32)]
            arrays = state.arrays()
            variables = programs.variables(arrays, arrays.__getitem__)
            weights = _weights(model, variables.adapter.to_dict())
            tokens, shares = map(ops.host_load, self._inputs)
            sums = _summed(Passes(model, low_memory), tokens, shares, weights, list(state.adapter))
            means = {name: ops.collectives.replicated_all_reduce(t, "mean") for name, t in sums.items()}
            self._loss = host_store(means.pop("loss"))
            _update(variables, means, state.step, learning_rate)
        self._variables = variables.to_dict()
        self._own_replicas = own_replicas(ir)
        self._session = programs.attached_session(ir)

    def step(self, batch: Windows) -> float:
        """Take a step. Returns the mean loss of the batch's counted tokens before that."""
        # Replicas may count different numbers of tokens, so each is weighted against the whole batch.
        shares = batch.shares() * np.float32(self._replicas)
        inputs = zip(self._inputs, (batch.tokens, shares), strict=True)
        results = self._session.run(
            {stream: x.reshape(self._replicas, *stream.shape)[self._own_replicas] for stream, x in inputs}
        )
        self._steps += 1
        return float(results[self._loss].flat[0])

    def state(self) -> State:
        """The state so far. The next call overwrites its arrays."""
        arrays = self._session.get_tensors_data(self._variables.values())
        return State.from_arrays(self._steps, {name: arrays[t] for name, t in self._variables.items()})


def mean_loss(model: Frozen, stacks: Arrays, windows: Windows) -> float:
    """The mean loss of the counted tokens of `windows`, with the adapter whose variables are `stacks`."""
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        streams = [popxl.h2d_stream(windows.tokens.shape[1:], t) for t in (popxl.int32, popxl.float32)]
        weights = _weights(model, programs.variables(stacks, stacks.__getitem__).to_dict())
        tokens, shares = map(ops.host_load, streams)
        loss = host_store(Passes(model, low_memory=True).loss(tokens, shares, weights))
    session = programs.attached_session(ir)
    inputs = zip(windows.tokens, windows.shares(), strict=True)
    return sum(float(session.run(dict(zip(streams, window, strict=True)))[loss]) for window in inputs)


def _weights(model: Frozen, stacks: Tensors) -> Tensors:
    frozen = {name: popxl.variable(array, name=name) for name, array in model.arrays.items()}
    return frozen | prefixed("layers", stacks)


def _summed(passes: Passes, tokens: Tensor, shares: Tensor, weights: Tensors, names: list[str]) -> Tensors:
    """The "loss" of this replica's windows, and the gradients of `names`."""

    def add_window(index: Tensor, given: Tensors) -> Tensors:
        window = entry(given["tokens"], index), entry(given["shares"], index)
        own, before = {name: given[name] for name in weights}, {name: given[name] for name in names}
        loss, after = passes.gradients(*window, own, before)
        return {"loss": given["loss"] + loss, **after}

    shapes = {"loss": (), **{name: weights[f"layers.{name}"].shape for name in names}}
    zeros = {name: ops.init(shape, popxl.float32) for name, shape in shapes.items()}
    return fold(tokens.shape[0], add_window, zeros, {"tokens": tokens, "shares": shares, **weights})


def _update(variables: NamedTensors, gradients: Tensors, step: int, learning_rate: float) -> None:
    norm = ops.sqrt(ops.sum(ops.concat([ops.sumsquare(t).reshape((1,)) for t in gradients.values()])))
    # As a variable, it is no part of the compiled program, which is then cached for every rate.
    rate = popxl.variable(learning_rate, popxl.float32, name="learning_rate")
    for name, gradient in gradients.items():
        stack = variables.adapter[name]
        _, adam = AdamOptimizerStep().create_graph(
            stack,
            gradient,
            lr=rate,
            global_norm=norm,
            global_norm_max=_LARGEST_GRADIENT_NORM,
            **_ADAM,
        )
        moments = {group: variables[group][name] for group in ("first_order", "second_order")}
        count = popxl.variable(step, popxl.float32, name=f"step.{name}")
        adam.bind(NamedTensors(step=count, **moments)).call(stack, gradient, rate, norm)
