"""Making an op of a JAX function."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast, overload

import jax
import numpy as np
from jax import tree

from popxl import dtypes
from popxl._ir.gradients import GradOp, derived
from popxl._ir.primitive import Primitive
from popxl._ir.spec import TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops.copies import init

Function = Callable[..., Any]


@overload
def custom_op(
    function: Function,
    /,
    *,
    shape: Function | None = ...,
    grad: Function | None = ...,
    name: str | None = ...,
) -> Function: ...
@overload
def custom_op(
    *, shape: Function | None = ..., grad: Function | None = ..., name: str | None = ...
) -> Callable[[Function], Function]: ...
def custom_op(
    function: Function | None = None,
    /,
    *,
    shape: Function | None = None,
    grad: Function | None = None,
    name: str | None = None,
) -> Function:
    """Decorate a JAX function, so that calling it adds one op to the current graph.

    Each Tensor among the arguments, alone or in a list, tuple or dict, reaches the function as one
    replica's JAX array. Other arguments are fixed when the op is added. Each array that the function
    returns becomes a Tensor.

    Args:
        shape: Takes the same arguments, with Tensors, and returns a `TensorSpec` in place of each
            result. By default JAX traces the function to find them.
        grad: A JAX function `(dy, *arguments)`, where `dy` has the form of the results. It returns a
            gradient or None for each Tensor argument, in order. By default JAX differentiates the function.
        name: The op's type in errors, reports and profiles. By default it is the function's name.
    """
    if function is None:
        return functools.partial(custom_op, shape=shape, grad=grad, name=name)
    op_type = name or getattr(function, "__name__", "custom_op")

    @functools.wraps(function)
    def add_op(*args: Any, **kwargs: Any) -> Any:
        return _Use(op_type, function, shape, grad, args, kwargs).add()

    return add_op


class _Use:
    """One call of a custom op, and the rules of the primitive that is made for it."""

    def __init__(
        self,
        name: str,
        function: Function,
        shape: Function | None,
        grad: Function | None,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        self._name, self._function, self._shape, self._grad = name, function, shape, grad
        # Bound, so that the order of the tensors is that of the parameters however they are passed.
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        self._keywords = list(bound.kwargs)
        leaves, self._arguments = tree.flatten((bound.args, list(bound.kwargs.values())))
        # The function is traced later, by when the caller may have reused an array.
        self._leaves = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        self._tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def add(self) -> Any:
        floats = [index for index, t in enumerate(self._tensors) if t.dtype.on_device.kind in "fc"]
        rule = self._given_gradient if self._grad else derived(*floats)
        op = Primitive(self._name, self._infer, self._lower, grad=rule).apply(*self._tensors)
        return tree.unflatten(self._results, op.outputs)

    def _call(self, function: Function, operands: Sequence[Any], *first: Any) -> Any:
        """Call `function` with the op's arguments, and `operands` in place of its tensors."""
        supply = iter(operands)
        leaves = [next(supply) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        args, values = tree.unflatten(self._arguments, leaves)
        return function(*first, *args, **dict(zip(self._keywords, values, strict=True)))

    def _lower(self, *arrays: jax.Array) -> list[jax.Array]:
        results = tree.leaves(self._call(self._function, arrays))
        expected = cast(Any, self._results).num_leaves
        if len(results) != expected:
            raise popart_exception(f"{self._name} returns {len(results)} arrays, and its `shape` {expected}.")
        return results

    def _infer(self, *tensors: Tensor) -> list[TensorSpec]:
        described = self._call(self._shape, tensors) if self._shape else self._traced(tensors)
        specs, self._results = tree.flatten(described)
        if not all(isinstance(spec, TensorSpec) for spec in specs):
            raise TypeError(f"`shape` must return a popxl.TensorSpec for each result, not {described!r}.")
        return specs

    def _traced(self, tensors: Sequence[Tensor]) -> Any:
        shards = {t.shape: t.meta_shape for t in tensors if t.meta_shape}
        types = [jax.ShapeDtypeStruct(t.shape, t.dtype.on_device) for t in tensors]
        is_wide = any(jax.dtypes.canonicalize_dtype(t.dtype) != t.dtype for t in types)
        with jax.enable_x64(is_wide or jax.enable_x64.value), jax.numpy_rank_promotion("allow"):
            results = jax.eval_shape(lambda *arrays: self._call(self._function, arrays), *types)
        return tree.map(
            lambda r: TensorSpec(r.shape, dtypes.dtype.as_dtype(r.dtype), shards.get(r.shape, ())), results
        )

    def _given_gradient(self, op: GradOp, *dys: Tensor | None) -> list[Tensor | None]:
        grad = self._grad
        assert grad is not None

        def gradients(dy: Any, inputs: list[jax.Array]) -> list[jax.Array | None]:
            returned = self._call(grad, inputs, dy)
            listed = tree.leaves(returned, is_leaf=lambda gradient: gradient is None)
            if len(listed) != len(inputs):
                raise popart_exception(
                    f"`grad` must return a gradient or None for each of the {len(inputs)} tensors that "
                    f"{self._name} takes, but it returns {len(listed)}."
                )
            return listed

        seeds = [init(y.shape, y.dtype) if dy is None else dy for dy, y in zip(dys, op.outputs, strict=True)]
        return custom_op(gradients, name=f"{self._name}Grad")(tree.unflatten(self._results, seeds), op.inputs)
