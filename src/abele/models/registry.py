"""Choosing the architecture that a configuration names."""

from collections.abc import Callable

from abele.errors import AbeleError
from abele.models.architecture import Architecture
from abele.models.config import Config
from abele.models.gpt2 import Gpt2
from abele.models.llama import Llama
from popxl.extend import require_memory

_ARCHITECTURES: dict[str, Callable[[Config], Architecture]] = {
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
}
_MOST_LAYERS = 1000


def architecture_of(config: Config, bits: int = 0) -> Architecture:
    """The architecture that `config` describes, if Abele can run it as described.

    Memory must have room for `bits` for each weight, which is 0 if they are never all held at once.
    """
    kind = config.get("model_type", str)
    if kind not in _ARCHITECTURES:
        supported = ", ".join(_ARCHITECTURES)
        raise AbeleError(f"{config.source} is of type {kind!r}, which is not supported: only {supported}.")
    if "quantization_config" in config:
        raise AbeleError(f"{config.source} is already quantised another way. Use the model's float version.")
    # This cannot wait, since a rotary architecture starts by making a table as long as a head.
    width = config.get("hidden_size", int, 1)
    require_memory(4 * width * config.get("head_dim", int, width), f"One matrix of {config.source}")
    architecture = _ARCHITECTURES[kind](config)
    is_too_deep = architecture.layers > _MOST_LAYERS
    if bits := bits or 4 * is_too_deep:
        what = f"{config.source}, with {architecture.layers} layers in {bits} bits,"
        require_memory(architecture.weight_count * bits // 8, what)
    if is_too_deep:
        raise AbeleError(
            f"{config.source} has {architecture.layers} layers, and the limit is {_MOST_LAYERS}."
        )
    return architecture
