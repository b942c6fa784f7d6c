"""The types and the size of a page of the KV cache."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

import popxl
from abele.generation.pages import PAGE_SIZE
from abele.network.network import Network

ENTRY_TYPES = {8: popxl.int8, 16: popxl.float16, 32: popxl.float32}
# Beside the error of weights with no more bits than this, that of an 8-bit cache is slight.
_COARSE_BITS = 4.75


@dataclass(frozen=True)
class PageFormat:
    """Each key and each value has a scale too, which gives the narrow types the range of float32."""

    network: Network
    keys: popxl.dtype
    values: popxl.dtype

    @classmethod
    def of(cls, network: Network, bits: int | None) -> Self:
        """With entries of so many `bits`, or by default of as few as lose little beside the weights."""
        if bits or not network.is_quantised:
            return cls(network, ENTRY_TYPES[bits or 32], ENTRY_TYPES[bits or 32])
        if not network.int8_activations or _bits_in_blocks(network) > _COARSE_BITS:
            return cls(network, popxl.float16, popxl.float16)
        # A bias or a norm's weights can make a few channels of a key dwarf those that share their scale.
        roles = network.architecture.weights_of(0)
        has_outliers = any(role.startswith(("qkv.bias", "k_norm")) for role in roles)
        return cls(network, popxl.float16 if has_outliers else popxl.int8, popxl.int8)

    @property
    def parts(self) -> dict[str, tuple[tuple[int, ...], popxl.dtype]]:
        """The shape and type that one replica has of each part of a `PagedCache`, without the pages' axis."""
        heads = self.network.architecture.layers, self.network.kv_heads
        shape = *heads, PAGE_SIZE, self.network.architecture.head_width
        scales = (*heads, 2, PAGE_SIZE), popxl.float32
        return {"keys": (shape, self.keys), "values": (shape, self.values), "scales": scales}

    @property
    def nbytes(self) -> int:
        """Over all the replicas."""
        sizes = (
            math.prod(shape) * np.dtype(dtype.as_numpy()).itemsize for shape, dtype in self.parts.values()
        )
        return self.network.replicas * sum(sizes)


def _bits_in_blocks(network: Network) -> float:
    specs = [
        spec for spec in network.architecture.weights.values() if spec.is_matrix and spec.layer is not None
    ]
    size = sum(array.nbytes for spec in specs for array in network.source.layout(spec).arrays().values())
    return 8 * size / sum(spec.size for spec in specs)
