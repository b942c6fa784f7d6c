"""Language models on Abele's PopXL, with 4-bit weights."""

from abele.errors import AbeleError
from abele.models.loading import load
from abele.models.model import Generation, Model

__all__ = ["AbeleError", "Generation", "Model", "load"]
