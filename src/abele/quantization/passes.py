"""The stages of a float model as functions of arrays, which show what each matrix is given.

Only one stage's weights are in memory at a time.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

import popxl
from abele.architectures.architecture import Architecture
from abele.errors import AbeleError
from abele.network.layer import StoredLayer, product
from abele.network.network import Network
from abele.network.programs import Function, NamedGraph
from abele.network.stages import Stages
from abele.quantization.rounding import check_finite
from abele.quantization.storing import naming
from abele.weights.formats import Float32
from abele.weights.matrix import Band, Layout
from abele.weights.source import WeightSource
from abele.weights.spec import WeightSpec
from popxl import Tensor, ops
from popxl.transforms import autodiff

EMBED, HEAD = "embed", "head"
# One of those two, or the number of a block.
Stage: TypeAlias = int | str


class Use(NamedTuple):
    """A matrix at work on one window.

    Attributes:
        inputs: The rows that it multiplied, or the integers that were looked up in it.
        experts: The expert of each row, in a mixture.
        gradient: That of its results, in a backward pass.
    """

    spec: WeightSpec
    inputs: np.ndarray
    experts: np.ndarray | None
    gradient: np.ndarray | None


@dataclass
class _Tap:
    """Notes each use of a matrix as a stage is built. A probe is a zero that is added to a use's results."""

    is_probing: bool
    uses: list[tuple[str, bool]] = field(default_factory=list)
    operands: list[Tensor] = field(default_factory=list)
    probes: list[Tensor] = field(default_factory=list)

    def project(self, layer: StoredLayer, role: str, x: Tensor, experts: Tensor | None) -> Tensor:
        return self.noted(role, x, experts, product(layer, role, x, experts))

    def noted(self, role: str, x: Tensor, experts: Tensor | None, y: Tensor) -> Tensor:
        self.uses.append((role, experts is not None))
        self.operands += [x] if experts is None else [x, experts]
        if not self.is_probing:
            return y
        self.probes.append(popxl.graph_input(y.shape, y.dtype, "probe"))
        return y + self.probes[-1]


@dataclass(frozen=True, kw_only=True)
class _TappedLayer(StoredLayer):
    tap: _Tap

    def lookup(self, role: str, indices: Tensor) -> Tensor:
        return self.tap.noted(role, indices, None, super().lookup(role, indices))


class _InFloat32(WeightSource):
    """Another source's weights, whatever formats they have there."""

    is_quantised = False

    def __init__(self, source: WeightSource) -> None:
        self._source = source

    def layout(self, spec: WeightSpec) -> Layout:
        return Layout.whole(Float32(), spec.shape)

    def bands(self, spec: WeightSpec) -> list[Band]:
        return [Band.encode(Float32(), self.floats(spec))]

    def vector(self, spec: WeightSpec) -> np.ndarray:
        return self._source.vector(spec)

    def floats(self, spec: WeightSpec) -> np.ndarray:
        return self._source.floats(spec)


