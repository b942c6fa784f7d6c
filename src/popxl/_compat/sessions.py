"""PopART's low-level runtime, which names tensors by id, on top of a `Session`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from popxl._compat.facades import IrFacade
from popxl._devices import DeviceInfo
from popxl.session import Session
from popxl.streams import Stream


@dataclass
class AnchorReturnType:
    kind: str


@dataclass
class PyStepIO:
    inputs: Mapping[str, np.ndarray]
    outputs: Mapping[str, np.ndarray]


@dataclass
class PyWeightsIO:
    weights: Mapping[str, np.ndarray]


class InferenceSession:
    """Also what `Session._pb_session` is."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @classmethod
    def fromIr(cls, ir: IrFacade, deviceInfo: DeviceInfo, name: str = "fromIr") -> Self:
        return cls(Session(ir._ir, deviceInfo))

    def prepareDevice(self) -> None:
        self._session._device.attach()

    def setEngineIsLoaded(self, is_loaded: bool) -> None:
        if not is_loaded:
            self._session._host.release(fetch=False)

    def weightsFromHost(self) -> None:
        self._session.weights_from_host()

    def weightsToHost(self) -> None:
        self._session.weights_to_host()

    def writeWeights(self, io: PyWeightsIO) -> None:
        main: Any = self._session.ir.main_graph
        self._session._set_host_copies({main.get_tensor(id): data for id, data in io.weights.items()})

    def initAnchorArrays(self) -> dict[str, np.ndarray]:
        return {stream.tensor_id: array for stream, array in self._session.create_host_outputs().items()}

    def run(self, io: PyStepIO) -> None:
        streams = self._session._io
        self._session.run_with_outputs(
            _by_stream(io.inputs, streams.inputs), _by_stream(io.outputs, streams.outputs)
        )

    def getReport(self) -> NoReturn:
        raise NotImplementedError("There is no Poplar profile, since XLA compiled this program.")


def _by_stream(arrays: Mapping[str, np.ndarray], streams: Iterable[Stream]) -> dict[Any, np.ndarray]:
    # An unknown id stays as it is, for the Session to report.
    by_id = {stream.tensor_id: stream for stream in streams}
    return {by_id.get(id, id): array for id, array in arrays.items()}
