"""PopXL on JAX and XLA: build a program as explicit graphs in an `Ir`, and run it in a `Session`."""

import inspect as _inspect

from popxl import analysis, context, dtypes, errors, fp8_utils, ops, transforms, utils
from popxl._compat import attributes as _attributes
from popxl._compat import import_paths as _import_paths
from popxl._compat import jax_log as _jax_log
from popxl._observing import SessionRequest, observe_sessions
from popxl.context import (
    gcg,
    get_current_graph,
    get_ir,
    get_main_graph,
    gir,
    gmg,
    in_sequence,
    io_tiles,
    ipu,
    name_scope,
)
from popxl.dtypes import (
    bfloat16,
    bool,
    complex64,
    complex128,
    double,
    dtype,
    float,
    float8_143,
    float8_152,
    float16,
    float32,
    float64,
    half,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from popxl.graph import Graph
from popxl.ir import Ir, observe_irs
from popxl.module import Module
from popxl.random_seed import create_seeds
from popxl.remote_buffer import RemoteBuffer, remote_buffer, replica_sharded_buffer
from popxl.replica_grouping import ReplicaGrouping
from popxl.session import Session
from popxl.shared_storage import SharedStorage
from popxl.streams import DeviceToHostStream, HostToDeviceStream, d2h_stream, h2d_stream
from popxl.tensor import (
    Tensor,
    TensorByRef,
    TensorSpec,
    constant,
    graph_input,
    graph_output,
    remote_replica_sharded_variable,
    remote_variable,
    replica_sharded_variable,
    variable,
)
from popxl.tensorlocation import (
    ExecutionContext,
    ReplicatedTensorSharding,
    TensorLocation,
    TensorStorage,
    TileSet,
)

__all__ = [name for name, member in vars().items() if name[0] != "_" and not _inspect.ismodule(member)]

_attributes.install()
_import_paths.install()
_jax_log.install()
