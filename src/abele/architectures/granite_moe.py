"""GraniteMoE: Granite with a mixture of experts for each MLP."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from abele.architectures.experts import Experts
from abele.architectures.granite import Granite
from abele.architectures.layers import Layer
from abele.config import Config
from abele.weights.spec import WeightSpec
from popxl import Tensor


class GraniteMoe(Granite):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Granite.DEFAULTS,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }

    def read_sizes(self, config: Config) -> None:
        super().read_sizes(config)
        self.experts = Experts.read(config, self.width, self.inner_width)

    def mlp_weights(self, at: str, index: int) -> Iterable[WeightSpec]:
        experts, at = self.experts, f"{at}.block_sparse_moe"
        yield experts.router_weight(f"{at}.router.layer.weight", f"{at}.router.weight")
        yield from experts.weights(
            experts.stacked(f"{at}.input_linear.weight", f"{at}.output_linear.weight"),
            experts.stacked(f"{at}.experts.gate_up_proj", f"{at}.experts.down_proj"),
        )

    def mlp(self, x: Tensor, layer: Layer) -> Tensor:
        return self.experts(x, layer, self.activation)
