"""Train a small byte-level GPT on a text file, laid out as a model too large for one device would be.

Each layer is split over the replicas of a tensor-parallel group, and the groups see different data.
Weights and Adam's state are sharded, and stay in remote buffers. Training goes in phases: one layer
is loaded, and runs over all the micro-batches before the next is. Only each layer's input is kept
for the backward pass, which computes the rest again.

    python examples/train_gpt.py book.txt --steps 200 --checkpoint checkpoints/gpt
    abele run --instances 2 examples/train_gpt.py book.txt --steps 200
"""

import argparse
import unicodedata
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

import numpy as np

import popdist
import popxl
import popxl_addons as addons
from popxl import Tensor, ops
from popxl_addons import NamedTensors, RemoteHandle
from popxl_addons.array_munging import squeeze_safe, tensor_parallel_input
from popxl_addons.layers import Embedding, LayerNorm, Linear
from popxl_addons.ops.cross_entropy_sharded_loss import cross_entropy_sharded_loss
from popxl_addons.ops.replicated_all_reduce_TP import (
    replicated_all_reduce_identical_grad_inputs,
    replicated_all_reduce_identical_inputs,
)
from popxl_addons.optimizers import AdamOptimizerStep
from popxl_addons.patterns import apply_pre_alias_patterns
from popxl_addons.remote import load_remote, store_remote
from popxl_addons.rts import (
    gather_replica_sharded_tensor,
    reduce_replica_sharded_tensor,
    replica_sharded_spec,
)

VOCABULARY = 256


@dataclass(frozen=True)
class Config:
    layers: int = 2
    width: int = 64
    heads: int = 4
    sequence: int = 64
    micro_batch: int = 4
    micro_batches: int = 2
    tensor_parallel: int = 2
    data_parallel: int = 2
    dropout: float = 0.1
    learning_rate: float = 1e-3
    seed: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is int and field.name != "seed" and getattr(self, field.name) < 1:
                raise ValueError(f"{field.name} must be at least 1.")
        if self.width % self.heads or self.heads % self.tensor_parallel or 16 % self.tensor_parallel:
            raise ValueError("heads must divide width, and tensor_parallel must divide heads and 16.")
        if self.width % self.replicas:
            raise ValueError(f"width must be a multiple of the number of replicas, {self.replicas}.")

    @property
    def replicas(self) -> int:
        return self.tensor_parallel * self.data_parallel

    @property
    def tokens(self) -> int:
        return self.micro_batch * self.sequence

    def same_data(self) -> popxl.ReplicaGrouping:
        """The replicas that share one micro-batch, each with its own part of the weights."""
        return popxl.gir().replica_grouping(stride=1, group_size=self.tensor_parallel)

    def same_weights(self) -> popxl.ReplicaGrouping:
        """The replicas that share one part of the weights, each with its own micro-batch."""
        return popxl.gir().replica_grouping(stride=self.tensor_parallel, group_size=self.data_parallel)


