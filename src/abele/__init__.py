"""Language models on Abele's PopXL, with 4-bit weights, and tools for PopXL programs."""

from typing import TYPE_CHECKING

from abele._lazy import importer_for

# Each is imported on first use. Ported programs pin old tokenizers, which the models' side cannot use.
if TYPE_CHECKING:
    from abele.errors import AbeleError
    from abele.evaluation import Evaluation
    from abele.exporting.modules import to_jax
    from abele.exporting.programs import export_program
    from abele.finetuning.training import FinetuningReport, finetune
    from abele.generation.results import Generation
    from abele.generation.settings import Settings
    from abele.generation.stream import Stream
    from abele.loading import load
    from abele.model import Model
    from abele.model_export.exporting import ExportReport, export
    from abele.quantization.quantizing import LayerReport, QuantizationReport, quantize
    from abele.viewer.report import Report, inspect
else:
    __getattr__ = importer_for(__name__)

__all__ = [
    "AbeleError",
    "Evaluation",
    "ExportReport",
    "FinetuningReport",
    "Generation",
    "LayerReport",
    "Model",
    "QuantizationReport",
    "Report",
    "Settings",
    "Stream",
    "export",
    "export_program",
    "finetune",
    "inspect",
    "load",
    "quantize",
    "to_jax",
]


def __dir__() -> list[str]:
    return [*globals(), *__all__]
