"""Why a product with a compressed weight does not run on a native kernel."""

from collections.abc import Iterator

import popxl
from abele_kernels import kernel_name
from popxl.analysis import Analysis
from popxl.extend import Op, call_sites, graph_of, ops_of, producer

# What these make of a weight is no longer a weight.
_CONSUMERS = ("MatMul", "Gather", "Reduce", "Conv")


def unfused_products(graphs: list[popxl.Graph], analysis: Analysis) -> dict[Op, str]:
    """The reason for each matmul that has a compressed weight behind it, and reads it some other way."""
    if not analysis.deferred:
        return {}
    products = (op for graph in graphs for op in ops_of(graph) if op.primitive.name == "MatMul")
    search = _Search(analysis)
    return {op: reason for op in products if (reason := search.reason(op))}


class _Search:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        # Tensors with no compressed weight behind them, which need not be walked again.
        self._plain: set[popxl.Tensor] = set()

    def reason(self, product: Op) -> str | None:
        for operand in product.inputs:
            if culprit := self._expander(operand):
                return (
                    f"{culprit.primitive.name}, at {culprit.source}, needs the whole weight decompressed. "
                    "Only transposes, float casts, copies and calls keep it compressed on its way to a "
                    "matmul; a loop does if the weight is not among its outputs."
                )
        compressed = [t in self._analysis.deferred for t in product.inputs]
        if not any(compressed) or product not in self._analysis.compiled:
            return None
        if all(compressed):
            return "Both operands are compressed, so the left one is decompressed whole."
        if self._analysis.kernels.get(product) not in (None, "dense_matmul"):
            return None
        if kernel_name() == "gpu":
            return "On a GPU only LinearGQ's format has a kernel, and XLA decompresses others in blocks."
        if kernel_name() == "xla":
            return "No native kernel is in use (see `abele devices`), so XLA decompresses it in blocks."
        return "No kernel multiplies by this format in this orientation, so it is decompressed whole."

    def _expander(self, operand: popxl.Tensor) -> Op | None:
        """The nearest op before `operand` that was given a compressed weight and passed on an array."""
        seen: set[popxl.Tensor] = set()
        pending = [operand]
        while pending:
            tensor = pending.pop()
            if tensor in seen or tensor in self._plain:
                continue
            seen.add(tensor)
            for op, origin in _origins(tensor):
                if origin in self._analysis.deferred and tensor not in self._analysis.deferred:
                    return op
                pending.append(origin)
        self._plain |= seen
        return None


def _origins(tensor: popxl.Tensor) -> Iterator[tuple[Op, popxl.Tensor]]:
    """The tensors that `tensor` comes from, in any graph, each with the op that leads from it."""
    op, graph = producer(tensor), graph_of(tensor)
    if op is None:
        if tensor in graph.inputs:
            # Counted from the end, since a loop's graph has inputs of its own at the start.
            index = graph.inputs.index(tensor) - len(graph.inputs)
            for site in call_sites(graph):
                yield from ((site, passed[index]) for passed in _passed(site, graph) if -index <= len(passed))
    elif op.graphs:
        index = op.outputs.index(tensor) - len(op.outputs)
        yield from ((op, g.outputs[index]) for g in op.graphs if -index <= len(g.outputs))
    elif not op.primitive.name.startswith(_CONSUMERS):
        yield from ((op, t) for t in op.inputs)


def _passed(site: Op, graph: popxl.Graph) -> list[list[popxl.Tensor]]:
    """The arguments that `site` gives `graph`: two lists, if that is both branches of a conditional."""
    if len(site.graphs) == 1:
        return [site.inputs]
    boundary = 1 + site.attrs["then_count"]
    sides = site.inputs[1:boundary], site.inputs[boundary:]
    return [passed for branch, passed in zip(site.graphs, sides, strict=True) if branch is graph]
