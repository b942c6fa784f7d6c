"""Language models on Abele's PopXL, with 4-bit weights."""

from abele.errors import AbeleError
from abele.finetuning.training import FinetuningReport, finetune
from abele.models.loading import load
from abele.models.model import Evaluation, Generation, Model
from abele.models.quantizing import LayerReport, QuantizationReport, quantize
from abele.viewer.report import Report, inspect

__all__ = [
    "AbeleError",
    "Evaluation",
    "FinetuningReport",
    "Generation",
    "LayerReport",
    "Model",
    "QuantizationReport",
    "Report",
    "finetune",
    "inspect",
    "load",
    "quantize",
]
