"""Attaches a derivative to an op. `torch.library.register_autograd` refuses keyword-only tensors."""

import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload


class Derivative(NamedTuple):
    """`rule(grad, call, other_outputs)` turns the first output's float32 gradient into those of `inputs`.

    `call` has the op's arguments as attributes. A rule runs on the device, so that it can be traced.
    """

    inputs: tuple[str, ...]
    rule: Callable[[Tensor, Any, tuple[Tensor, ...]], Sequence[Tensor | None]]


def autograd_kernel(
    op: OpOverload, signature: inspect.Signature, derivative: Derivative
) -> Callable[..., Any]:
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}

    def forward(ctx: Any, arguments: dict[str, Any], *inputs: Tensor | None) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            result = op(**arguments)
        outputs = result if isinstance(result, tuple) else (result,)
        others = [output for output in outputs[1:] if isinstance(output, Tensor)]
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        ctx.mark_non_differentiable(*others)
        ctx.save_for_backward(*tensors.values(), *others)
        ctx.tensor_names = list(tensors)
        ctx.options = {name: value for name, value in arguments.items() if name not in tensors}
        return result

    def backward(ctx: Any, grad: Tensor, *unused: Any) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        arguments = ctx.options | dict(zip(ctx.tensor_names, saved, strict=False))
        grads = derivative.rule(grad.float(), SimpleNamespace(**arguments), saved[len(ctx.tensor_names) :])
        return None, *(
            None if found is None else found.to(arguments[name].dtype)
            for name, found in zip(derivative.inputs, grads, strict=True)
        )

    methods = {
        "forward": staticmethod(forward),
        "backward": staticmethod(torch.autograd.function.once_differentiable(backward)),
    }
    function: Any = type(op._opname, (torch.autograd.Function,), methods)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        inputs = [arguments[name] for name in derivative.inputs]
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs):
            return function.apply(arguments, *inputs)
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args, **kwargs)

    return kernel
