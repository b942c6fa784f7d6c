"""An opened model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from abele._files import parse_json
from abele.architectures.architecture import Architecture
from abele.text.tokenizer import Tokenizer
from abele.weights.source import WeightSource

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class Checkpoint:
    """A model's checked weights, and all its other files. It needs nothing more from where they were.

    Attributes:
        name: What opens it again from any working directory: a path, or a name on the hub with its revision.
        settings: The bytes of `CONFIG`, and of `GENERATION_CONFIG` if it has one.
        original: The `name` of the float model that Abele quantised it from, or else its own.
    """

    name: str
    architecture: Architecture
    weights: WeightSource
    tokenizer: Tokenizer
    settings: Mapping[str, bytes]
    original: str

    @property
    def files(self) -> dict[str, bytes]:
        """All but the weights, as a copy of the model needs them."""
        return {**self.tokenizer.files, **self.settings}

    def parsed(self, file: str) -> dict[str, Any] | None:
        """One of the `settings`, if the model has it."""
        return parse_json(self.settings[file], f"{file} of {self.name}") if file in self.settings else None
