"""One record for each kind of device: its kernels, its options for XLA, and how it holds arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from abele_kernels._products import PlainProducts
from abele_kernels._selection import PLAIN_JAX, cpu_kernel, is_only_plain

Options = dict[str, Any]

# Otherwise XLA may drop a rounding to float16 that the program asked for.
_EVERYWHERE: Options = {"xla_allow_excess_precision": False}
_MIN_COMPUTE_CAPABILITY = 8.0


@dataclass
class Traits:
    """What a program holds, at any depth of calls, that decides XLA's options for it."""

    has_control_flow: bool = False
    has_barrier: bool = False
    # A maximum or minimum of floats, whose result shows it if a NaN is dropped.
    has_float_extremum: bool = False


@dataclass(frozen=True)
class Backend:
    """One kind of device.

    Attributes:
        platform: Its name in `jax.lax.platform_dependent`.
        kernel: Names the implementation that its kernels take, where Pallas does not.
        options: The settings that XLA needs to keep the meaning of a program, and its use of memory.
        uses_host_memory: Its arrays are in the host's memory, so the two can share them.
        fuses_reads_into_updates: XLA may make an in-place update read what it has just overwritten.
        offers_pallas: Whether the Pallas kernel is worth a trial.
        products: How plain JAX multiplies by stored weights.
        float_weights: The type that a language model's float32 weights are held in by default.
    """

    platform: str
    kernel: Callable[[], str] = lambda: PLAIN_JAX
    options: Callable[[Traits], Options] = lambda traits: dict(_EVERYWHERE)
    uses_host_memory: bool = False
    fuses_reads_into_updates: bool = False
    offers_pallas: Callable[[], bool] = lambda: False
    products: PlainProducts = field(default_factory=PlainProducts)
    float_weights: str = "float32"


def _cpu_options(traits: Traits) -> Options:
    # Without region analysis, a buffer is copied whole whenever a read of it and a write to it have no order.
    # With it, XLA adds the missing order, but overlooks reads inside a loop, which then see the later write.
    options = _EVERYWHERE | {"xla_cpu_copy_insertion_use_region_analysis": not traits.has_control_flow}
    if traits.has_barrier:
        # The first removes barriers before they have had any effect. The second makes one kernel of a
        # small loop, and aborts the process on a barrier that is still in it.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander,small-while-loop-hoisting"
    if traits.has_float_extremum and jax.__version_info__ < (0, 12):
        # XLA's library for large reductions drops NaN from a maximum, even from a relu before a sum.
        # Reductions take twice as long without it, so it is left out only where that could show.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    return options


def _has_triton() -> bool:
    """Whether JAX has GPUs that Triton supports, and plain JAX was not asked for."""
    return cpu_kernel() != PLAIN_JAX and all(
        device.device_kind.startswith("NVIDIA")
        and float(device.compute_capability) >= _MIN_COMPUTE_CAPABILITY
        for device in jax.local_devices()
    )


def _gpu_options(traits: Traits) -> Options:
    # Atomic additions, and the choice of algorithms by timing them, would make results vary between runs.
    return _EVERYWHERE | {"xla_gpu_deterministic_ops": True}


CPU = Backend("cpu", cpu_kernel, _cpu_options, uses_host_memory=True, fuses_reads_into_updates=True)
GPU = Backend(
    "cuda",
    options=_gpu_options,
    offers_pallas=_has_triton,
    # A block must be large to occupy a whole GPU. This is 256 MB of float32, or a layer of 8192 by 8192.
    products=PlainProducts(2**26, batches_experts=True, prefers_bfloat16=True),
    float_weights="bfloat16",
)
_BY_PLATFORM = {"cpu": CPU, "gpu": GPU, "cuda": GPU}


def current_backend() -> Backend:
    """The back end of JAX's default device, which is where a Session runs."""
    device = jax.default_device.value or jax.default_backend()
    platform = device if isinstance(device, str) else device.platform
    return _BY_PLATFORM.get(platform) or Backend(platform)


def plain_products() -> PlainProducts:
    """The `products` of the current back end. What is to be differentiated or exported stays in float32."""
    products = current_backend().products
    return replace(products, prefers_bfloat16=False) if is_only_plain() else products
