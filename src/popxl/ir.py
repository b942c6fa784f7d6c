"""The Ir: a whole program, as it is being built."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Literal

from popxl import _dot, _tracing
from popxl._ir.collector import collector_paused
from popxl._ir.editing import remove_graph
from popxl._ir.graph import Graph
from popxl._ir.options import SessionOptions
from popxl._ir.slots import InputData, OutputData, Slot
from popxl._launch import Launch
from popxl.replica_grouping import ReplicaGrouping
from popxl.streams import DeviceToHostStream, HostToDeviceStream

_ir_ids = count()
# Groupings and layouts list every replica.
_MOST_REPLICAS = 2**20
_observers: list[Callable[["Ir"], object]] = []


class Ir:
    """A main graph and the graphs that it calls, run on `replication` replicas in step.

    With `"popdist"` the replicas are shared among the instances that `abele run` started. It also says
    how many there are, unless `replication_factor` is then set. Without a launcher there is one.
    """

    def __init__(self, replication: int | Literal["popdist"] = 1) -> None:
        self._id = next(_ir_ids)
        self._options = SessionOptions.from_environment()
        self._graphs: dict[str, Graph] = {}
        self._graph_numbers = count()
        self._name_suffixes = count()
        self._op_ids = count(100)
        self._remote_buffer_ids = count(1)
        self._has_session = False
        self._left_out: set[Graph] = set()
        self._main_graph = Graph._create(self, "")
        self.num_host_transfers = 1
        self._instances = Launch.current().instances if replication == "popdist" else 1
        self.replication_factor = Launch.current().replicas if replication == "popdist" else replication
        for observer in tuple(_observers):
            observer(self)

    @property
    def id(self) -> int:
        """A number that is unique in the process."""
        return self._id

    @property
    def main_graph(self) -> Graph:
        """The graph that `Session.run` executes."""
        return self._main_graph

    @property
    def num_host_transfers(self) -> int:
        """How many times each stream may be used in one run. It sizes host arrays, and repeats nothing."""
        return self._num_host_transfers

    @num_host_transfers.setter
    def num_host_transfers(self, transfers: int) -> None:
        if transfers < 1:
            raise ValueError(f"num_host_transfers must be at least 1, not {transfers}.")
        self._num_host_transfers = int(transfers)

    @property
    def replication_factor(self) -> int:
        """The number of replicas in all. It may be set until a Session is made."""
        if self._options.enableDistributedReplicatedGraphs:
            return self._options.globalReplicationFactor
        return self.instance_replication_factor

    @replication_factor.setter
    def replication_factor(self, replicas: int) -> None:
        if self._has_session:
            raise RuntimeError("The replication factor cannot change once a Session has been made.")
        if isinstance(replicas, str) or replicas < 1:
            raise ValueError(f"The replication factor must be at least 1, not {replicas!r}.")
        if replicas > _MOST_REPLICAS:
            raise ValueError(f"The replication factor must be at most {_MOST_REPLICAS:,}, not {replicas:,}.")
        local, spare = divmod(int(replicas), self._instances)
        if spare:
            raise ValueError(f"{replicas} replicas cannot be shared equally by {self._instances} instances.")
        self._options.replicatedGraphCount = local
        self._options.enableReplicatedGraphs = local > 1
        if self._instances > 1:
            self._options.enableDistributedReplicatedGraphs = True
            self._options.globalReplicationFactor = int(replicas)
            self._options.globalReplicaOffset = Launch.current().instance * local

    @property
    def instance_replication_factor(self) -> int:
        """The number of replicas that this process drives."""
        return self._options.replicatedGraphCount

    def create_empty_graph(self, name: str | None = None) -> Graph:
        """A new graph with no inputs, ops or outputs."""
        return Graph._create(self, f"{name or 'graph'}_subgraph({next(self._graph_numbers)})")

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Graph:
        """A new graph, built by running the function or Module `fn` once.

        Each Tensor or TensorSpec among the arguments, alone or in a list, becomes an input, by
        reference if its parameter is annotated `TensorByRef`. What `fn` returns becomes the outputs.
        """
        name = _tracing.graph_name(fn)
        bound = _tracing.bind(fn, *args, **kwargs)
        graph = self.create_empty_graph(name)
        try:
            with graph, collector_paused():
                _tracing.trace(fn, bound)
        except BaseException:
            remove_graph(graph)
            raise
        return graph

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        """Groups of `group_size` replicas that are `stride` apart; by default, as many as there are."""
        return ReplicaGrouping._strided(self, stride, group_size)

    def replica_grouping_from_assignments(self, assignment: Sequence[int]) -> ReplicaGrouping:
        """The grouping that puts replica `r` in group `assignment[r]`."""
        if len(assignment) != self.replication_factor:
            raise ValueError(
                f"{assignment} must have one entry for each of {self.replication_factor} replicas."
            )
        return ReplicaGrouping._assigned(self, assignment)

    def get_all_h2d_streams(self) -> set[HostToDeviceStream]:
        """The input streams that some op loads from."""
        return {slot.stream for slot in self._slots() if isinstance(slot, InputData)}

    def get_all_d2h_streams(self) -> set[DeviceToHostStream]:
        """The output streams that some op stores to."""
        return {slot.stream for slot in self._slots() if isinstance(slot, OutputData)}

    def _slots(self) -> list[Slot]:
        ops = (op for graph in self._listed_graphs() for op in graph._ops)
        return [slot for op in ops if op.primitive.slots for slot in op.primitive.slots(op)]

    def _listed_graphs(self) -> list[Graph]:
        """The graphs in the order made, without those that a Session found to be unused."""
        unused = self._left_out and self._left_out.difference(self._main_graph._reachable())
        return [graph for graph in self._graphs.values() if graph not in unused]

    def _record_session(self) -> None:
        self._has_session = True
        self._left_out = set(self._graphs.values()).difference(self._main_graph._reachable())

    def dot_checkpoint(self, check: str, save_dir: Path | str | None = None) -> None:
        """Write each graph as a Graphviz file, if `check` is enabled, in `save_dir` or else `logDir`.

        The option `dotChecks` and the variable `POPART_DOT_CHECKS` list the checks that are enabled.
        If neither is set, this call enables them all.
        """
        if save_dir is not None:
            Path(save_dir).mkdir(parents=True, exist_ok=True)
            self._options.logDir = str(save_dir)
        if not self._options.dotChecks and _dot.CHECKS_VARIABLE not in os.environ:
            self._options.dotChecks = {"ALL"}
        _dot.write_if_enabled(check, self._graphs.values(), self._options)

    def __eq__(self, value: object) -> bool:
        if not isinstance(value, Ir):
            raise TypeError(f"An Ir cannot be compared with {type(value).__name__}.")
        return self is value

    def __hash__(self) -> int:
        return self._id

    def __repr__(self) -> str:
        return f"Ir[id={self._id}]"


@contextmanager
def observe_irs(observer: Callable[[Ir], object]) -> Iterator[None]:
    """Inside the block, call `observer` with each `Ir` that any thread makes."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)
