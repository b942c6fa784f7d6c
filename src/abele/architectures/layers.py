"""The layers that families share, and what they need of a stage's weights."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

import abele_kernels
from abele.config import Config
from popxl import Tensor, ops
from popxl.extend import Primitive, derived

Activation: TypeAlias = Callable[[Tensor], Tensor]


class Layer(Protocol):
    """The weights of one stage, by their roles. Formats, adapters and replicas are hidden behind it."""

    def __contains__(self, role: str) -> bool: ...

    def vector(self, role: str) -> Tensor:
        """A norm's weight or a bias."""

    def lookup(self, role: str, indices: Tensor) -> Tensor:
        """Rows of a table."""

    def project(self, role: str, x: Tensor) -> Tensor:
        """`x @ W.T` for `x (T, in)`, plus the bias if there is one."""

    def project_routed(self, role: str, x: Tensor, experts: Tensor) -> Tensor:
        """Each row of `x` times the transposed matrix of its entry in `experts`."""

    def total(self, x: Tensor) -> Tensor:
        """The sum of `x` over the replicas that share the layer's heads."""


_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), ops.swish),
    **dict.fromkeys(("gelu", "gelu_python"), ops.geluerf),
    **dict.fromkeys(
        ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"), ops.gelu
    ),
    "relu": ops.relu,
    "relu2": lambda x: ops.relu(x) * x,
}


def activation_from(config: Config, key: str) -> Activation:
    return _ACTIVATIONS[config.one_of(key, *_ACTIVATIONS)]


_RMS_NORM = Primitive("RmsNorm", lambda x, _, epsilon: x.spec, abele_kernels.rms_norm, grad=derived(0, 1))


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Scales the last axis to a root mean square of one, and then by `weight`."""
    return _RMS_NORM(x, weight, epsilon=epsilon)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    return rms_norm(x - ops.mean(x, axis=x.rank - 1, keepdims=True), weight, epsilon) + bias


def gated(gate_up: Tensor, activation: Activation) -> Tensor:
    """The activation of the first half of each row, times the second half."""
    gate, up = ops.split(gate_up, 2, axis=1)
    return activation(gate) * up


def split_heads(qkv: Tensor, head_width: int, queries_per_key: int) -> list[Tensor]:
    """Queries, keys and values `(T, heads, head_width)`, from rows that hold all of each in turn."""
    heads = qkv.reshape((qkv.shape[0], -1, head_width))
    kv_heads = heads.shape[1] // (queries_per_key + 2)
    return ops.split(heads, [queries_per_key * kv_heads, kv_heads, kv_heads], axis=1)


def split_each_head(qkv: Tensor, head_width: int) -> list[Tensor]:
    """As `split_heads`, from rows that hold the query, key and value of each head in turn."""
    return ops.split(qkv.reshape((qkv.shape[0], -1, 3 * head_width)), 3, axis=2)
