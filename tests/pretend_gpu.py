"""The record of a GPU on a machine that has none, and lowering for one."""

import dataclasses
from types import SimpleNamespace

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from abele_kernels import _int4_trial, backends

_GPU = {"device_kind": "NVIDIA H100", "num_cores": None, "platform": "gpu"}


def pretend_gpu(monkeypatch, compute_capability="9.0"):
    """Make every choice as for a GPU whose kernel has had no trial. Programs still run on the CPU."""
    device = SimpleNamespace(device_kind=_GPU["device_kind"], compute_capability=compute_capability)
    view = SimpleNamespace(
        local_devices=lambda: [device], default_backend=lambda: "gpu", default_device=jax.default_device
    )
    monkeypatch.setattr(backends, "jax", view)
    monkeypatch.setattr(_int4_trial, "_record", _int4_trial._Record())
    monkeypatch.delenv("ABELE_KERNEL", raising=False)


def one_gpu():
    # Its fields differ between releases of JAX.
    device = AbstractDevice(*(_GPU[field.name] for field in dataclasses.fields(AbstractDevice)))
    return AbstractMesh((1,), ("replicas",), (AxisType.Auto,), abstract_device=device)


def cuda_text(function, *operands):
    with jax.sharding.use_abstract_mesh(one_gpu()):
        return jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
