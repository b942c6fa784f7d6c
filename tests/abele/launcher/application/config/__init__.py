"""Nested settings whose defaults are instances, which Python 3.11 refuses."""

from dataclasses import dataclass, field

import popxl


@dataclass
class ModelConfig:
    @dataclass
    class Attention:
        heads: int = 2

    hidden: int = 64
    classes: int = 3
    dtype: popxl.dtype = popxl.float32
    attention: Attention = Attention()  # noqa: RUF009


@dataclass
class Execution:
    data_parallel: int = 1


@dataclass
class Config:
    model: ModelConfig = ModelConfig()  # noqa: RUF009
    execution: Execution = field(default=Execution())
    steps: int = 0
