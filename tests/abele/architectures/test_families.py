"""Each family against transformers, past its sliding window and past its original context."""

import json

import numpy as np
import pytest
import transformers
from safetensors.torch import load_file, save_file

import abele
from abele._progress import silent
from abele.architectures.registry import ARCHITECTURES
from abele.checkpoints.opening import open_checkpoint
from tests.abele.adapters import quantised_model, with_quantised_weights
from tests.abele.families import FAMILIES, GEMMA_3, with_vision_tower
from tests.abele.small_models import (
    GEMMA_CAPS,
    SIZE,
    TOKENS,
    edit_json,
    logits_of,
    make_model,
)

# Between them, these have each thing that attention through the KV cache does.
CACHED = ("gemma2", "gptj", "bloom", "qwen3_moe")
VARIANTS = {
    "gpt_neox": {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True},
    "bloom": {"apply_residual_connection_post_layernorm": True, "tie_word_embeddings": False},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "decoder_sparse_step": 2,
    },
    "gpt2": {"scale_attn_weights": False, "tie_word_embeddings": False, "activation_function": "relu"},
    "olmo2": {"attention_bias": True, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
}


def assert_same_logits(folder, reference=None, tokens=TOKENS):
    reference = reference or transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager"
    )
    found = abele.load(folder, quantize=False).logits(tokens)
    np.testing.assert_allclose(found, logits_of(reference, tokens), atol=1e-4)


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def without(folder, *keys):
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in settings.items() if k not in keys}))


def test_every_family_is_checked():
    assert ARCHITECTURES.keys() - FAMILIES.keys() == {"gemma3", "ministral"}


@pytest.mark.parametrize("kind", FAMILIES)
def test_float_logits(tmp_path, kind):
    reference = make_model(tmp_path, kind, **FAMILIES[kind])
    assert_same_logits(tmp_path, reference)
    if kind in CACHED:
        found = abele.load(tmp_path, quantize=False).logits(TOKENS, cache=True)
        np.testing.assert_allclose(found, logits_of(reference, TOKENS), atol=1e-4)


@pytest.mark.manual
@pytest.mark.parametrize("kind", VARIANTS)
def test_rarer_settings(tmp_path, kind):
    assert_same_logits(tmp_path, make_model(tmp_path, kind, **VARIANTS[kind]))


def test_long_rope_within_the_original_context(tmp_path):
    assert_same_logits(tmp_path, make_model(tmp_path, "phi3", **FAMILIES["phi3"]), TOKENS[:16])


def test_gemma_3_with_its_vision_tower_and_older_settings(tmp_path):
    reference = make_model(tmp_path / "text", "gemma3_text", **GEMMA_3)
    with_vision_tower(reference, tmp_path)
    older = {
        "rope_theta": 900,
        "rope_local_base_freq": 50,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    }
    text = SIZE | GEMMA_CAPS | older | {"head_dim": 24, "sliding_window": 8, "sliding_window_pattern": 2}
    edit_json(tmp_path / "config.json", text_config=text)
    assert_same_logits(tmp_path, reference)


def test_experts_that_are_stored_as_one_tensor(tmp_path):
    reference = make_model(tmp_path, "mixtral", **FAMILIES["mixtral"])
    reference.save_pretrained(tmp_path, save_original_format=False)
    assert_same_logits(tmp_path, reference)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": None, "rope_theta": 300, "rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_scaling": {}},
        {"rope_theta": 7.0},
    ],
    ids=["older", "empty-scaling", "stale-base"],
)
def test_ways_of_stating_rope(tmp_path, changes):
    make_model(tmp_path, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0})
    edit_json(tmp_path / "config.json", **changes)
    assert_same_logits(tmp_path)


def test_a_setting_that_is_left_out_differs_from_one_that_is_null(tmp_path):
    make_model(tmp_path, "mistral", sliding_window=None)

    def windows():
        return {layer.window for layer in open_checkpoint(str(tmp_path), silent).architecture.attention}

    assert windows() == {None}
    without(tmp_path, "sliding_window")
    assert windows() == {transformers.AutoConfig.from_pretrained(tmp_path).sliding_window} == {4096}


@pytest.mark.parametrize("kind", FAMILIES)
def test_defaults_are_those_of_transformers(kind):
    theirs, defaults = transformers.AutoConfig.for_model(kind), ARCHITECTURES[kind].DEFAULTS
    switched_off = {"sliding_window"} if kind.startswith("qwen") else set()
    shared = [key for key in defaults.keys() - switched_off if hasattr(theirs, key)]
    assert {key: defaults[key] for key in shared} == {key: getattr(theirs, key) for key in shared}
    assert defaults.get("tie_word_embeddings", False) == theirs.tie_word_embeddings


def test_a_stored_head_that_differs_is_not_tied(tmp_path):
    reference = make_model(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_same_logits(tmp_path)
    found = abele.load(tmp_path).logits(TOKENS)
    np.testing.assert_allclose(
        found, logits_of(with_quantised_weights(reference, tmp_path), TOKENS), atol=1e-4
    )


@pytest.mark.parametrize("kept", [True, False], ids=["both", "only-the-head"])
def test_a_tied_table_may_be_stored_as_the_head(tmp_path, kept):
    reference, name = make_model(tmp_path, tie_word_embeddings=True), "model.embed_tokens.weight"
    edit_weights(tmp_path, lambda t: {"lm_head.weight": (t[name] if kept else t.pop(name)).clone(), **t})
    assert_same_logits(tmp_path, reference)


def test_quantised_experts_of_a_width_that_no_group_divides(tmp_path):
    expected = logits_of(
        quantised_model(tmp_path, "granitemoe", num_local_experts=4, intermediate_size=44), TOKENS
    )
    np.testing.assert_allclose(abele.load(tmp_path).logits(TOKENS), expected, atol=1e-4)


def test_quantised_logits_through_the_cache(tmp_path):
    expected = logits_of(quantised_model(tmp_path, intermediate_size=80), TOKENS)
    # The cache has 16 bits.
    np.testing.assert_allclose(abele.load(tmp_path).logits(TOKENS, cache=True), expected, atol=2e-2)
    error = abele.load(tmp_path, int8_activations=True).logits(TOKENS, cache=True) - expected
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(expected)
