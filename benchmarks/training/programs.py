"""Small programs, written as functions of their inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

import popxl
from popxl import Tensor, ops

Build = Callable[..., Tensor | Sequence[Tensor]]
Inputs = dict[popxl.HostToDeviceStream, np.ndarray]


def streamed(build: Build, *arrays: np.ndarray, replicas: int = 1) -> tuple[popxl.Ir, Inputs]:
    """A program that streams `arrays` into `build`, and its results out. Replicas take a leading axis."""
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        inputs = {popxl.h2d_stream(a.shape[replicas > 1 :], popxl.dtype.as_dtype(a)): a for a in arrays}
        results = build(*map(ops.host_load, inputs))
        for t in [results] if isinstance(results, Tensor) else results:
            ops.host_store(popxl.d2h_stream(t.shape, t.dtype), t)
    return ir, inputs


@contextmanager
def running(build: Build, *arrays: np.ndarray, replicas: int = 1) -> Iterator[Callable[[], list[np.ndarray]]]:
    """A function that runs that program."""
    ir, inputs = streamed(build, *arrays, replicas=replicas)
    with popxl.Session(ir, "ipu_model") as session:
        yield lambda: list(session.run(inputs).values())
