"""Small modules for tests of the addons."""

from functools import partial

import numpy as np

import popxl
from popxl_addons import Module

X = np.float32([[1, 2], [3, -1]])
W = np.float32([[2, 0], [1, 3]])
B = np.float32([5, -4])
DY = np.float32([[1, -2], [4, 3]])
SPEC = popxl.TensorSpec((2, 2), popxl.float32)


class Affine(Module):
    def build(self, x):
        y = x @ self.add_variable_input("w", partial(np.copy, W))
        return y + self.add_variable_input("b", partial(np.copy, B))


class Scale(Module):
    def build(self, x):
        return x * self.add_variable_input("w", partial(np.copy, W))


def module_of(build, **kwargs):
    """An instance of a module with this `build`."""
    return type("Custom", (Module,), {"build": build})(**kwargs)


def forward_and_backward(bound, gradient, x, dy, state=None):
    """The first output of a bound graph, followed by the outputs of its gradient graph."""
    call = bound.call_with_info(x)
    activations = gradient.grad_graph_info.inputs_dict(call)
    return call.outputs[0], *gradient.bind(state).call(dy, args=activations)
