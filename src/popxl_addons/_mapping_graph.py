"""Graphs that do one thing to each tensor of a tree."""

from collections.abc import Callable

import popxl
from popxl_addons._io_tiles import hinting_io_tiles
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.named_tensors import NamedTensors


def mapping_graph(
    graph_name: str,
    tensors: NamedTensors,
    function: Callable[[str, popxl.Tensor], popxl.Tensor],
    use_io_tiles: bool,
) -> tuple[GraphWithNamedArgs, list[str]]:
    """A graph with a named input like each of `tensors`, and `function(name, input)` as the outputs.

    Inputs and outputs are sorted by name, and the names are returned with the graph. Variable
    factories, or anything else with a shape, a dtype and a meta shape, serve as `tensors` too.
    """
    names, examples = tensors.unpack()
    graph = popxl.gir().create_empty_graph(graph_name)
    with graph, hinting_io_tiles(use_io_tiles):
        inputs = [
            popxl.graph_input(t.shape, t.dtype, name, meta_shape=t.meta_shape)
            for name, t in zip(names, examples, strict=True)
        ]
        for name, t in zip(names, inputs, strict=True):
            popxl.graph_output(function(name, t))
    return GraphWithNamedArgs(graph, NamedTensors.pack(names, inputs)), names
