"""The step that `benchmarks.scaling` measures: Adam on a perceptron, data-parallel. Run, it prints JSON."""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

WIDTH, LAYERS, LEARNING_RATE = 512, 4, 1e-3
WEIGHT_BYTES = 4 * LAYERS * WIDTH**2


def _random(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(0, WIDTH**-0.5, shape).astype(np.float32)


def abele_ir(replicas: int, batch: int, sharded: bool = False) -> tuple[Any, Any, list[Any]]:
    """The Ir, its input stream, and the tensors that hold Adam's moments."""
    import popxl
    from popxl import ops
    from popxl.ops import collectives
    from popxl_addons import NamedTensors, host_store
    from popxl_addons.optimizers import AdamOptimizerStep

    def loss(x: popxl.Tensor, weights: list[popxl.Tensor]) -> popxl.Tensor:
        for weight in weights:
            x = ops.relu(x @ weight)
        return ops.mean(x * x)

    def state(value: np.ndarray) -> popxl.Tensor:
        return popxl.replica_sharded_variable(value)[1] if sharded else popxl.variable(value)

    ir, moments = popxl.Ir("popdist"), []
    ir.replication_factor = replicas
    with ir.main_graph, popxl.in_sequence():
        stream = popxl.h2d_stream((batch // replicas, WIDTH), popxl.float32)
        held = [state(value) for value in _random(LAYERS, WIDTH, WIDTH)]
        weights = [collectives.replicated_all_gather(t) for t in held] if sharded else held
        x = ops.host_load(stream)
        graph = ir.create_graph(loss, x, weights)
        backward = popxl.transforms.autodiff(graph, grads_required=graph.inputs[1:])
        site = ops.call_with_info(graph, x, *weights)
        host_store(site.outputs[0])
        gradients = ops.call(backward.graph, popxl.constant(1.0), inputs_dict=backward.inputs_dict(site))
        for weight, own in zip(held, gradients, strict=True):
            if sharded:
                mean = collectives.replicated_reduce_scatter(own, "mean", None, True)
            else:
                mean = collectives.replicated_all_reduce(own, "mean")
            _, adam = AdamOptimizerStep().create_graph(
                weight, mean, lr=LEARNING_RATE, weight_decay=0, first_order_dtype=popxl.float32
            )
            first, second = (state(np.zeros((WIDTH, WIDTH), np.float32)) for _ in range(2))
            moments += [first, second]
            adam.bind(NamedTensors(first_order=first, second_order=second, step=popxl.variable(0.0))).call(
                weight, mean
            )
    return ir, stream, moments


def _bytes_written() -> int:
    return int(Path("/proc/self/io").read_text().partition("wchar:")[2].split()[0])


def _measure(step: Callable[[], object], steps: int) -> dict[str, float]:
    for _ in range(2):
        step()
    written, seconds = _bytes_written(), []
    for _ in range(steps):
        started = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - started)
    return {"seconds": statistics.median(seconds), "sent": (_bytes_written() - written) / steps}


def run_abele(options: argparse.Namespace) -> None:
    import popdist
    import popxl

    ir, stream, moments = abele_ir(popdist.getNumTotalReplicas(), options.batch, options.sharded)
    with popxl.Session(ir, "ipu_model", weights_to_host_on_exit=False) as session:
        inputs = {stream: _random(*session._full_input_shape(stream.shape))}
        figures = _measure(lambda: session.run(inputs), options.steps)
        arrays = dict(zip(session._program.updated, session._state.updated, strict=True))
        held = sum(part.data.nbytes for t in moments for part in arrays[t].addressable_shards)
    print(json.dumps(figures | {"state": held}))


def run_torch(rank: int, options: argparse.Namespace, meeting_place: str) -> None:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import torch

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", meeting_place, rank=rank, world_size=options.torch)
    layers = []
    for weight in _random(LAYERS, WIDTH, WIDTH):
        layers += [torch.nn.Linear(WIDTH, WIDTH, bias=False), torch.nn.ReLU()]
        layers[-2].weight.data = torch.tensor(weight.T).contiguous()
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*layers), gradient_as_bucket_view=True
    )
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, eps=1e-5, fused=True)
    x = torch.from_numpy(_random(options.batch // options.torch, WIDTH))

    def step() -> None:
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    print(json.dumps(_measure(step, options.steps)), flush=True)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, required=True, help="the rows of a step, over all replicas")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--sharded", action="store_true", help="shard the weights and Adam's moments")
    parser.add_argument("--torch", type=int, metavar="PROCESSES", help="use DistributedDataParallel instead")
    arguments = parser.parse_args()
    if arguments.torch:
        import torch.multiprocessing

        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(
                run_torch, (arguments, Path(folder, "store").as_uri()), arguments.torch
            )
    else:
        run_abele(arguments)