class Layer(addons.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config

    def linear(self, features: int) -> Linear:
        return Linear(features, bias=False, replica_grouping=self.config.same_weights())

    def share(self, x: Tensor) -> Tensor:
        """Mark where the replicas part ways, so that their gradients are summed."""
        return replicated_all_reduce_identical_inputs(x, group=self.config.same_data())

    def join(self, part: Tensor, seed: Tensor) -> Tensor:
        """The sum of the replicas' parts, after dropout."""
        x = replicated_all_reduce_identical_grad_inputs(part, group=self.config.same_data())
        return ops.dropout(x, seed, self.config.dropout) if self.config.dropout else x


class Embed(Layer):
    """From `(tokens,)` bytes, less this replica's first, to `(tokens, width)`."""

    def build(self, tokens: Tensor, seed: Tensor) -> Tensor:
        c = self.config
        self.table = Embedding(popxl.float32, VOCABULARY, c.width, replica_grouping=c.same_weights())
        initial = partial(np.random.normal, 0, 0.02, (c.sequence, c.width))
        positions = self.add_variable_input("positions", initial, popxl.float32)
        x = self.join(self.table(tokens), seed).reshape((c.micro_batch, c.sequence, c.width))
        return (x + positions).reshape((c.tokens, c.width))


class Block(Layer):
    """Causal attention and a perceptron, on `(tokens, width)`. A replica has some heads and columns."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        part = config.width // config.tensor_parallel
        self.attention_norm, self.perceptron_norm = LayerNorm(), LayerNorm()
        self.query, self.key, self.value = self.linear(part), self.linear(part), self.linear(part)
        self.mix = self.linear(config.width)
        self.up, self.down = self.linear(4 * part), self.linear(config.width)

    def build(self, x: Tensor, seed: Tensor) -> Tensor:
        first_seed, second_seed = ops.split_random_seed(seed)
        x = x + self.join(self.mix(self.attend(self.share(self.attention_norm(x)))), first_seed)
        return x + self.join(self.down(ops.gelu(self.up(self.share(self.perceptron_norm(x))))), second_seed)

    def attend(self, x: Tensor) -> Tensor:
        c = self.config
        size = c.width // c.heads
        q, k, v = (
            project(x).reshape((c.micro_batch, c.sequence, -1, size)).transpose((0, 2, 1, 3))
            for project in (self.query, self.key, self.value)
        )
        future = popxl.constant(np.triu(np.full((c.sequence, c.sequence), -1e9), 1), popxl.float32)
        weights = ops.softmax(q @ k.transpose((0, 1, 3, 2)) * size**-0.5 + future, axis=-1)
        return (weights @ v).transpose((0, 2, 1, 3)).reshape((c.tokens, -1))


class Head(Layer):
    """From `(tokens, width)` and the next bytes, less this replica's first, to the mean loss."""

    def build(self, x: Tensor, labels: Tensor) -> Tensor:
        self.norm = LayerNorm()
        self.logits = self.linear(VOCABULARY // self.config.tensor_parallel)
        logits = self.logits(self.share(self.norm(x)))
        loss = cross_entropy_sharded_loss(logits, labels, replica_grouping=self.config.same_data())
        # An instance sees only its own replicas' streams, so each reports the mean, with its own gradient.
        mean = ops.collectives.replicated_all_reduce(loss, "mean", self.config.same_weights())
        return loss + ops.detach(mean - loss)


class Phase:
    """The graphs of one kind of layer, and the remote state of each of its `copies`."""

    def __init__(self, name: str, layer: Layer, *inputs: popxl.TensorSpec, copies: int = 1) -> None:
        self.config, self.copies = layer.config, copies
        factories, self.layer = layer.create_graph(*inputs)
        self.groups = factories.replica_groupings
        first_input = self.layer.graph.inputs[0]
        self.accumulators, gradient = addons.autodiff_with_accumulation(
            self.layer,
            self.layer.args.tensors,
            grads_required=[first_input] if first_input.dtype == popxl.float32 else [],
            replica_groupings=self.groups,
        )
        self.gradient = addons.recompute_graph(gradient)

        self.adam, moments = {}, addons.NamedVariableFactories()
        for key, weight in self.layer.args.to_dict().items():
            shard = replica_sharded_spec(weight, self.groups[key])
            state, self.adam[key] = AdamOptimizerStep().create_graph(
                shard, shard, self.groups[key], lr=self.config.learning_rate, first_order_dtype=popxl.float32
            )
            moments.insert(key, state, overwrite=True)
        self.weight_buffers = addons.named_variable_buffers(factories, copies)
        # The moments are shards already, and Adam's count of steps is too small to be cut.
        self.moment_buffers = addons.named_variable_buffers(moments, copies, shard_over_dict=False)
        self.state = NamedTensors()
        for copy in range(copies):
            weights = factories.init_remote(self.weight_buffers, copy, f"{name}.{copy}")
            adam = moments.init_remote(self.moment_buffers, copy, f"{name}.{copy}.adam")
            self.state.insert(copy, NamedTensors(weights=weights, adam=adam))

    def serialise(self, loads: dict, streams: dict, stores: dict, seed: Tensor | None) -> None:
        """Make the graphs that run all the micro-batches through one copy of the layer."""
        self.forward_pass, self.backward_pass = addons.batch_serialise_fwd_and_grad(
            self.layer,
            self.gradient,
            self.layer.args,
            self.config.micro_batches,
            load_handles=loads,
            store_streams=streams,
            store_buffers=stores,
            seed_input=seed,
            rows=self.copies,
            io_mode="compute",
        )

    def gather(self, shards: NamedTensors) -> NamedTensors:
        return NamedTensors.from_dict(
            {
                key: gather_replica_sharded_tensor(shard, replica_group=self.groups[key])
                for key, shard in shards.to_dict().items()
            }
        )

    def forward(self, copy: int, *seed: Tensor) -> None:
        weights = self.gather(load_remote(self.weight_buffers, copy))
        self.forward_pass.graph.bind(weights).call(copy, *seed)

    def backward(self, copy: int) -> None:
        """Average the gradients over the micro-batches and the replicas, and update this replica's shards."""
        shards, moments = load_remote(self.weight_buffers, copy), load_remote(self.moment_buffers, copy)
        arguments = self.accumulators.init_zero()
        arguments.update(self.gather(shards))
        self.backward_pass.graph.bind(arguments).call(copy)
        for key, adam in self.adam.items():
            gradient = reduce_replica_sharded_tensor(
                arguments.accum[key], "mean", self.config.same_weights(), shard_group=self.groups[key]
            )
            adam.bind(moments[key]).call(shards[key], gradient)
        store_remote(self.weight_buffers, shards, copy)
        store_remote(self.moment_buffers, moments, copy)


def build_phases(c: Config, inputs: addons.InputStreams, outputs: addons.OutputStreams) -> list[Phase]:
    """The three kinds of layer, joined by buffers whose row `n` is at the input of block `n`."""
    x, seed = popxl.TensorSpec((c.tokens, c.width), popxl.float32), popxl.TensorSpec((2,), popxl.uint32)
    embed = Phase("embed", Embed(c), inputs.tokens.spec, seed)
    block = Phase("block", Block(c), x, seed, copies=c.layers)
    head = Phase("head", Head(c), x, inputs.labels.spec)

    # The replicas of a group have the same activations, so each keeps only a slice of them.
    values, gradients = (
        partial(
            RemoteHandle, addons.batch_serial_buffer(x, shard_group=c.same_data()), shard_group=c.same_data()
        )
        for _ in range(2)
    )
    f, g = embed.layer.graph, embed.gradient.graph
    embed.serialise(
        loads={f.inputs[0]: inputs.tokens, g.inputs[0]: gradients(0)},
        streams={},
        stores={f.outputs[0]: values(0)},
        seed=f.inputs[1],
    )
    f, g = block.layer.graph, block.gradient.graph
    block.serialise(
        loads={f.inputs[0]: values(0), g.inputs[0]: gradients(1)},
        streams={},
        stores={f.outputs[0]: values(1), g.outputs[0]: gradients(0)},
        seed=f.inputs[1],
    )
    f, g = head.layer.graph, head.gradient.graph
    head.serialise(
        loads={f.inputs[0]: values(c.layers), f.inputs[1]: inputs.labels, g.inputs[0]: inputs.loss_weight},
        streams={f.outputs[0]: outputs.loss},
        stores={g.outputs[0]: gradients(c.layers)},
        seed=None,
    )
    return [embed, block, head]


def build_session(c: Config) -> addons.TaskSession:
    """A session of which each run is one step of the optimiser."""
    np.random.seed(c.seed)
    ir = popxl.Ir("popdist")
    ir.replication_factor = c.replicas
    ir.num_host_transfers = c.micro_batches
    with ir.main_graph, popxl.in_sequence():
        indices = ((c.tokens,), popxl.int32)
        inputs = addons.InputStreams(tokens=indices, labels=indices, loss_weight=((), popxl.float32))
        outputs = addons.OutputStreams(loss=((), popxl.float32))
        embed, block, head = build_phases(c, inputs, outputs)

        # Replicas that share activations must drop the same ones.
        seed_state, seed = addons.seed_variable(c.seed, c.same_data())
        next_seed, embed_seed, *block_seeds = ops.split_random_seed(seed, 2 + c.layers)
        ops.var_updates.copy_var_update_(seed, next_seed)

        embed.forward(0, embed_seed)
        for n in range(c.layers):
            block.forward(n, block_seeds[n])
        head.forward(0)
        head.backward(0)
        for n in reversed(range(c.layers)):
            block.backward(n)
        embed.backward(0)
    apply_pre_alias_patterns(ir)
    state = NamedTensors(embed=embed.state, block=block.state, head=head.state, seed=seed_state)
    return addons.TaskSession(inputs, outputs, state, ir=ir, device_desc="ipu_hw")


def sample(c: Config, text: np.ndarray, step: int) -> np.ndarray:
    """The `(windows, sequence + 1)` bytes of one step. The step alone decides them, so a run can resume."""
    windows = c.micro_batches * c.data_parallel * c.micro_batch
    starts = np.random.default_rng([c.seed, step]).integers(len(text) - c.sequence, size=(windows, 1))
    return text[starts + np.arange(c.sequence + 1)].astype(np.int32)


def for_replicas(c: Config, tokens: np.ndarray) -> np.ndarray:
    """`(windows, sequence)` bytes for this instance's replicas, less the first of each one's vocabulary."""
    part = VOCABULARY // c.tensor_parallel
    rows = tokens.reshape(-1, c.tokens)
    everyone = tensor_parallel_input(rows, c.tensor_parallel, c.replicas, lambda x, k: x - k * part)
    instances = np.split(everyone.reshape(c.micro_batches, c.replicas, -1), popdist.getNumInstances(), axis=1)
    return squeeze_safe(instances[popdist.getInstanceIndex()], (0, 1))


def train_step(c: Config, session: addons.TaskSession, text: np.ndarray) -> float:
    """Take the session's next step, and return the mean loss."""
    windows = sample(c, text, session.session_state["steps"])
    tokens, labels = for_replicas(c, windows[:, :-1]), for_replicas(c, windows[:, 1:])
    data = (tokens, labels, np.ones(tokens.shape[:-1], np.float32))
    return float(session.run(dict(zip(session.inputs, data, strict=True)))[session.outputs.loss].mean())


def read_text(path: Path, sequence: int) -> np.ndarray:
    """The UTF-8 bytes of a file, the same whichever system saved it. Spacing is data, and is kept."""
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig")).encode()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    if len(text) <= sequence:
        raise ValueError(f"{path} has {len(text)} bytes, and training needs more than {sequence}.")
    return np.frombuffer(text, np.uint8)


def train(c: Config, text: np.ndarray, steps: int, checkpoint: Path | None, every: int) -> None:
    if checkpoint and any(checkpoint.glob("model/*.npz")) and not (checkpoint / "session_info.json").exists():
        raise ValueError(f"{checkpoint} has weights but no session_info.json, so its step is unknown.")
    with build_session(c) as session:
        if checkpoint and (checkpoint / "session_info.json").exists():
            session.load_checkpoint(checkpoint, report_missing="error")
        for step in range(session.session_state["steps"] + 1, steps + 1):
            loss = train_step(c, session, text)
            if popdist.getInstanceIndex() == 0:
                print(f"step {step}: loss {loss:.4f}")
            if checkpoint and (step % every == 0 or step == steps):
                session.save_checkpoint(checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=100, help="the step to stop after")
    parser.add_argument("--checkpoint", type=Path, help="a directory to save to, and to resume from")
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    for field in fields(Config):
        parser.add_argument(
            f"--{field.name.replace('_', '-')}", type=field.type, default=field.default, help="%(default)s"
        )
    args = parser.parse_args()
    if args.save_every < 1:
        parser.error("--save-every must be at least 1.")
    try:
        config = Config(**{field.name: getattr(args, field.name) for field in fields(Config)})
        checkpoint = args.checkpoint and args.checkpoint.expanduser()
        train(config, read_text(args.text, config.sequence), args.steps, checkpoint, args.save_every)
    except (MemoryError, OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
