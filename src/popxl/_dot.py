"""Graphs as Graphviz text."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from popxl._ir.graph import Graph
from popxl._ir.options import SessionOptions

CHECKS_VARIABLE = "POPART_DOT_CHECKS"


def write_if_enabled(check: str, graphs: Iterable[Graph], options: SessionOptions) -> None:
    """Write one file for each graph in `logDir`, if the options or the environment enable `check`."""
    enabled = {name.upper() for name in (*options.dotChecks, *os.environ.get(CHECKS_VARIABLE, "").split(":"))}
    if "ALL" not in enabled and not (check and check.upper() in enabled):
        return
    folder = Path(options.logDir)
    folder.mkdir(parents=True, exist_ok=True)
    for graph in graphs:
        # The end of a long id is kept, since that is where its number is.
        stem = re.sub(r"[^\w.()-]", "_", f"{check}_{graph.id[-160:] or 'main'}")
        (folder / f"{stem}.dot").write_text(as_dot(graph), encoding="utf-8")


def as_dot(graph: Graph) -> str:
    """A drawing with an ellipse for each tensor and a box for each op."""
    nodes = {t: f"t{index}" for index, t in enumerate(graph.tensors)}
    lines = [f"{node} [label={_quoted(t.name, f'{t.dtype.name} {t.shape}')}];" for t, node in nodes.items()]
    for op in graph._ops:
        lines.append(f"op{op.id} [shape=box, label={_quoted(repr(op), *(g.id for g in op.graphs))}];")
        lines += [f"{nodes[t]} -> op{op.id};" for t in op.inputs if t in nodes]
        lines += [f"op{op.id} -> {nodes[t]};" for t in op.outputs]
    body = "".join(f"  {line}\n" for line in lines)
    return f"digraph {_quoted(graph.id or 'main')} {{\n{body}}}\n"


def _quoted(*lines: str) -> str:
    return '"' + "\\n".join(re.sub(r'["\\]', r"\\\g<0>", line) for line in lines) + '"'
