"""The float8 scale with the least estimated error."""

from popxl_addons.ops.fp8_mse_scale.fp8_mse_scale import CandidateConfig, fp8_mse_scale

__all__ = ["CandidateConfig", "fp8_mse_scale"]
