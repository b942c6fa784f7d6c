"""Warning of lines that look like updates and update nothing. The results stay those of PopXL."""

import functools
import warnings
from collections.abc import Iterator, Sequence

from popxl._ir.aliasing import storage_roots
from popxl._ir.effects import Effects
from popxl._ir.graph import Graph
from popxl._ir.liveness import live_ops
from popxl._ir.op import Op
from popxl._ir.tensor import Tensor


def warn_of_lost_updates(graphs: Sequence[Graph]) -> None:
    """`graphs` each come after those that they call, so the main graph is the last."""
    search = _Search(graphs)
    for op, message in [*search.rebindings(), *search.updated_copies()]:
        warnings.warn_explicit(f"{message}\n{op.describe()}", UserWarning, op.source.file, op.source.line)


class _Search:
    def __init__(self, graphs: Sequence[Graph]) -> None:
        self._graphs, self._effects = graphs, Effects()
        reached = set(graphs)
        self._sites = {
            graph: [site for site in graph._call_sites if site.graph in reached] for graph in graphs
        }

    @functools.cached_property
    def _live(self) -> set[Op]:
        return live_ops(self._graphs, self._effects)

    @functools.cached_property
    def _lasting(self) -> set[Tensor]:
        """The variables, the inputs that they are passed for, and the inputs by reference."""
        lasting = {v._resident for v in self._graphs[-1].variables if v._resident is not None}
        for graph in reversed(self._graphs):
            lasting |= graph._by_ref_inputs
            for site in self._sites[graph]:
                lasting.update(t for t, given in _arguments(site, graph) if storage_roots([given]) & lasting)
        return lasting

    def rebindings(self) -> Iterator[tuple[Op, str]]:
        """`w -= 1` on something that lasts, where nothing uses the new tensor."""
        ops = [op for graph in self._graphs for op in graph._ops if "rebinds_with" in op.hints]
        # Recomputation copies ops, and a line may be run for several graphs. One use shows that it is meant.
        settled = {op.source for op in ops if op in self._live}
        for op in ops:
            if op.source not in settled and storage_roots(op.inputs[:1]) & self._lasting:
                settled.add(op.source)
                yield (
                    op,
                    f"`{op.hints['rebinds_with']}` does not update {op.inputs[0].name}: it makes a new "
                    "tensor, which nothing stores. Only `+=` works in place. Use that, or "
                    "ops.var_updates.copy_var_update_.",
                )

    def updated_copies(self) -> Iterator[tuple[Op, str]]:
        """A write to an input passed by value, where nothing reads what was written."""
        for graph in self._graphs[:-1]:
            if graph._is_loop_wrapper or not self._effects.written_inputs(graph):
                continue
            copies = set(graph._inputs) - graph._by_ref_inputs
            writes: dict[Tensor, list[Op]] = {}
            for op in graph._ops:
                for t in storage_roots(op.inputs[index] for index in self._effects.modified(op)) & copies:
                    writes.setdefault(t, []).append(op)
            for t, ops in writes.items():
                if self._live.isdisjoint(ops) and (site := self._site_that_meant(t)):
                    yield (
                        ops[0],
                        f"The update of {t.name} in {graph.name} is lost, because the call at {site.source} "
                        "passes it by value. Annotate the parameter with popxl.TensorByRef, or use the "
                        "graph's result.",
                    )

    def _site_that_meant(self, graph_input: Tensor) -> Op | None:
        """A call that passes something lasting for `graph_input`, or that does nothing but write to it."""
        graph, sites = graph_input._graph, self._sites[graph_input._graph]
        if any(graph._inputs.index(graph_input) in site.marked for site in sites):
            return None
        if graph_input in self._lasting:
            return sites[0]
        if not self._live.isdisjoint(graph._ops):
            return None
        # A graph with results may use its input as scratch, so the caller must go on to read the argument.
        return next((site for site in sites if not graph._outputs or self._is_read(site, graph_input)), None)

    def _is_read(self, site: Op, graph_input: Tensor) -> bool:
        given = dict(_arguments(site, graph_input._graph)).get(graph_input)
        later = site.graph._ops[site.graph._ops.index(site) + 1 :]
        return any(op in self._live and given in op.inputs for op in later)


def _arguments(site: Op, graph: Graph) -> Iterator[tuple[Tensor, Tensor]]:
    """Each input of `graph` with what `site` passes for it."""
    start = 0
    if len(site.graphs) > 1:
        # The condition comes first, and then the arguments of each branch.
        start = 1 if graph is site.graphs[0] else 1 + site.attrs["then_count"]
    # The wrapper of a loop has inputs of its own at the start.
    skipped = len(graph._inputs) - len(site.inputs) if graph._is_loop_wrapper else 0
    return zip(graph._inputs[skipped:], site.inputs[start:], strict=False)
