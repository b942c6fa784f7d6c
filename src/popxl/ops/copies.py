"""Ops that copy, convert, place or allocate a tensor."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from popxl import dtypes
from popxl._ir.context import CONTEXT, Placement
from popxl._ir.deferred import Deferred, Value
from popxl._ir.locating import located
from popxl._ir.primitive import Primitive
from popxl._ir.spec import TensorSpec, as_shape
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._rules import like_input, required_tensor

__all__ = ["cast", "detach", "detach_", "identity", "init", "io_tile_copy", "ipu_copy", "rename"]


def copying(name: str, differentiable: bool = False) -> Primitive:
    """A primitive whose result has the value of its input."""
    grad = (lambda op, dy: dy) if differentiable else None
    return Primitive(name, like_input, lambda x: x, grad=grad, accepts_deferred=True, named_after_input=True)


def _cast(x: Value, source: dtypes.dtype, target: dtypes.dtype) -> Value:
    if source.is_float8:
        raise popart_exception("Float8 is converted by ops.pow2scale_cast_from_fp8, not by ops.cast.")
    if isinstance(x, Deferred):
        return x.astype(target.on_device) or x.dense()
    return x.astype(target.on_device)


def _zeros(spec: TensorSpec) -> jax.Array:
    return jnp.zeros(spec.shape, spec.dtype.on_device)


IDENTITY = copying("Identity", differentiable=True)
DETACH = replace(copying("Detach"), lower=lax.stop_gradient)
DETACH_ = DETACH.as_view(lambda new, old: [new])
IPU_COPY = copying("IpuCopy")
IO_TILE_COPY = copying("IoTileCopy")
INIT = Primitive("Init", lambda spec: spec, _zeros)
CAST = Primitive(
    "Cast",
    lambda t, source, target: TensorSpec(t.shape, target, t.meta_shape),
    _cast,
    grad=lambda op, dy: dy if op.attrs["source"].is_floating_point else None,
    accepts_deferred=True,
)


@located
def identity(t: Tensor, output_name: str | None = None) -> Tensor:
    """A copy of `t`, named `output_name`."""
    return IDENTITY(t, name=output_name or f"identity_{required_tensor(t).name}")


rename = identity


@located
def detach(t: Tensor) -> Tensor:
    """A copy of `t` through which no gradient flows."""
    return DETACH(t)


@located
def detach_(t: Tensor) -> Tensor:
    """A view of the whole of `t` through which no gradient flows."""
    return DETACH_(t)


@located
def cast(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    """A copy of `t` in another dtype, of the same shape. Floats are truncated to integers."""
    if not isinstance(data_type, dtypes.dtype):
        raise TypeError(f"ops.cast needs a popxl dtype, such as popxl.float16, not {data_type!r}.")
    if data_type.is_float8:
        raise TypeError(f"ops.cast cannot make {data_type}; use ops.pow2scale_cast_to_fp8.")
    return CAST(t, source=required_tensor(t).dtype, target=data_type, name=f"{t.name}_{data_type.name}")


@located
def init(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    init_type: Literal["zero", "undef"] = "zero",
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """A writable tensor of `shape` that is set to zeros each time that the op runs."""
    if init_type not in ("zero", "undef"):
        raise ValueError(f"init_type must be 'zero' or 'undef', not {init_type!r}.")
    spec = TensorSpec(tuple(shape), dtype, as_shape(meta_shape))
    return INIT(spec=spec, name=name, hints={"init_type": init_type})


@located
def ipu_copy(t: Tensor, destination: int, source: int | None = None) -> Tensor:
    """A copy of `t` that is recorded as being on IPU `destination`. No gradient flows through it."""
    placement = required_tensor(t)._find_placement()
    if source is None and placement is not None:
        source = placement.ipu
    if source is None:
        raise ValueError(f"Could not infer the ipu of {t}. Please specify `source` when copying it.")
    with CONTEXT.using(ipu_id=source):
        copy = IPU_COPY(
            t, name=f"{t.name}_c{destination}", hints={"source": source, "destination": destination}
        )
    copy._placement = Placement(destination, CONTEXT.placement.tile_set)
    return copy


@located
def io_tile_copy(t: Tensor) -> Tensor:
    """A copy of `t` that is recorded as being on the other tile set. No gradient flows through it."""
    source = required_tensor(t)._find_placement() or CONTEXT.placement
    ipu = CONTEXT.ipu_id if source.ipu is None else source.ipu
    t._placement = t._placement or source
    with CONTEXT.using(ipu_id=ipu, io_tile_set=source.tile_set == "compute"):
        return IO_TILE_COPY(t, name=f"{t.name}_iotilecopy")
