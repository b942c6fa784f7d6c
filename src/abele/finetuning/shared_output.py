"""One output folder for several instances. Only the first touches it, so hosts need not share a disk."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import safetensors.numpy

import popdist
from abele._instances import from_first, is_first
from abele.finetuning.output import Output, Run, Settings, claimed
from abele.finetuning.trainer import State
from popdist import broadcast, meet


class SharedOutput:
    """As `Output`, which the first instance has."""

    def __init__(self, output: Output | None) -> None:
        self._output = output

    def resume(self, settings: Settings, like: State, upgraded: Callable[[Settings], Settings]) -> Run | None:
        digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:12]
        meet(f"train with the model, data and settings whose digest is {digest}")
        run = self._output and self._output.resume(settings, like, upgraded)
        record = from_first(lambda: (run.losses, run.initial_held_out_loss, run.diverged) if run else None)
        if record is None:
            return None
        arrays = safetensors.numpy.load(broadcast(safetensors.numpy.save(run.state.arrays()) if run else b""))
        ordered = {name: arrays[name] for name in like.arrays()}
        return Run(settings, State.from_arrays(len(record[0]), ordered), *record)

    def save(self, run: Run, files: Mapping[str, bytes]) -> None:
        if self._output:
            self._output.save(run, files)


@contextlib.contextmanager
def claimed_for(folder: Path, replicas: int) -> Iterator[Output | SharedOutput]:
    """`claimed(folder)`, on behalf of every instance that has some of the replicas."""
    if replicas == 1 or popdist.getNumInstances() == 1:
        with claimed(folder) as output:
            yield output
    else:
        with claimed(folder) if is_first() else contextlib.nullcontext() as first:
            yield SharedOutput(first)
