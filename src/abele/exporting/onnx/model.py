"""Converting a jaxpr, with its calls, branches and loops, and saving the model."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from onnx import helper

from abele.exporting.equations import Unsupported, portable_branch, scopes_of
from abele.exporting.onnx import arithmetic, movement, products
from abele.exporting.onnx.builder import Array, Builder, described, held_as

_OPSET = 18
_IR_VERSION = 8
_INEXACT = arithmetic.INEXACT | products.RULES
_RULES = _INEXACT | arithmetic.EXACT | movement.RULES
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}


def write_model(
    path: Path,
    traced: Any,
    argument_names: Sequence[str],
    result_names: Sequence[str],
    weights: Mapping[str, np.ndarray],
    inputs: Sequence[str],
    is_large: bool,
) -> None:
    """Save a jaxpr. Each argument is one of `weights`, one of `inputs`, or both, and so has a default."""
    model = helper.make_model(
        helper.make_graph([], path.stem, [], []),
        producer_name="abele",
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    with open(f"{path}.data", "wb") if is_large else contextlib.nullcontext() as external:
        b = Builder(model.graph, external)
        for name, value in weights.items():
            b.initializer(name, value)
        types: dict[str, Any] = dict(zip(argument_names, traced.in_avals, strict=True))
        model.graph.input.extend(described(name, types[name].shape, types[name].dtype) for name in inputs)
        results = _convert(b, traced, [b.widened(name, aval.dtype) for name, aval in types.items()])
    for name, result, aval in zip(result_names, results, traced.out_avals, strict=True):
        b.nodes.append(helper.make_node("Identity", [b.cast(result, aval.dtype)], [name]))
        model.graph.output.append(described(name, aval.shape, aval.dtype))
    model.graph.node.extend(b.nodes)
    path.write_bytes(model.SerializeToString())


def _convert(b: Builder, traced: Any, arguments: Sequence[str]) -> list[str]:
    """The results of a jaxpr, closed or not."""
    jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
    stored = [b.constant(value, v.aval.dtype) for v, value in zip(jaxpr.constvars, constants, strict=True)]
    names = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*stored, *arguments], strict=True))

    def read(atom: Any) -> Array:
        aval = atom.aval
        return Array.like(
            b.constant(atom.val, aval.dtype) if isinstance(atom, Literal) else names[atom], aval
        )

    for equation in _live_equations(jaxpr):
        try:
            results = _convert_equation(b, equation, [read(atom) for atom in _operands(equation)])
        except Unsupported as error:
            error.scopes = scopes_of(equation) + error.scopes
            raise
        names.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _operands(equation: JaxprEqn) -> Sequence[Any]:
    return equation.invars[1:] if portable_branch(equation) else equation.invars


def _live_equations(jaxpr: Jaxpr) -> list[JaxprEqn]:
    needed, live = {id(atom) for atom in jaxpr.outvars}, []
    for equation in reversed(jaxpr.eqns):
        if any(id(result) in needed for result in equation.outvars):
            live.append(equation)
            needed.update(map(id, _operands(equation)))
    return live[::-1]


def _convert_equation(b: Builder, equation: JaxprEqn, operands: list[Array]) -> Sequence[str]:
    name, params = equation.primitive.name, equation.params
    types: list[Any] = [result.aval for result in equation.outvars]
    if branch := portable_branch(equation):
        return _convert(b, branch, operands)
    if name in _CALLS:
        return _convert(b, params.get("jaxpr") or params["call_jaxpr"], operands)
    if name == "cond":
        return _choose(b, operands[0], 0, params["branches"], operands[1:])
    if name == "while":
        return _while(b, operands, **params)
    if name == "scan":
        return _scan(b, operands, types, params["jaxpr"], params["length"], params["reverse"])
    if name not in _RULES:
        raise Unsupported(f"ONNX has no counterpart of JAX's {name}.")
    results = _RULES[name](b, types[0], *operands, **params)
    results = [results] if isinstance(results, str) else results
    return [b.narrowed(y, t.dtype) if name in _INEXACT else y for y, t in zip(results, types, strict=True)]


def _subgraph(
    b: Builder, inputs: Sequence[Array], outputs: Sequence[str], types: Sequence[Any]
) -> onnx.GraphProto:
    declared = [
        described(b("Identity", y), t.shape, held_as(t.dtype)) for y, t in zip(outputs, types, strict=True)
    ]
    return helper.make_graph(
        b.nodes, b.name(), [described(x, x.shape, held_as(x.dtype)) for x in inputs], declared
    )


def _choose(
    b: Builder, index: str, first: int, branches: Sequence[ClosedJaxpr], operands: list[Array]
) -> list[str]:
    if first == len(branches) - 1:
        return _convert(b, branches[first], operands)
    types, then, otherwise = branches[0].out_avals, b.nested(), b.nested()
    graphs = {
        "then_branch": _subgraph(then, [], _convert(then, branches[first], operands), types),
        "else_branch": _subgraph(
            otherwise, [], _choose(otherwise, index, first + 1, branches, operands), types
        ),
    }
    return b.nodes_out(len(types), "If", b("LessOrEqual", index, b.constant(first)), **graphs)


def _loop_inputs(b: Builder, carried: Sequence[Array]) -> list[Array]:
    """The iteration's number, whether the loop goes on, and the carried values."""
    return [Array.like(b.name(), like) for like in (np.int64(0), np.True_, *carried)]


def _while(
    b: Builder,
    operands: list[Array],
    cond_jaxpr: ClosedJaxpr,
    body_jaxpr: ClosedJaxpr,
    cond_nconsts: int,
    body_nconsts: int,
) -> list[str]:
    for_test, for_body = operands[:cond_nconsts], operands[cond_nconsts:][:body_nconsts]
    carried = operands[cond_nconsts + body_nconsts :]
    if cond_jaxpr.out_avals[0].shape:
        raise Unsupported("ONNX has no loop that each replica leaves at its own time.")
    inner, inputs = b.nested(), _loop_inputs(b, carried)
    results = _convert(inner, body_jaxpr, [*for_body, *inputs[2:]])
    body = _subgraph(inner, inputs, _convert(inner, cond_jaxpr, [*for_test, *results]) + results, inputs[1:])
    return b.nodes_out(
        len(carried), "Loop", "", *_convert(b, cond_jaxpr, for_test + carried), *carried, body=body
    )


def _scan(
    b: Builder, operands: list[Array], types: list[Any], step: ClosedJaxpr, length: int, reverse: bool
) -> list[str]:
    # What is scanned over, or stacked, has one more axis outside the loop than in it.
    whole = sum(len(x.shape) == aval.ndim for x, aval in zip(operands, step.in_avals, strict=True))
    count = sum(outer.ndim == aval.ndim for outer, aval in zip(types, step.out_avals, strict=True))
    fixed, carried = operands[: whole - count], operands[whole - count : whole]
    inner, inputs = b.nested(), _loop_inputs(b, carried)
    turn = inner("Sub", b.constant(length - 1), inputs[0]) if reverse else inputs[0]
    results = _convert(
        inner, step, [*fixed, *inputs[2:], *(inner("Gather", x, turn) for x in operands[whole:])]
    )
    body = _subgraph(inner, inputs, [inputs[1], *results], [inputs[1], *step.out_avals])
    outputs = b.nodes_out(
        len(types), "Loop", b.constant(length), b.constant(True, np.bool_), *carried, body=body
    )
    return outputs[:count] + [
        movement.RULES["rev"](b, None, y, [0]) if reverse else y for y in outputs[count:]
    ]
