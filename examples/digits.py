"""Train a small convolutional network on handwritten digits over several replicas, then shrink it.

The dense layers are converted to 4 bits. The data, 1,797 images of 8x8 pixels, is scikit-learn's copy
of the UCI set by E. Alpaydin and C. Kaynak, so nothing is downloaded.
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons.layers import Linear
from popxl_addons.layers.linear_gq import LinearGQ, group_quantize_compress_numpy
from popxl_addons.optimizers import AdamOptimizerStep

BATCH_PER_REPLICA = 16
CHANNELS = 16
GROUP_SIZE = 32

Weights = dict[str, np.ndarray]


class Network(addons.Module):
    """From images `(N, 1, 8, 8)` to the logits `(N, 10)` of the digits."""

    def __init__(self, dense: Callable[[int], addons.Module]) -> None:
        super().__init__()
        self.hidden = dense(128)
        self.output = dense(10)

    def build(self, images: popxl.Tensor) -> popxl.Tensor:
        initial = partial(np.random.normal, 0, 0.3, (CHANNELS, 1, 3, 3))
        filters = self.add_variable_input("filters", initial, popxl.float32)
        x = ops.relu(ops.conv(images, filters, padding=(1, 1, 1, 1)))
        x = ops.max_pool(x, kernel_size=(2, 2), stride=(2, 2)).reshape((images.shape[0], -1))
        return self.output(ops.relu(self.hidden(x)))


def train(images: np.ndarray, labels: np.ndarray, replicas: int, epochs: int) -> Weights:
    """Data-parallel training: each replica takes its own batch, and the gradients are averaged."""
    ir = popxl.Ir(replication=replicas)
    with ir.main_graph, popxl.in_sequence():
        image_stream = popxl.h2d_stream((BATCH_PER_REPLICA, 1, 8, 8), popxl.float32)
        label_stream = popxl.h2d_stream((BATCH_PER_REPLICA,), popxl.int32)
        x = ops.host_load(image_stream)

        factories, forward = Network(Linear).create_graph(x)
        backward = addons.autodiff(forward, grads_required=forward.args.tensors)
        variables = factories.init()
        call = forward.bind(variables).call_with_info(x)
        loss, dlogits = addons.cross_entropy_with_grad(call.outputs[0], ops.host_load(label_stream))
        backward_call = backward.call_with_info(dlogits, args=backward.grad_graph_info.inputs_dict(call))
        gradients = backward.grad_graph_info.fwd_parent_ins_to_grad_parent_outs(call, backward_call)

        for name, variable in variables.to_dict().items():
            gradient = ops.collectives.replicated_all_reduce(gradients[variable], "mean")
            state, step = AdamOptimizerStep().create_graph(variable, gradient, lr=3e-3)
            step.bind(state.init(f"adam.{name}")).call(variable, gradient)
        loss_stream = addons.host_store(loss)

    batch_shape = (replicas, BATCH_PER_REPLICA) if replicas > 1 else (BATCH_PER_REPLICA,)
    steps = len(images) // (replicas * BATCH_PER_REPLICA)
    with popxl.Session(ir, "ipu_hw") as session:
        for epoch in range(1, epochs + 1):
            batches = np.random.choice(len(images), (steps, *batch_shape), replace=False)
            results = [session.run({image_stream: images[b], label_stream: labels[b]}) for b in batches]
            if epoch % 5 == 0 or epoch == epochs:
                print(f"Epoch {epoch:3}: loss {np.mean([result[loss_stream] for result in results]):.3f}")
    return {name: session.get_tensor_data(variable) for name, variable in variables.to_dict().items()}


def quantise(weights: Weights) -> Weights:
    """The weights of the same network with `LinearGQ` layers."""
    quantised = dict(weights)
    for layer in ("hidden", "output"):
        codes, scale, bias = group_quantize_compress_numpy(
            quantised.pop(f"{layer}.weight"), GROUP_SIZE, dim=0
        )
        quantised[f"{layer}.weight_compressed"] = codes
        quantised[f"{layer}.weight_decompression_scale"] = scale.astype(np.float32)
        quantised[f"{layer}.weight_decompression_bias"] = bias.astype(np.float32)
    return quantised


def accuracy(network: Network, weights: Weights, images: np.ndarray, labels: np.ndarray) -> float:
    """The fraction of `images` that `network` gets right."""
    ir = popxl.Ir()
    with ir.main_graph:
        image_stream = popxl.h2d_stream(images.shape, popxl.float32)
        x = ops.host_load(image_stream)
        factories, forward = network.create_graph(x)
        variables = factories.init()
        (logits,) = forward.bind(variables).call(x)
        guesses = addons.host_store(ops.argmax(logits, dim=1))

    with popxl.Session(ir, "ipu_hw") as session:
        session.write_variables_data({variables[name]: data for name, data in weights.items()})
        return float(np.mean(session.run({image_stream: images})[guesses] == labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=4, choices=range(1, 65), metavar="1..64")
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()

    np.random.seed(0)
    pixels, digits = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, digits.astype(np.int32), test_size=0.25, random_state=0
    )
    print(f"Training on {len(train_images)} images over {arguments.replicas} replicas.")
    weights = train(train_images, train_labels, arguments.replicas, arguments.epochs)

    for name, dense, stored in (
        ("float32", Linear, weights),
        ("4-bit", partial(LinearGQ, group_size=GROUP_SIZE, dim=0), quantise(weights)),
    ):
        right = accuracy(Network(dense), stored, test_images, test_labels)
        size = sum(array.nbytes for array in stored.values())
        print(f"{name:>7}: accuracy {right:.1%} on {len(test_images)} held-out images, size {size:,} bytes")


if __name__ == "__main__":
    main()
