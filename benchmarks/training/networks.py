"""The sizes, first weights and data of the networks that Abele and PyTorch both train."""

from dataclasses import dataclass

import numpy as np

Weights = dict[str, np.ndarray]

ADAM = {"lr": 1e-4, "eps": 1e-5, "weight_decay": 0.01}
SGD_RATE = 0.01


@dataclass(frozen=True)
class Network:
    """Residual blocks on one sequence: GPT-2 if there are heads, and otherwise only its perceptrons."""

    layers: int
    width: int
    rows: int
    heads: int = 0
    vocabulary: int = 0

    def weights(self, dtype: str = "float32") -> tuple[Weights, list[Weights]]:
        """Those outside the blocks, and those of each block. Matrices are `(in, out)`."""
        rng, width = np.random.default_rng(0), self.width

        def normal(*shape: int) -> np.ndarray:
            values = rng.standard_normal(shape, np.float32)
            values *= 0.02
            return values.astype(dtype, copy=False)

        def linear(name: str, inputs: int, outputs: int) -> Weights:
            return {name: normal(inputs, outputs), f"{name}_bias": np.zeros(outputs, dtype)}

        def norm(name: str) -> Weights:
            return {name: np.ones(width, dtype), f"{name}_bias": np.zeros(width, dtype)}

        def block() -> Weights:
            weights = norm("norm") | linear("up", width, 4 * width) | linear("down", 4 * width, width)
            if self.heads:
                weights |= norm("first") | linear("qkv", width, 3 * width) | linear("mix", width, width)
            return weights

        outer = {}
        if self.heads:
            outer = {"table": normal(self.vocabulary, width), "places": normal(1024, width), **norm("last")}
        return outer, [block() for _ in range(self.layers)]

    def batch(self, dtype: str = "float32") -> list[np.ndarray]:
        """The input, and what the network should make of it."""
        rng = np.random.default_rng(1)
        if self.heads:
            return list(rng.integers(self.vocabulary, size=(2, self.rows), dtype=np.int32))
        return list(rng.standard_normal((2, self.rows, self.width)).astype(dtype))


GPT2_SMALL = Network(layers=12, width=768, rows=256, heads=12, vocabulary=50257)
FEED_FORWARD = Network(layers=4, width=1024, rows=512)
