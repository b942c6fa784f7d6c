"""Layer normalisation of features that are spread over replicas."""

import popxl
from popxl_addons.layers._weights import add_scale_and_shift
from popxl_addons.module import Module
from popxl_addons.ops.layer_norm_distributed import layer_norm_distributed

__all__ = ["LayerNormDistributed"]


class LayerNormDistributed(Module):
    """Normalises rows of which each replica of a group, by default all, holds `(rows, local features)`.

    `weight` and `bias` are `(local features,)`, and differ between the replicas of a group.
    """

    def __init__(self, replica_grouping: popxl.ReplicaGrouping | None = None) -> None:
        super().__init__()
        self.replica_grouping = replica_grouping

    def build(self, x: popxl.Tensor, eps: float = 1e-5) -> popxl.Tensor:
        """Declare the variables, in the dtype of `x`, and apply them to it."""
        group = self.replica_grouping or popxl.gir().replica_grouping()
        weight, bias = add_scale_and_shift(self, x.shape[-1], x.dtype, group.transpose())
        return layer_norm_distributed(x, weight, bias, eps, group)
