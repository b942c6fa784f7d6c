"""Short ways to list a family's weights. Modules have their names in transformers."""

from collections.abc import Mapping
from dataclasses import replace

from abele.weights.spec import Kind, Piece, Split, Units, WeightSpec


def table(role: str, module: str, rows: int, width: int, units: Units | None = None) -> WeightSpec:
    """An embedding or an output head."""
    split = units and Split(0, units, (rows,))
    return WeightSpec(role, Kind.TABLE, (Piece(f"{module}.weight", (rows, width)),), split=split)


def vector(role: str, name: str, length: int, units: Units | None = None) -> WeightSpec:
    return WeightSpec(
        role, Kind.VECTOR, (Piece(name, (length,)),), split=units and Split(0, units, (length,))
    )


def norm(role: str, module: str, width: int, bias: bool = False) -> list[WeightSpec]:
    """The weight of an RMSNorm or, with a `bias`, of a LayerNorm."""
    return [vector(f"{role}.{part}", f"{module}.{part}", width) for part in ("weight", "bias")[: 1 + bias]]


def fanning_out(
    role: str,
    modules: Mapping[str, int],
    width: int,
    units: Units,
    *,
    bias: bool = False,
    transposed: bool = False,
    sections: tuple[int, ...] = (),
) -> list[WeightSpec]:
    """Linear `modules`, with their numbers of outputs, fused into one from the hidden state to `units`.

    Each module has some outputs for every unit. One that is already fused gives its own `sections`.
    """
    split = Split(0, units, sections or tuple(modules.values()))
    matrix, *biases = _linear(role, modules, width, bias, transposed)
    return [replace(spec, split=split) for spec in (matrix, *biases)]


def fanning_in(
    role: str,
    module: str,
    inputs: int,
    width: int,
    units: Units,
    *,
    bias: bool = False,
    transposed: bool = False,
) -> list[WeightSpec]:
    """A linear module from the `inputs` of all the `units` back to the hidden state."""
    matrix, *biases = _linear(role, {module: width}, inputs, bias, transposed)
    return [replace(matrix, split=Split(1, units, (inputs,))), *biases]


def _linear(
    role: str, modules: Mapping[str, int], inputs: int, bias: bool, transposed: bool
) -> list[WeightSpec]:
    matrices = tuple(Piece(f"{module}.weight", (rows, inputs)) for module, rows in modules.items())
    biases = tuple(Piece(f"{module}.bias", (rows,)) for module, rows in modules.items())
    matrix = WeightSpec(role, Kind.PROJECTION, matrices, transposed=transposed)
    return [matrix, WeightSpec(f"{role}.bias", Kind.VECTOR, biases)] if bias else [matrix]
