"""A model as training holds it."""

import hashlib
import mmap
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np

from abele.models.architecture import Architecture, Formats, role_of
from abele.models.low_rank import LowRank
from abele.models.network import Network

Arrays: TypeAlias = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Frozen:
    """The weights that do not change, and the term to train on each projection, by its role.

    In `arrays` the weights of the layers are stacked, as "layers.qkv.bias". Sessions share their memory.
    """

    architecture: Architecture
    formats: Formats
    low_ranks: Mapping[str, LowRank]
    arrays: Arrays

    @classmethod
    def of(cls, network: Network, rank: int, alpha: float) -> Self:
        """A copy of `network`."""
        architecture, arrays, by_role = network.architecture, {}, defaultdict(list)
        for name in network.arrays():
            if role_of(name) == name:
                arrays[name] = _stacked(network, [name])[0]
            else:
                by_role[role_of(name)].append(name)
        arrays |= {f"layers.{role}": _stacked(network, names) for role, names in by_role.items()}
        terms = {role: LowRank.of(o, rank, alpha / rank) for role, o in architecture.projections().items()}
        return cls(architecture, network.formats, terms, arrays)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name in sorted(self.arrays):
            digest.update(self.arrays[name].data)
        return digest.hexdigest()


def _stacked(network: Network, names: list[str]) -> np.ndarray:
    pieces = [network.array(name) for name in names]
    # A variable copies any array but a memmap.
    memory = np.frombuffer(mmap.mmap(-1, len(pieces) * pieces[0].nbytes), pieces[0].dtype).view(np.memmap)
    stack = memory.reshape(len(pieces), *pieces[0].shape)
    np.stack(pieces, out=stack)
    return stack
