"""The settings of one Ir, which are read when a Session is made."""

import enum
import os
from dataclasses import dataclass, field


class VirtualGraphMode(enum.Enum):
    Off = 0
    Manual = 1
    Auto = 2
    ExecutionPhases = 3


@dataclass
class SessionOptions:
    """Named as programs spell them. Any other attribute may be set, and is only stored."""

    enableInplaceAmbiguityChecking: bool = True
    enableStochasticRounding: bool = False
    throwIfLog2ScaleTensorNotInRange: bool = True
    partialsTypeMatMuls: str = ""
    numIOTiles: int = 0

    enableEngineCaching: bool = False
    cachePath: str = "session_cache"
    dotChecks: set[str] = field(default_factory=set)
    logDir: str = ""

    enableReplicatedGraphs: bool = False
    replicatedGraphCount: int = 1
    enableDistributedReplicatedGraphs: bool = False
    globalReplicationFactor: int = 1
    globalReplicaOffset: int = 0

    engineOptions: dict[str, str] = field(default_factory=dict)
    convolutionOptions: dict[str, str] = field(default_factory=dict)
    matmulOptions: dict[str, str] = field(default_factory=dict)
    gclOptions: dict[str, str] = field(default_factory=dict)
    lstmOptions: dict[str, str] = field(default_factory=dict)
    reportOptions: dict[str, str] = field(default_factory=dict)
    aliasZeroCopy: bool = True
    useHostCopyOps: bool = True
    enableExplicitMainLoops: bool = True
    explicitRecomputation: bool = True
    constantWeights: bool = True
    virtualGraphMode: VirtualGraphMode = VirtualGraphMode.Manual

    @classmethod
    def from_environment(cls) -> "SessionOptions":
        """The defaults, with the executable cache on if the environment names a folder for it."""
        folder = os.environ.get("POPXL_CACHE_DIR") or os.environ.get("POPART_CACHE_DIR")
        return cls(enableEngineCaching=True, cachePath=folder) if folder else cls()
