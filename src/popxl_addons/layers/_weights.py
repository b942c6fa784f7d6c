"""The variables that layers have in common: their first values, and their data from PyTorch."""

from functools import partial
from typing import Any

import numpy as np

import popxl
from popxl.utils import to_numpy
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import WeightsDict


def truncated_normal(shape: tuple[int, ...]) -> np.ndarray:
    """Normal values with deviation 0.02, cut at twice that, from NumPy's global generator."""
    # Importing scipy.stats takes about as long as importing JAX.
    from scipy.stats import truncnorm

    return truncnorm.rvs(-2, 2, loc=0, scale=0.02, size=shape)


def add_scale_and_shift(
    module: Module, width: int, dtype: popxl.dtype, grouping: popxl.ReplicaGrouping | None
) -> tuple[popxl.Tensor, popxl.Tensor]:
    """Declare the `weight` of ones and the `bias` of zeros that follow a normalisation."""
    return (
        module.add_variable_input("weight", partial(np.ones, width), dtype, replica_grouping=grouping),
        module.add_variable_input("bias", partial(np.zeros, width), dtype, replica_grouping=grouping),
    )


def bias_data(variables: NamedTensors, bias: Any, dtype: popxl.dtype) -> dict[popxl.Tensor, np.ndarray]:
    """Data for `variables.bias` if there is one, in whatever shape it has."""
    if "bias" not in variables:
        return {}
    if bias is None:
        raise ValueError(f"The PyTorch layer has no bias to give to {variables.bias.name}.")
    return {variables.bias: to_numpy(bias, dtype).reshape(variables.bias.shape)}


def weight_and_bias(variables: NamedTensors, weight: Any, bias: Any, dtype: popxl.dtype) -> WeightsDict:
    """Data for `variables.weight`, and the `bias_data`."""
    return WeightsDict({variables.weight: to_numpy(weight, dtype)} | bias_data(variables, bias, dtype))
