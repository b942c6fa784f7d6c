"""Reporting to Weights & Biases, which is optional and is imported only when it is used."""

import os
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

import popxl

_ARTIFACT_TYPE = "checkpoints"


def _started_wandb() -> ModuleType | None:
    # A program that has started a run has imported the package.
    wandb = sys.modules.get("wandb")
    return wandb if getattr(wandb, "run", None) is not None else None


def _required_wandb() -> ModuleType:
    wandb = _started_wandb()
    if wandb is None:
        raise RuntimeError("No Weights & Biases run is active. Install wandb and call wandb.init() first.")
    return wandb


def set_summary(key: str, value: float) -> None:
    """Record `value` in the summary of the active run, if there is one."""
    if wandb := _started_wandb():
        wandb.run.summary[key] = value


def log_histogram(name: str, step: int, data: ArrayLike) -> None:
    """Log a histogram of the finite values of `data`, and a count of the others."""
    wandb = _required_wandb()
    values = np.asarray(data)
    if popxl.dtype.as_dtype(values) in (popxl.float8_143, popxl.float8_152):
        values = popxl.fp8_utils.host_pow2scale_cast_from_fp8(values, popxl.float32)
    # In float16, the edges of the bins can overflow or coincide.
    finite = values[np.isfinite(values)].astype(np.float64)
    entries = {f"{name}:histogram": wandb.Histogram(finite), f"{name}:not_finite": values.size - finite.size}
    wandb.run.log(entries, step=step)


def save_artifact(name: str, directory: str | os.PathLike[str]) -> None:
    """Log the files under `directory` as a checkpoint. They are copied, so they may be deleted afterwards."""
    wandb = _required_wandb()
    artifact = wandb.Artifact(name, type=_ARTIFACT_TYPE)
    artifact.add_dir(os.fspath(directory))
    wandb.run.log_artifact(artifact)


def fetch_artifact(name: str) -> Path:
    """Download a checkpoint, and return its directory. A name without a version means the latest."""
    versioned = name if ":" in name else f"{name}:latest"
    return Path(_required_wandb().run.use_artifact(versioned, type=_ARTIFACT_TYPE).download())
