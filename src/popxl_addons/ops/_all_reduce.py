"""All-reduces that communicate in the forward pass, in the backward pass, or in both."""

import jax
import jax.numpy as jnp

import popxl
from popart import popart_exception
from popxl.extend import GradOp, Op, Primitive, Scope, divide, like_input
from popxl_addons.ops._groups import collective_group

_IDENTITY = Primitive("Identity", like_input, lambda x, **_: x, grad=lambda op, dy: dy)


def check_operator(op: str, accepted: tuple[str, ...]) -> None:
    """Require `op` to be one of the `accepted` reductions."""
    if op not in accepted:
        raise popart_exception(
            f"This collective reduces with {' or '.join(map(repr, accepted))}, not {op!r}."
        )


def _reduce(scope: Scope, op: Op, x: jax.Array) -> jax.Array:
    group = op.attrs["group"]
    total = scope.replicas.all_reduce(x, group)
    if op.attrs["operator"] == "add":
        return total
    return divide(total, jnp.asarray(group.group_size, total.dtype))


def _unresolved(x: jax.Array, **_: object) -> jax.Array:
    raise popart_exception(
        "An all-reduce of identical inputs has to be resolved before a Session is made. After "
        "differentiating, call popxl_addons.patterns.apply_pre_alias_patterns(ir)."
    )


class AllReduce:
    """A family of all-reduces, whose ops have the type `name` and take one of `operators`."""

    def __init__(self, name: str, operators: tuple[str, ...]) -> None:
        self.operators = operators
        self._reducing = Primitive(
            name,
            like_input,
            _reduce,
            grad=self._gradient,
            widen=True,
            contextual=True,
            named_after_input=True,
        )
        self._passing = Primitive(
            name, like_input, _unresolved, grad=self._gradient, resolves_to=_IDENTITY, named_after_input=True
        )

    def __call__(
        self, t: popxl.Tensor, op: str, group: popxl.ReplicaGrouping | None, forward: bool, backward: bool
    ) -> popxl.Tensor:
        """Add an op that reduces `t` if `forward`, and its gradient if `backward`."""
        check_operator(op, self.operators)
        primitive = self._reducing if forward else self._passing
        return primitive(t, operator=op, group=collective_group(group), forward=forward, backward=backward)

    def _gradient(self, op: GradOp, dy: popxl.Tensor) -> popxl.Tensor:
        attrs = op.attrs
        return self(dy, attrs["operator"], attrs["group"], attrs["backward"], attrs["forward"])
