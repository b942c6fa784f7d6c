"""Data-parallel training of a classifier with sharded weights, laid out as applications for IPUs are."""

import json
import logging
import os

import numpy as np
from utils.setup import setup

import popdist
import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons.rts import all_gather_replica_sharded_graph, reduce_replica_sharded_graph

LAYERS = 12


class Classifier(addons.Module):
    def build(self, x):
        names = [f"layer{n:02}_{'bias' if n % 2 else 'weight'}" for n in range(LAYERS)]
        for n, name in enumerate(names):
            value = self.add_variable_input(name, iter([np.linspace(0.5, 1 + n / 10, x.shape[-1])]), x.dtype)
            x = x + value if n % 2 else x * value
        return x


def training(config):
    replicas = config.execution.data_parallel
    ir = popxl.Ir(replication="popdist" if popdist.isPopdistEnvSet() else replicas)
    assert ir.replication_factor == replicas
    with ir.main_graph, popxl.in_sequence():
        inputs = addons.InputStreams(
            x=((4, config.model.hidden), config.model.dtype), labels=((2, 2), popxl.uint32)
        )
        outputs = addons.OutputStreams(loss=((), config.model.dtype))
        facts, forward = Classifier().create_graph(inputs.x.spec)
        backward = addons.autodiff(forward, grads_required=forward.args.tensors)
        buffers = addons.named_variable_buffers(facts)
        variables = facts.init_remote(buffers)
        load, names = addons.load_remote_graph(buffers)
        shards = addons.NamedTensors.pack(names, load.call(0))
        gather, _ = all_gather_replica_sharded_graph(shards)
        reduce, _ = reduce_replica_sharded_graph(facts, "mean")

        weights = addons.NamedTensors.pack(names, gather.bind(shards).call())
        call = forward.bind(weights).call_with_info(ops.host_load(inputs.x))
        loss, dlogits = addons.cross_entropy_with_grad(call.outputs[0], ops.host_load(inputs.labels))
        ops.host_store(outputs.loss, loss)
        grads = backward.call(dlogits, args=backward.grad_graph_info.inputs_dict(call))
        reduced = reduce.bind(addons.NamedTensors.pack(names, grads)).call()
        for shard, grad in zip(shards.tensors, addons.NamedTensors.pack(names, reduced).tensors, strict=True):
            ops.scaled_add_(shard, grad, b=-0.02 if "bias" in grad.name else -0.01)
        addons.store_remote_graph(buffers).bind(shards).call(0)
    return addons.TaskSession(inputs, outputs, variables, ir=ir, device_desc="ipu_hw")


def main():
    config = setup(os.path.dirname(__file__) + "/config/presets.json")
    with training(config) as session:
        x = np.linspace(-1, 1, 32, dtype=np.float32).reshape(session._full_input_shape((4, 4)))
        feed = {
            session.inputs.x: x,
            session.inputs.labels: np.arange(8, dtype=np.uint32).reshape(2, 2, 2) % 4,
        }
        losses = [session.run(feed)[session.outputs[0]].mean().item() for _ in range(config.steps)]
    logging.info(json.dumps(losses))


if __name__ == "__main__":
    main()
