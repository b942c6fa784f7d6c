"""For tests that add ops to a graph without running them."""

import numpy as np

import popxl


def ones(*shape, dtype="float32"):
    """A variable of the current graph."""
    return popxl.variable(np.ones(shape, dtype))


def ints(*shape):
    return ones(*shape, dtype="int32")
