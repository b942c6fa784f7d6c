"""A digest of everything that decides what a program compiles to, found without tracing it."""

import dataclasses
import enum
import functools
import glob
import hashlib
import importlib.util
import json
import operator
import os
import platform
import sys
import threading
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import jax
import numpy as np

from popxl import dtypes
from popxl._compiler.program import Program
from popxl._ir.graph import Graph
from popxl._ir.op import Op
from popxl._ir.primitive import Primitive
from popxl._ir.spec import TensorSpec
from popxl._ir.tensor import Constant, Tensor
from popxl.remote_buffer import RemoteBuffer
from popxl.replica_grouping import ReplicaGrouping
from popxl.streams import Stream

_OUR_PACKAGES = ("popxl", "popxl_addons", "abele", "abele_kernels")
# Their code is covered by `_code_versions`, so a name is enough to identify a function of theirs.
_KNOWN_PACKAGES = {*_OUR_PACKAGES, "jax", "numpy", "builtins", "math", "_operator"}
_PLAIN = (type(None), int, float, str, bytes, range, np.dtype, dtypes.dtype)
_ARRAYS = (np.ndarray, np.generic, jax.Array)
_OPTIONS_WITHOUT_EFFECT = ("cachePath", "logDir", "dotChecks")
_JAX_SETTINGS = ("jax_default_matmul_precision", "jax_default_prng_impl", "jax_threefry_partitionable")
# Sessions that are made at once would each read all the source.
_READING_CODE = threading.Lock()


class _UnknownCode(Exception):
    """The program holds a custom op or object, whose effect only tracing can show."""


def surroundings(program: Program) -> str:
    """The options, code and hardware under which `program` is compiled."""
    options = {k: v for k, v in vars(program.ir._options).items() if k not in _OPTIONS_WITHOUT_EFFECT}
    device = jax.config.values["jax_default_device"] or jax.local_devices()[0]
    with _READING_CODE:
        versions = _code_versions()
    return json.dumps(
        [
            options,
            versions,
            [device, getattr(device, "device_kind", None), platform.machine()],
            np.show_config("dicts").get("SIMD Extensions"),
            [os.environ.get(name) for name in ("XLA_FLAGS", "ABELE_KERNEL")],
            [jax.config.values.get(name) for name in _JAX_SETTINGS],
        ],
        sort_keys=True,
        default=repr,
    )


@functools.cache
def _code_versions() -> list[str]:
    # A version number would miss the edits to a checkout.
    source = hashlib.sha256()
    origins = [spec.origin for spec in map(importlib.util.find_spec, _OUR_PACKAGES) if spec and spec.origin]
    for origin in origins:
        pattern = os.path.join(glob.escape(os.path.dirname(origin)), "**", "*.py")
        for path in sorted(glob.glob(pattern, recursive=True)):
            with open(path, "rb", buffering=0) as file:
                source.update(file.read())
    return [source.hexdigest(), jax.__version__, sys.modules["jaxlib"].__version__, np.__version__]


def content(program: Program, lower: Callable[[], jax.stages.Lowered]) -> str:
    """A text that differs between programs that compute differently. They are lowered only if need be."""
    try:
        return _structure(program)
    except _UnknownCode:
        return lower().as_text()


def _structure(program: Program) -> str:
    """A digest of the ops and the calling convention. Names and the values of variables play no part."""
    digest = _Digest()
    digest.add([program.replicas, program.transfers, program.int8_activations, program.graphs])
    digest.add([program.updated, [(key, key in program.shared) for key in program.fixed]])
    digest.add([program.spread.count, program.spread.fold, bool(program.on_host)])
    digest.add([program.inputs, program.outputs, program.counters])
    return digest.hash.hexdigest()


class _Digest:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        # Objects are numbered as they are met, and kept so that no other takes their `id`.
        self._met: dict[int, tuple[int, Any]] = {}

    def add(self, value: Any) -> None:
        if id(value) in self._met:
            self._write(f"#{self._met[id(value)][0]}")
        elif isinstance(value, _PLAIN):
            self._write(repr(value))
        elif isinstance(value, (list, tuple)):
            self._write(f"[{len(value)}")
            for item in value:
                self.add(item)
        elif not isinstance(value, (Tensor, Op)) and isinstance(value, _ARRAYS) and value.dtype != object:
            self._write(
                f"{value.dtype}{value.shape}{hashlib.sha256(np.asarray(value).tobytes()).hexdigest()}"
            )
        elif isinstance(value, dict):
            self.add(list(value.items()))
        else:
            self._met[id(value)] = len(self._met), value
            self._write(type(value).__name__)
            self.add(_contents(value))

    def _write(self, text: str) -> None:
        self.hash.update(f"{text};".encode())


def _contents(value: Any) -> Any:
    """The parts of `value` that a lowering can depend on."""
    match value:
        case Constant():
            return value._data
        case Tensor() | TensorSpec():
            return repr((value.shape, value.dtype, value.meta_shape))
        case Op():
            return (
                value.primitive,
                value.inputs,
                value.outputs,
                value.keywords,
                value.attrs,
                sorted(value.marked),
            )
        case Graph():
            return value._inputs, value._ops, value._outputs, value._recomputes
        case Primitive():
            return {k: v for k, v in vars(value).items() if k not in ("infer", "grad", "resolves_to")}
        case Stream():
            return value.spec
        case RemoteBuffer():
            return value.entries, value.tensor_shape, value.tensor_dtype
        case ReplicaGrouping():
            return value.assignment
        case enum.Enum():
            return type(value), value.name
        case slice():
            return value.start, value.stop, value.step
        case functools.partial():
            return value.func, value.args, value.keywords
        case MethodType():
            return value.__func__, value.__self__
    if name := _known_name(value):
        return name
    if isinstance(value, FunctionType) and _is_known(value.__globals__.get("__name__")):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        place = value.__globals__["__name__"], repr(list(value.__code__.co_positions()))
        return place, cells, value.__defaults__, value.__kwdefaults__
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value), [getattr(value, field.name) for field in dataclasses.fields(value)]
    raise _UnknownCode(repr(value))


def _is_known(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _KNOWN_PACKAGES


def _known_name(value: Any) -> str | None:
    """The name under which a known package defines this function or class."""
    module = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
    try:
        is_named = _is_known(module) and operator.attrgetter(name)(sys.modules[str(module)]) is value
    except (AttributeError, KeyError):
        return None
    return f"{module}.{name}" if is_named else None
