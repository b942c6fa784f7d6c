"""An architecture with its weights, which are on the device once and serve every program."""

import functools
import threading
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

import popxl
from abele._instances import shared_ir
from abele.adapters.lora import Adapter
from abele.architectures.architecture import Architecture
from abele.network.layer import REPLICA, MatrixForm
from abele.network.programs import attached_session
from abele.network.sharding import Sharding
from abele.weights.formats import Int4
from abele.weights.saved import arrays_of
from abele.weights.source import WeightSource
from abele.weights.spec import WeightSpec
from abele_kernels import kernel_name
from popxl import Tensor


class _Storages:
    """The variables' values, made when first needed."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.by_weight: dict[Hashable, dict[str, popxl.SharedStorage]] = {}


@dataclass(frozen=True, eq=False)
class Network:
    """What a program needs to run a model. A copy made by `dataclasses.replace` shares its weights.

    Attributes:
        int8_activations: Products with quantised weights round their other operand to 8 bits.
        replicas: How many parts each layer is cut into, over all devices and instances.
    """

    architecture: Architecture
    source: WeightSource
    adapter: Adapter | None = None
    int8_activations: bool = False
    replicas: int = 1
    _storages: _Storages = field(default_factory=_Storages, repr=False)

    @property
    def is_quantised(self) -> bool:
        return self.source.is_quantised

    @property
    def kv_heads(self) -> int:
        """How many one replica has."""
        architecture = self.architecture
        return self._sharding.share(architecture.by_heads) if self._sharding else architecture.kv_heads

    @property
    def heads(self) -> int:
        """How many query heads one replica has."""
        return self.kv_heads * self.architecture.heads // self.architecture.kv_heads

    @functools.cached_property
    def weight_bytes(self) -> int:
        """The size of the whole model, with its adapter."""
        weights = self.architecture.weights
        layouts = {name: self.source.layout(spec) for name, spec in weights.items() if spec.is_matrix}
        added = self.adapter.arrays.values() if self.adapter else ()
        return sum(array.nbytes for array in (*arrays_of(weights, layouts).values(), *added))

    @property
    def kernel(self) -> str:
        """The path that the products with the weights take."""
        return kernel_name(self._int4_group_sizes)

    def with_adapter(self, adapter: Adapter | None) -> "Network":
        """The same weights, with another adapter or none."""
        return replace(self, adapter=adapter)

    def new_ir(self) -> popxl.Ir:
        """An Ir with the replicas that the stages run on."""
        return shared_ir(self.replicas)

    def session(self, ir: popxl.Ir) -> popxl.Session:
        """`ir`, ready to run."""
        return attached_session(ir, self.int8_activations)

    def variables(self, stages: Iterable[int | None] | None = None) -> dict[str, Tensor]:
        """Variables of the current Ir, by such names as "layers.3.qkv.bias". None of them is a copy.

        `stages` limits them to those of some blocks, with None for `embed` and `head`.
        """
        variables: dict[str, Tensor] = {}
        alone = popxl.gir().replica_grouping(group_size=1)
        for layer in (None, *range(self.architecture.layers)) if stages is None else stages:
            for spec in self.architecture.weights_of(layer).values():
                for name, (storage, is_cut) in self._stored(spec).items():
                    variables[name] = popxl.variable(
                        storage, name=name, replica_grouping=alone if is_cut else None
                    )
        if self.replicas > 1:
            numbers = np.arange(self.replicas, dtype=np.int32)
            variables[REPLICA] = popxl.variable(numbers, name=REPLICA, replica_grouping=alone)
        return variables

    def matrices(self, layer: int | None) -> Mapping[str, MatrixForm]:
        """The matrices of a block, or for None of `embed` and `head`, by their roles."""
        specs = self.architecture.weights_of(layer)
        return {role: self._form(spec) for role, spec in specs.items() if spec.is_matrix}

    def names(self, layer: int | None) -> dict[str, str]:
        """The name in `variables` of each tensor of a stage, by its name within the stage."""
        names = {REPLICA: REPLICA} if layer is None and self.replicas > 1 else {}
        forms = self.matrices(layer)
        for role, spec in self.architecture.weights_of(layer).items():
            if form := forms.get(role):
                parts = form.layout.arrays() | (form.lora.parts() if form.lora else {})
                names |= {f"{role}.{part}": f"{spec.name}.{part}" for part in parts}
            else:
                names[role] = spec.name
        return names

    def block_key(self, layer: int) -> Hashable:
        """What is equal for blocks that one graph can serve."""
        return self.architecture.attention[layer], *self.matrices(layer).items(), *self.names(layer)

    @functools.cached_property
    def _int4_group_sizes(self) -> set[int]:
        layouts = (self.source.layout(spec) for spec in self.architecture.weights.values() if spec.is_matrix)
        return {
            s.format.group_size for layout in layouts for s in layout.segments if isinstance(s.format, Int4)
        }

    @functools.cached_property
    def _sharding(self) -> Sharding | None:
        return Sharding(self.architecture.weights, self.source, self.replicas) if self.replicas > 1 else None

    def _form(self, spec: WeightSpec) -> MatrixForm:
        lora = self.adapter.terms.get(spec.name) if self.adapter else None
        whole = MatrixForm(spec.kind, self.source.layout(spec), spec.experts, lora)
        return self._sharding.form(whole, spec.split) if self._sharding and spec.split else whole

    def _stored(self, spec: WeightSpec) -> dict[str, tuple[popxl.SharedStorage, bool]]:
        """The storage of each variable of a weight and of its adapter, and whether replicas differ in it."""
        sharding, stored = self._sharding if spec.split else None, self._storages.by_weight
        key = spec.name, self.source, self.replicas
        with self._storages.lock:
            if key not in stored:
                stored[key] = _frozen(sharding.arrays(spec) if sharding else self.source.arrays(spec))
        found = {name: (storage, sharding is not None) for name, storage in stored[key].items()}
        if self.adapter and spec.name in self.adapter.terms:
            found |= {name: self._factors[name] for name in (f"{spec.name}.lora_a", f"{spec.name}.lora_b")}
        return found

    @functools.cached_property
    def _factors(self) -> dict[str, tuple[popxl.SharedStorage, bool]]:
        assert self.adapter
        factors = {}
        for name in self.adapter.terms:
            split = self.architecture.weights[name].split
            # B makes the outputs, and A takes the inputs.
            for axis, factor in enumerate((f"{name}.lora_b", f"{name}.lora_a")):
                array = self.adapter.arrays[factor]
                if self._sharding and split and split.axis == axis:
                    factors[factor] = (
                        popxl.SharedStorage(self._sharding.cut(array, split), read_only=True),
                        True,
                    )
                else:
                    factors[factor] = popxl.SharedStorage(array, read_only=True), False
        return factors


def _frozen(arrays: Mapping[str, np.ndarray]) -> dict[str, popxl.SharedStorage]:
    return {name: popxl.SharedStorage(array, read_only=True) for name, array in arrays.items()}
