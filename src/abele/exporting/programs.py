"""Writing a Session's program and weights to a file that runs without Abele."""

import importlib.util
import os
import tempfile
import zipfile
from pathlib import Path

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

import popxl
from abele.errors import AbeleError
from abele.exporting.equations import Unsupported, all_equations
from popart import popart_exception
from popxl.functional import PureProgram, labelled_op, pure_program

_UPDATED = ".updated"
# Neither format's file can reach 2 GiB.
_MOST_EMBEDDED_BYTES = 1_500_000_000
_PLATFORMS = ("cpu", "cuda", "tpu")
_CALLS_OUTSIDE = {"pure_callback", "io_callback", "debug_callback", "debug_print", "ffi_call", "pallas_call"}


def export_program(session: popxl.Session, path: str | os.PathLike[str]) -> None:
    """Write one run of `session`, with its weights: as ONNX if `path` ends in `.onnx`, else StableHLO.

    Inputs and outputs are named after the streams. A variable that the program updates is an input
    too, and its new value is the output `NAME.updated`. What cannot be exported is an `AbeleError`
    that names its source line, and then nothing is written.
    """
    path = Path(path).expanduser()
    is_onnx = path.suffix.lower() == ".onnx"
    if is_onnx and not importlib.util.find_spec("onnx"):
        raise AbeleError("Writing ONNX needs the package onnx. Install abele[onnx].")
    try:
        program = pure_program(session)
        with jax.enable_x64(program.needs_64_bits), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            (_write_onnx if is_onnx else _write_stablehlo)(program, Path(scratch) / path.name)
            for written in Path(scratch).iterdir():
                written.replace(path.with_name(written.name))
    except Unsupported as error:
        op = labelled_op(error.scopes, session.ir.main_graph)
        raise AbeleError(f"Cannot export the program. {error}\n{op.describe() if op else ''}") from None
    except popart_exception as error:
        raise AbeleError(f"Cannot export the program. {error}") from error
    except OSError as error:
        raise AbeleError(f"Cannot write {path}: {error.strerror}.") from error


def _run(program: PureProgram, arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    variables, inputs = (
        {name: arrays[name] for name in names} for names in (program.variables, program.inputs)
    )
    outputs, updated = program.function(variables, inputs)
    return outputs | {name + _UPDATED: value for name, value in updated.items()}


def _types(program: PureProgram) -> dict[str, jax.ShapeDtypeStruct]:
    return program.inputs | {k: jax.ShapeDtypeStruct(v.shape, v.dtype) for k, v in program.variables.items()}


def _is_large(program: PureProgram) -> bool:
    return sum(value.nbytes for value in program.variables.values()) > _MOST_EMBEDDED_BYTES


def _write_stablehlo(program: PureProgram, path: Path) -> None:
    passed = list(program.variables) if _is_large(program) else program.updated
    types = {name: type_ for name, type_ in _types(program).items() if name in [*program.inputs, *passed]}
    embedded = {name: jax.numpy.asarray(v) for name, v in program.variables.items() if name not in passed}

    @jax.jit
    def run(**arrays: jax.Array) -> dict[str, jax.Array]:
        return _run(program, embedded | arrays)

    _refuse_calls_outside(run.trace(**types).jaxpr)
    path.write_bytes(jax.export.export(run, platforms=_PLATFORMS)(**types).serialize())
    if passed:
        _save_arrays(path.with_name(f"{path.name}.npz"), {name: program.variables[name] for name in passed})


def _save_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """As `numpy.savez`, which cannot take an array named `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _refuse_calls_outside(traced: ClosedJaxpr) -> None:
    for equation, scopes in all_equations(traced.jaxpr):
        if equation.primitive.name in _CALLS_OUTSIDE:
            error = Unsupported(f"An op calls code outside the program, by {equation.primitive.name}.")
            error.scopes = scopes
            raise error


def _write_onnx(program: PureProgram, path: Path) -> None:
    # It is optional.
    from abele.exporting.onnx.model import write_model

    types = _types(program)
    traced, results = jax.make_jaxpr(lambda arrays: _run(program, arrays), return_shape=True)(types)
    _refuse_calls_outside(traced)
    # JAX flattens a dict in the order of its keys.
    inputs = [*program.inputs, *program.updated]
    write_model(path, traced, sorted(types), sorted(results), program.variables, inputs, _is_large(program))
