"""Names for where an IPU keeps a tensor. No function takes them."""

import enum
from dataclasses import dataclass

TensorStorage = enum.Enum("TensorStorage", "OnChip OffChip")
ReplicatedTensorSharding = enum.Enum("ReplicatedTensorSharding", "Off On")
TileSet = enum.Enum("TileSet", "Compute IO Undefined")
ExecutionContext = enum.Enum(
    "ExecutionContext",
    "Normal AccumulateOuterFragment WeightsFromHostFragment WeightsToHostFragment "
    "OptimizerFromHostFragment Subgraph",
)


@dataclass(frozen=True)
class TensorLocation:
    """Whether a tensor is on or off the chip, and whether it is sharded over replicas."""

    storage: TensorStorage = TensorStorage.OnChip
    replicated_tensor_sharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off
