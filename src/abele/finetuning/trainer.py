"""The programs that take a training step and that measure a loss."""

from dataclasses import dataclass
from typing import Self

import numpy as np

import popxl
from abele._instances import own_replicas, shared_ir
from abele.finetuning.data import Windows
from abele.finetuning.loops import Tensors, entry, fold
from abele.finetuning.passes import Passes
from abele.finetuning.trainable import Arrays, Trainable
from abele.network.programs import Function, attached_session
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
    def initial(cls, model: Trainable, seed: int) -> Self:
        """A random A and a zero B, so that the adapter starts with no effect."""
        stacks, first, second = (model.zeros() for _ in cls.GROUPS)
        generator = np.random.default_rng(seed)
        for role, lora in model.terms.items():
            a, bound = stacks[f"{role}.lora_a"], lora.inputs**-0.5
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
        model: Trainable,
        state: State,
        *,
        context: int,
        batch_size: int,
        learning_rate: float,
        replicas: int = 1,
        low_memory: bool = False,
        int8_activations: bool = False,
    ) -> None:
        self._steps, self._replicas = state.step, replicas
        ir = shared_ir(replicas)
        with ir.main_graph, popxl.in_sequence():
            shape = (batch_size // replicas, context)
            self._inputs = [popxl.h2d_stream(shape, dtype) for dtype in (popxl.int32, popxl.float32)]
            variables = NamedTensors.from_dict(
                {n: popxl.variable(x, name=n) for n, x in state.arrays().items()}
            )
            tokens, shares = map(ops.host_load, self._inputs)
            sums = _summed(model, tokens, shares, variables.adapter.to_dict(), low_memory)
            means = {name: ops.collectives.replicated_all_reduce(t, "mean") for name, t in sums.items()}
            self._loss = host_store(means.pop("loss"))
            _update(variables, means, state.step, learning_rate)
        self._variables = variables.to_dict()
        self._own_replicas = own_replicas(ir)
        self._session = attached_session(ir, int8_activations)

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
        """A copy of the state so far."""
        arrays = self._session.get_tensors_data(self._variables.values())
        return State.from_arrays(self._steps, {name: arrays[t].copy() for name, t in self._variables.items()})


class MeanLoss:
    """The mean loss of the counted tokens of some windows, with the adapter whose variables are `stacks`."""

    def __init__(self, model: Trainable, context: int) -> None:
        zeros = model.zeros()
        self._names = list(zeros)

        def build(tokens: Tensor, shares: Tensor, *stacks: Tensor) -> list[Tensor]:
            passes = Passes(
                model, model.network.variables(), dict(zip(zeros, stacks, strict=True)), low_memory=True
            )
            return [passes.loss(tokens, shares)]

        window = np.zeros(context, np.int32), np.zeros(context, np.float32)
        self._loss = Function(build, [*window, *zeros.values()])

    def __call__(self, stacks: Arrays, windows: Windows) -> float:
        adapter = [stacks[name] for name in self._names]
        return sum(
            float(self._loss(*w, *adapter)[0]) for w in zip(windows.tokens, windows.shares(), strict=True)
        )


def _summed(model: Trainable, tokens: Tensor, shares: Tensor, stacks: Tensors, low_memory: bool) -> Tensors:
    """The "loss" of this replica's windows, and the gradients of `stacks`."""
    weights = model.network.variables()

    def add_window(index: Tensor, given: Tensors) -> Tensors:
        passes = Passes(model, given, {name: given[name] for name in stacks}, low_memory)
        before = {name: given[f"sum.{name}"] for name in stacks}
        loss, after = passes.gradients(entry(given["tokens"], index), entry(given["shares"], index), before)
        return {f"sum.{name}": t for name, t in {"loss": given["sum.loss"] + loss, **after}.items()}

    shapes = {"loss": (), **{name: stack.shape for name, stack in stacks.items()}}
    zeros = {f"sum.{name}": ops.init(shape, popxl.float32) for name, shape in shapes.items()}
    sums = fold(tokens.shape[0], add_window, zeros, {"tokens": tokens, "shares": shares, **weights, **stacks})
    return {name: sums[f"sum.{name}"] for name in shapes}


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