class Passes:
    """Runs any stage on one window. Stages that are alike share their programs."""

    def __init__(self, architecture: Architecture, source: WeightSource) -> None:
        self._architecture, self._network = architecture, Network(architecture, _InFloat32(source))
        self._storages: dict[Hashable, popxl.SharedStorage] = {}
        self._programs: dict[tuple[Hashable, ...], tuple[Function, _Tap]] = {}
        self._loaded: Stage | None = None

    def forward(self, stage: Stage, x: np.ndarray) -> np.ndarray:
        """The result of a stage. `x` is tokens for `EMBED`, and otherwise a hidden state."""
        (y,), _ = self._run(stage, self._result, x)
        return y

    def observe(self, stage: Stage, x: np.ndarray) -> tuple[np.ndarray, list[Use]]:
        """`forward`, with the uses of matrices. The head's logits are not computed: `x` stands for them."""
        (y, *operands), tap = self._run(stage, self._result_and_operands, x)
        return y, self._uses(stage, tap, operands, [None] * len(tap.uses))

    def backward(self, stage: Stage, x: np.ndarray, dy: np.ndarray) -> tuple[np.ndarray, list[Use]]:
        """The gradient of `x`, given that of the result, with the uses of matrices. Tokens have none."""
        results, tap = self._run(stage, self._gradients, x, dy)
        count = len(tap.operands)
        return results[-1], self._uses(stage, tap, results[:count], results[count:][: len(tap.uses)])

    def release(self) -> None:
        """Free the weights."""
        self._storages = {key: storage for key, storage in self._storages.items() if not storage.read_only}
        for storage in self._storages.values():
            storage.clear()
        self._programs = {key: found for key, found in self._programs.items() if key[0] not in (EMBED, HEAD)}
        self._loaded = None

    def _run(
        self, stage: Stage, build: Callable[..., list[Tensor]], *arrays: np.ndarray
    ) -> tuple[list[np.ndarray], _Tap]:
        self._load(stage)
        kind = self._network.block_key(stage) if isinstance(stage, int) else stage
        if (key := (kind, build.__name__, len(arrays[0]))) not in self._programs:
            tap = _Tap(is_probing=len(arrays) > 1)
            self._programs[key] = Function(lambda *given: build(stage, tap, *given), arrays), tap
        program, tap = self._programs[key]
        results = program(*arrays)
        if not all(np.isfinite(result).all() for result in results):
            name = f"Layer {stage}" if isinstance(stage, int) else "The model's embedding or head"
            raise AbeleError(f"{name} gives NaN or infinity. Its weights may be damaged.")
        return results, tap

    def _specs(self, stage: Stage) -> Mapping[str, WeightSpec]:
        return self._architecture.weights_of(stage if isinstance(stage, int) else None)

    def _storage(self, spec: WeightSpec) -> popxl.SharedStorage:
        if (key := (spec.role, spec.shape)) not in self._storages:
            self._storages[key] = popxl.SharedStorage.empty(spec.shape, popxl.float32)
        return self._storages[key]

    def _load(self, stage: Stage) -> None:
        if self._loaded is None or self._specs(stage) is not self._specs(self._loaded):
            self.release()
            for spec in self._specs(stage).values():
                floats = self._network.source.floats(spec)
                with naming(spec):
                    check_finite(floats)
                if spec.layer is None:
                    # Writing would copy a whole table. Its programs last only as long as this storage.
                    self._storages[spec.role, spec.shape] = popxl.SharedStorage(floats)
                else:
                    self._storage(spec).write(floats)
            self._loaded = stage

    def _uses(
        self, stage: Stage, tap: _Tap, operands: list[np.ndarray], gradients: list[np.ndarray] | list[None]
    ) -> list[Use]:
        given, specs = iter(operands), self._specs(stage)
        return [
            Use(specs[role], next(given), next(given) if is_routed else None, gradient)
            for (role, is_routed), gradient in zip(tap.uses, gradients, strict=True)
        ]

    def _inputs(self, stage: Stage, x: Tensor) -> dict[str, Tensor]:
        own = {
            f"{role}.weight" if spec.is_matrix else role: popxl.variable(self._storage(spec), name=role)
            for role, spec in self._specs(stage).items()
        }
        if not isinstance(stage, int):
            return {"x": x, **own}
        stages = Stages(self._network, {name: own[key] for key, name in self._network.names(stage).items()})
        return stages.block_inputs(stage, x, stages.window(x.shape[0]))

    def _build(self, stage: Stage, tap: _Tap, inputs: Mapping[str, Tensor]) -> Tensor:
        if isinstance(stage, int):
            return Stages(self._network, {}, projector=tap.project).build_block(stage, inputs)
        x, layer = inputs["x"], _TappedLayer(self._network.matrices(None), inputs, tap.project, tap=tap)
        if stage == HEAD:
            return self._architecture.head(x, layer)
        return self._architecture.embed(x, popxl.constant(np.arange(x.shape[0], dtype=np.int32)), layer)

    def _result(self, stage: Stage, tap: _Tap, x: Tensor) -> list[Tensor]:
        return [self._build(stage, tap, self._inputs(stage, x))]

    def _result_and_operands(self, stage: Stage, tap: _Tap, x: Tensor) -> list[Tensor]:
        (y,) = self._result(stage, tap, x)
        return [x if stage == HEAD else y, *tap.operands]

    def _gradients(self, stage: Stage, tap: _Tap, x: Tensor, dy: Tensor) -> list[Tensor]:
        """The operands, the gradient of each probe, and that of `x`."""
        inputs = self._inputs(stage, x)
        traced = NamedGraph.trace("stage", lambda own: [self._build(stage, tap, own), *tap.operands], inputs)
        required = tap.probes if stage == EMBED else [*tap.probes, traced.inputs["x"]]
        gradient = autodiff(traced.graph, traced.graph.outputs[:1], required)
        zeros = [ops.init(probe.shape, probe.dtype, init_type="zero") for probe in tap.probes]
        call = ops.call_with_info(traced.graph, *inputs.values(), *zeros)
        found = ops.call_with_info(gradient.graph, dy, inputs_dict=gradient.inputs_dict(call))
        of = gradient.fwd_graph_ins_to_grad_parent_outs(found)
        return [*call.outputs[1 : 1 + len(tap.operands)], *(of[tensor] for tensor in required)]
