"""The weights of a stage as tensors, behind what an architecture asks of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from abele.adapters.lora import Lora
from abele.weights.formats import routed_product
from abele.weights.matrix import Layout
from abele.weights.spec import Kind, Split
from popxl import Tensor, ops
from popxl.ops.collectives import replicated_all_gather, replicated_all_reduce

# The name of the int32 scalar that numbers the replicas, where there are several.
REPLICA = "replica"


@dataclass(frozen=True)
class MatrixForm:
    """What a program must know about a matrix, as one replica holds it. `split` is None if that is whole."""

    kind: Kind
    layout: Layout
    experts: int = 1
    lora: Lora | None = None
    split: Split | None = None


# Builds `layer.project(role, x)`, or with `experts` `layer.project_routed`.
Projector: TypeAlias = Callable[["StoredLayer", str, Tensor, Tensor | None], Tensor]


def product(layer: "StoredLayer", role: str, x: Tensor, experts: Tensor | None) -> Tensor:
    """The usual projection: the matrix in its formats, the adapter's term, and the bias."""
    return product_with(layer.matrices[role].layout.decode(layer.parts(role)), layer, role, x, experts)


def product_with(
    matrix: Tensor, layer: "StoredLayer", role: str, x: Tensor, experts: Tensor | None
) -> Tensor:
    """`product`, where the `matrix` has been decoded."""
    form, own = layer.matrices[role], layer.parts(role)
    y = x @ matrix.T if experts is None else routed_product(x, matrix, experts, count=form.experts)
    if form.lora:
        y = y + form.lora(x, own["lora_a"], own["lora_b"])
    if form.split and form.split.axis:
        y = replicated_all_reduce(y)
    elif form.split and form.kind is Kind.TABLE:
        y = replicated_all_gather(y, axis=1)[:, : form.split.units.count]
    return y + own["bias"] if "bias" in own else y


@dataclass(frozen=True)
class StoredLayer:
    """The `matrices` of a stage by their roles, and its `tensors` by such names as "qkv.bias"."""

    matrices: Mapping[str, MatrixForm]
    tensors: Mapping[str, Tensor]
    projector: Projector = product

    def __contains__(self, role: str) -> bool:
        return role in self.matrices or role in self.tensors

    def parts(self, role: str) -> dict[str, Tensor]:
        """The tensors of one matrix, by the rest of their names."""
        prefix = f"{role}."
        return {name.removeprefix(prefix): t for name, t in self.tensors.items() if name.startswith(prefix)}

    def vector(self, role: str) -> Tensor:
        return self.tensors[role]

    def lookup(self, role: str, indices: Tensor) -> Tensor:
        form = self.matrices[role]
        table = form.layout.decode(self.parts(role))
        if form.split is None:
            return ops.gather(table, indices, zero_OOR=True)
        first = self.tensors[REPLICA] * table.shape[0]
        return replicated_all_reduce(ops.gather(table, indices - first, zero_OOR=True))

    def project(self, role: str, x: Tensor) -> Tensor:
        return self.projector(self, role, x, None)

    def project_routed(self, role: str, x: Tensor, experts: Tensor) -> Tensor:
        return self.projector(self, role, x, experts)

    def total(self, x: Tensor) -> Tensor:
        return replicated_all_reduce(x) if any(form.split for form in self.matrices.values()) else x
