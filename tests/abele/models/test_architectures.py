"""Each architecture against transformers."""

import numpy as np
import pytest
import torch

import abele
from tests.abele.small_models import edit_json, logits_of, make_model

TOKENS = np.random.default_rng(0).integers(0, 256, 40).tolist()
LLAMA_3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

VARIANTS = {
    "tied-bfloat16": {"tie_word_embeddings": True, "dtype": torch.bfloat16},
    "biased-sharded": {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "max_shard_size": "100KB"},
    "llama3-rope": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA_3}},
    "mistral-float16": {"kind": "mistral", "num_key_value_heads": 1, "dtype": torch.float16},
    "gpt2": {"kind": "gpt2"},
    "gpt2-untied": {"kind": "gpt2", "tie_word_embeddings": False, "n_inner": 96},
    "qwen2": {"kind": "qwen2", "num_key_value_heads": 4},
}


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_float_logits_match_with_and_without_the_cache(tmp_path, settings):
    expected = logits_of(make_model(tmp_path, **settings), TOKENS)
    model = abele.load(tmp_path, quantize=False)
    np.testing.assert_allclose(model.logits(TOKENS), expected, atol=1e-4)
    np.testing.assert_allclose(model.logits(TOKENS, cache=True), expected, atol=1e-4)


def test_the_older_way_of_stating_rotary_settings(tmp_path):
    reference = make_model(
        tmp_path, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0}
    )
    edit_json(
        tmp_path / "config.json",
        rope_parameters=None,
        rope_theta=300,
        rope_scaling={"type": "linear", "factor": 2},
    )
    found = abele.load(tmp_path, quantize=False).logits(TOKENS)
    np.testing.assert_allclose(found, logits_of(reference, TOKENS), atol=1e-4)


def rounded(weight, bits, group_size):
    """`weight` after min/max rounding to 4 bits, or symmetric rounding to 8."""
    groups = weight.reshape(-1, group_size)
    if bits == 8:
        step = (groups.abs().amax(1, keepdim=True) / 127).half().float()
        return ((groups / step).round() * step).reshape(weight.shape)
    low = groups.amin(1, keepdim=True).half()
    step = (groups.amax(1, keepdim=True).half() - low) / 15
    return (((groups - low) / step).round().clamp(0, 15) * step + low).reshape(weight.shape)


def test_quantised_logits_match_those_of_the_rounded_weights(tmp_path):
    reference = make_model(tmp_path / "model", intermediate_size=80)
    for name, weight in reference.named_parameters():
        if weight.ndim == 2:
            bits, group_size = (4, 16 if "down" in name else 64) if "layers" in name else (8, 32)
            weight.data = rounded(weight.data, bits, group_size)
    expected = logits_of(reference, TOKENS)

    faithful = abele.load(tmp_path / "model")
    np.testing.assert_allclose(faithful.logits(TOKENS), expected, atol=1e-4)
    # The cache is float16.
    np.testing.assert_allclose(faithful.logits(TOKENS, cache=True), expected, atol=2e-2)
    error = abele.load(tmp_path / "model", int8_activations=True).logits(TOKENS, cache=True) - expected
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(expected)


def test_a_sliding_window_limits_the_context(tmp_path):
    make_model(tmp_path, "mistral", sliding_window=32)
    with pytest.raises(abele.AbeleError, match="40 tokens.* context of 32"):
        abele.load(tmp_path, quantize=False).logits(TOKENS)
