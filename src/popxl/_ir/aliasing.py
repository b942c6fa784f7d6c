"""Which tensors share storage."""

from collections.abc import Iterable

from popxl._ir.tensor import Tensor


def aliased_inputs(tensor: Tensor) -> list[Tensor]:
    """The tensors whose storage `tensor` directly shares: none, except for a view or an in-place result."""
    op = tensor._producer
    if op is None or tensor is not op.output:
        return []
    if op.primitive.in_place:
        return op.inputs[:1]
    return op.inputs if op.primitive.write_back else []


def storage_roots(tensors: Iterable[Tensor]) -> set[Tensor]:
    """The tensors that own the storage which a write to any of `tensors` lands in."""
    pending = list(tensors)
    seen = set(pending)
    roots = set()
    while pending:
        tensor = pending.pop()
        sources = aliased_inputs(tensor)
        if not sources:
            roots.add(tensor)
        pending += [source for source in sources if source not in seen]
        seen.update(sources)
    return roots


def before_modifiers(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is merely a later handle to."""
    while (op := tensor._producer) and op.primitive.in_place and tensor is op.output:
        tensor = op.inputs[0]
    return tensor
