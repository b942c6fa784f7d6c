"""Recording runs as a trace that Perfetto opens, with the names of the program's ops."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from popxl._compiler.labels import origins
from popxl._ir.graph import Graph

# A trace has an event for each instruction that is executed, so it must stop growing.
RECORDED_RUNS = 10
_RUN = "Session.run"

Event = dict[str, Any]


class Profiled:
    """An executable whose first runs are written to `path`, in Chrome's JSON trace format."""

    def __init__(
        self, executable: jax.stages.Compiled, graphs: Sequence[Graph], path: str | os.PathLike[str]
    ) -> None:
        self._executable: Callable[..., Any] = executable
        self._origins = origins(executable.as_text() or "", graphs)
        self._path = Path(path).absolute()
        self._events: list[Event] = []
        self._tracks: dict[str, int] = {}
        self._runs = 0
        self._end = 0.0
        # A path that cannot be written fails now, and not in a run, whose results would be lost.
        self._write()

    def __call__(self, *arguments: Any) -> Any:
        if self._runs == RECORDED_RUNS:
            return self._executable(*arguments)
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder, profiler_options=options), jax.profiler.TraceAnnotation(_RUN):
                results = jax.block_until_ready(self._executable(*arguments))
            (recording,) = Path(folder).rglob("*.xplane.pb")
            events = list(self._labelled(jax.profiler.ProfileData.from_file(str(recording))))
        # Each recording has a clock of its own, so runs are laid end to end.
        shift = self._end - min(event["ts"] for event in events)
        self._events += [event | {"ts": event["ts"] + shift} for event in events]
        self._end = shift + max(event["ts"] + event["dur"] for event in events)
        self._runs += 1
        self._write()
        return results

    def _labelled(self, recording: Any) -> Iterator[Event]:
        for plane in recording.planes:
            for line in plane.lines:
                for event in line.events:
                    instruction = dict(event.stats).get("hlo_op")
                    if event.name == _RUN:
                        track, labels = "Runs", {"name": f"{_RUN} {self._runs}"}
                    elif instruction:
                        track, labels = f"{plane.name} {line.name}", self._labels(instruction)
                    else:
                        continue
                    times = {"ts": event.start_ns / 1000, "dur": event.duration_ns / 1000}
                    thread = self._tracks.setdefault(track, len(self._tracks) + 1)
                    yield {"ph": "X", "pid": 1, "tid": thread} | times | labels

    def _labels(self, instruction: str) -> Event:
        if instruction not in self._origins:
            return {"name": f"XLA {instruction}", "cat": "xla"}
        op = self._origins[instruction].op
        names = [graph._unwrapped().name for graph in op.graphs]
        subject = ", ".join(names or [t.id for t in op.outputs[:1]])
        return {
            "name": f"{op.primitive.name} {subject} at {op.source}",
            "cat": "op",
            "args": {
                "op": repr(op),
                "graph": op.graph.name or "main",
                "inputs": [f"{t.name}: {t.dtype.name} {t.shape}" for t in op.inputs],
                "instruction": instruction,
            },
        }

    def _write(self) -> None:
        names = [
            {"ph": "M", "pid": 1, "tid": thread, "name": "thread_name", "args": {"name": track}}
            for track, thread in self._tracks.items()
        ]
        self._path.write_text(json.dumps({"traceEvents": names + self._events}), encoding="utf-8")
