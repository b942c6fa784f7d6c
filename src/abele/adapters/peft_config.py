"""The settings of a LoRA adapter, in PEFT's adapter_config.json."""

import math
import re
from pathlib import Path
from typing import Any

from abele._files import read_json
from abele.config import Config
from abele.errors import AbeleError

_READ = {
    *("peft_type", "task_type", "bias", "init_lora_weights", "r", "lora_alpha", "use_rslora"),
    *("rank_pattern", "alpha_pattern", "target_modules", "exclude_modules", "layers_to_transform"),
    *("base_model_name_or_path", "revision"),
}
# Records, settings of training alone, and details of options that are refused when they are on.
_WITHOUT_EFFECT = {
    *("auto_mapping", "peft_version", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "layers_pattern", "runtime_config", "ensure_weight_tying"),
    *("eva_config", "velora_config", "megatron_core", "qalora_group_size"),
}
# The others, such as PiSSA and LoftQ, also change the model's own weights.
_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class AdapterConfig:
    """Which modules are adapted, and how. Modules have their names in transformers."""

    def __init__(self, path: Path) -> None:
        self._path, self._values = path, read_json(path)
        self._config = config = Config(self._values, str(path))
        config.one_of("peft_type", "LORA")
        config.one_of("task_type", "CAUSAL_LM")
        config.one_of("bias", "none")
        config.one_of("init_lora_weights", *_INITIALISATIONS)
        for key, value in self._values.items():
            if value and key not in _READ | _WITHOUT_EFFECT:
                raise AbeleError(f"{path} sets {key} to {value!r}, which is not supported: only plain LoRA.")
        if not self._values.get("target_modules"):
            raise AbeleError(f"{path} lacks the setting target_modules.")
        self.base = self._values.get("base_model_name_or_path") and config.get("base_model_name_or_path", str)
        self.revision = self._values.get("revision") and config.get("revision", str)
        layers = self._values.get("layers_to_transform")
        self._layers = layers if isinstance(layers, list) else [] if layers is None else [layers]

    def targets(self, module: str, layer: int) -> bool:
        """Whether this projection, which is in `layer`, is adapted."""
        targets = self._values["target_modules"]
        if self._lists("exclude_modules", module):
            return False
        if isinstance(targets, str):
            return targets.lower() == "all-linear" or self._lists("target_modules", module)
        is_in_layers = not self._layers or layer in self._layers
        return self._lists("target_modules", module) and (is_in_layers or module in targets)

    def rank(self, module: str) -> int:
        return self._setting(module, "r", "rank_pattern", int)

    def scale(self, module: str) -> float:
        """What the product of the module's factors is multiplied by."""
        alpha, rank = self._setting(module, "lora_alpha", "alpha_pattern", float), self.rank(module)
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora", bool, False) else rank)

    def _setting(self, module: str, key: str, exceptions: str, kind: type) -> Any:
        for pattern in self._config.get(exceptions, dict, {}):
            if self._matches(exceptions, rf"(.*\.)?({pattern})", module):
                return self._config.section(exceptions).get(pattern, kind)
        return self._config.get(key, kind, 8)

    def _lists(self, key: str, module: str) -> bool:
        """Whether the setting, a regular expression or a list of the ends of names, takes in `module`."""
        if isinstance(self._values.get(key), str):
            return self._matches(key, self._values[key], module)
        return any(f".{module}".endswith(f".{end}") for end in self._config.get(key, list, []))

    def _matches(self, key: str, pattern: str, module: str) -> bool:
        try:
            return re.fullmatch(pattern, module) is not None
        except re.error as error:
            raise AbeleError(f"{key} in {self._path} is not a regular expression: {error}.") from error
