"""The names of `popart` that PopXL programs use."""

from popart._devices import (
    DeviceConnectionType,
    DeviceManager,
    DeviceSelectionCriterion,
    SyncPattern,
)
from popart._logger import getLogger, initializePoplarDebugInfo
from popart._types import DataType, versionString
from popxl._compat.facades import DataFlow
from popxl._compat.patterns import Patterns, PatternsLevel
from popxl._compat.sessions import AnchorReturnType, InferenceSession, PyStepIO, PyWeightsIO
from popxl._devices import DeviceInfo, DeviceType
from popxl._ir.options import SessionOptions, VirtualGraphMode
from popxl.errors import (
    popart_exception,
    popart_internal_exception,
    popart_runtime_error,
    poplar_application_runtime_error,
    poplar_exception,
    poplar_runtime_error,
)
from popxl.ops.collectives.collectives import CollectiveOperator, CommGroup, CommGroupType
