"""Making an op of a JAX function."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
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
    replica's JAX array. Other arguments, and any globals that the function reads, are fixed when the
    op is added. Each array that the function returns becomes a Tensor.

    Args:
        shape: Takes the same arguments, with Tensors, and returns a `TensorSpec` in place of each
            result. By default they are those that JAX finds.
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
        # The gradient is traced later, by when the caller may have reused an array.
        self._leaves = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        self._tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def add(self) -> Any:
        floats = [i for i, t in enumerate(self._tensors) if jnp.issubdtype(t.dtype.on_device, jnp.inexact)]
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
        with jax.enable_x64(self._uses_64_bits):
            return jax.core.eval_jaxpr(self._jaxpr, self._constants, *arrays)

    def _infer(self, *tensors: Tensor) -> list[TensorSpec]:
        described = self._call(self._shape, tensors) if self._shape else None
        stated = tree.leaves(described)
        if self._shape and not all(isinstance(spec, TensorSpec) for spec in stated):
            raise TypeError(f"`shape` must return a popxl.TensorSpec for each result, not {described!r}.")
        results = self._trace(tensors, stated)
        if not self._shape:
            shards = {t.shape: t.meta_shape for t in tensors if t.meta_shape}
            described = tree.map(
                lambda r: TensorSpec(r.shape, dtypes.dtype.as_dtype(r.dtype), shards.get(r.shape, ())),
                results,
            )
        specs, self._results = tree.flatten(described)
        if (count := len(tree.leaves(results))) != len(specs):
            raise popart_exception(f"{self._name} returns {count} arrays, and its `shape` {len(specs)}.")
        return specs

    def _trace(self, tensors: Sequence[Tensor], stated: Sequence[TensorSpec]) -> Any:
        """Record what the function computes now, since its globals may change before a Session is made."""
        types = [jax.ShapeDtypeStruct(t.shape, t.dtype.on_device) for t in tensors]
        used = [t.dtype for t in types] + [spec.dtype.on_device for spec in stated]
        self._uses_64_bits = jax.enable_x64.value or any(jax.dtypes.canonicalize_dtype(d) != d for d in used)
        trace = jax.make_jaxpr(lambda *arrays: self._call(self._function, arrays), return_shape=True)
        with jax.enable_x64(self._uses_64_bits), jax.numpy_rank_promotion("allow"):
            traced, results = trace(*types)
            # JAX keeps a reference to a NumPy array, which the program may yet edit.
            self._jaxpr, self._constants = traced.jaxpr, [jnp.array(constant) for constant in traced.consts]
        return results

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
