"""Adapters that PEFT wrote."""

import contextlib
import shutil
import warnings
from dataclasses import replace

import numpy as np
import peft
import pytest
import safetensors.numpy

import abele
from abele._progress import silent
from abele.adapters.peft_files import AdapterFolder, adapter_files
from abele.checkpoints.opening import open_checkpoint
from abele.loading import resolve
from tests.abele.adapters import quantised_model, with_random_adapter
from tests.abele.families import GEMMA_3, with_vision_tower
from tests.abele.small_models import edit_json, logits_of, make_model, make_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

TOKENS = np.random.default_rng(0).integers(0, 256, 20).tolist()
V_PROJ = "base_model.model.model.layers.1.self_attn.v_proj.lora_B.weight"

CASES = {
    "default-modules": ("llama", {"lora_dropout": 0.1}),
    "all-stabilised": ("qwen2", {"target_modules": "all-linear", "use_rslora": True, "lora_alpha": 3}),
    "one-layer": ("mistral", {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": 1}),
    "patterns": (
        "llama",
        {
            "target_modules": r".*\.(q|v|down)_proj",
            "exclude_modules": ["0.mlp.down_proj"],
            "rank_pattern": {"1.self_attn.v_proj": 6},
            "alpha_pattern": {"q_proj": 1},
        },
    ),
    "gpt2": ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
}


@pytest.mark.parametrize(("kind", "settings"), CASES.values(), ids=CASES)
def test_logits_match_pefts(tmp_path, kind, settings):
    reference = with_random_adapter(make_model(tmp_path / "model", kind), **settings)
    reference.save_pretrained(tmp_path / "adapter")
    model = abele.load(tmp_path / "model", adapter=tmp_path / "adapter", quantize=False)
    np.testing.assert_allclose(model.logits(TOKENS), logits_of(reference, TOKENS), atol=1e-4)


def test_a_half_precision_adapter_decodes_over_quantised_weights(tmp_path):
    reference = with_random_adapter(quantised_model(tmp_path / "model"))
    reference.save_pretrained(tmp_path / "adapter")
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    safetensors.numpy.save_file(
        {k: v.astype("f2") for k, v in safetensors.numpy.load_file(path).items()}, path
    )
    found = abele.load(tmp_path / "model", adapter=tmp_path / "adapter").logits(TOKENS, cache=True)
    np.testing.assert_allclose(found, logits_of(reference, TOKENS), atol=2e-2)


@pytest.fixture
def adapter(tmp_path):
    with_random_adapter(make_model(tmp_path / "model")).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def assert_refused(adapter, message):
    with pytest.raises(abele.AbeleError, match=message):
        abele.load(adapter.parent / "model", adapter=adapter, quantize=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "sets peft_type to 'IA3'"),
        ({"use_dora": True}, "sets use_dora to True"),
        ({"bias": "all"}, "sets bias"),
        ({"modules_to_save": ["lm_head"]}, "sets modules_to_save"),
        ({"init_lora_weights": "pissa"}, "sets init_lora_weights"),
        ({"yet_to_be_invented": 3}, "sets yet_to_be_invented"),
        ({"r": 0}, "r in .* must be a positive int"),
        ({"r": 8}, r"is float32 \(4, 64\), where .* need floats \(8, 64\)"),
        ({"target_modules": None}, "lacks the setting target_modules"),
        ({"target_modules": "("}, "not a regular expression"),
        ({"target_modules": ["q_proj"]}, "has .*v_proj.lora_A.weight, which is not"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "lacks the tensor .*k_proj"),
    ],
)
def test_settings_that_would_be_ignored_or_do_not_fit_are_refused(adapter, changes, message):
    edit_json(adapter / "adapter_config.json", **changes)
    assert_refused(adapter, message)


def test_damaged_weights_are_refused(adapter):
    path = adapter / "adapter_model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    factor = tensors.pop(V_PROJ)
    for changes, message in [
        ({}, f"lacks the tensor {V_PROJ}"),
        ({V_PROJ: factor.T.copy()}, r"is float32 \(4, 32\)"),
        ({V_PROJ: factor * np.nan}, "NaN"),
        ({V_PROJ: factor, "base_model.model.lm_head.lora_A.weight": factor}, "has .*lm_head"),
    ]:
        safetensors.numpy.save_file(tensors | changes, path)
        assert_refused(adapter, message)
    path.write_bytes(path.read_bytes()[:-9])
    assert_refused(adapter, "truncated")
    path.rename(adapter / "adapter_model.bin")
    assert_refused(adapter, "pickled")
    assert_refused(adapter.parent / "absent", "has no adapter_config.json")


@pytest.fixture(params=["peft", "abele"])
def made_for_a(request, tmp_path):
    """An adapter that names the model "a", beside "b", which has the same shapes."""
    make_model(tmp_path / "b", seed=1)
    reference = with_random_adapter(make_model(tmp_path / "a"))
    reference.save_pretrained(tmp_path / "adapter")
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=str(tmp_path / "a"))
    if request.param == "abele":
        model = open_checkpoint(str(tmp_path / "a"), silent)
        for name, content in adapter_files(
            model, AdapterFolder(tmp_path / "adapter").adapter_for(model)
        ).items():
            (tmp_path / "adapter" / name).write_bytes(content)
    return reference


def test_its_base_is_the_default_and_another_is_named(tmp_path, made_for_a):
    adapter = tmp_path / "adapter"
    found = abele.load(adapter=adapter, quantize=False).logits(TOKENS)
    np.testing.assert_allclose(found, logits_of(made_for_a, TOKENS), atol=1e-4)
    with pytest.raises(abele.AbeleError, match=r"made for .*/a, and .*/b is another model"):
        abele.load(tmp_path / "b", adapter=adapter, quantize=False)
    abele.export(tmp_path / "a", tmp_path / "copy.gguf")
    with warnings.catch_warnings(action="error"):
        assert abele.load(tmp_path / "copy.gguf", adapter=adapter).context == abele.load(adapter).context
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(abele.AbeleError, match=r"made for .*/a, which is not there"):
        abele.load(adapter=adapter)


def test_its_own_template_and_generation_settings_are_used(adapter):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "Q: {{ messages[0].content }} A:"
    tokenizer.save_pretrained(adapter)
    (adapter / "generation_config.json").write_text('{"max_new_tokens": 3, "suppress_tokens": [257]}')
    reply = abele.load(adapter.parent / "model", adapter=adapter, quantize=False).generate("Hi")
    assert (reply.prompt_tokens, reply.tokens) == (len("Q: Hi A:"), 3)


def test_an_adapter_in_a_models_folder_is_never_ignored(adapter):
    both = shutil.copytree(
        adapter, shutil.copytree(adapter.parent / "model", adapter.parent / "both"), dirs_exist_ok=True
    )
    assert resolve(both, None)[1].folder == both
    (both / "text.txt").write_text("word " * 100)
    with pytest.raises(abele.AbeleError, match="holds an adapter"):
        abele.finetune(both / "text.txt", model=both, output=both / "out")
    with pytest.raises(abele.AbeleError, match="holds an adapter"):
        abele.quantize(both, both / "out")


def test_a_merged_adapter_is_not_applied_again(tmp_path, made_for_a):
    abele.export(tmp_path / "a", tmp_path / "merged", adapter=tmp_path / "adapter")
    with pytest.raises(abele.AbeleError, match="merged is another model"):
        abele.load(tmp_path / "merged", adapter=tmp_path / "adapter", quantize=False)


@pytest.mark.parametrize(
    ("name", "is_same"), [("mirror/Small-1B-GGUF:Q4_0@abc", True), ("owner/small-1b-Instruct@abc", False)]
)
def test_a_base_that_is_not_here_is_known_by_its_name(adapter, name, is_same):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="owner/small-1b")
    model = replace(open_checkpoint(str(adapter.parent / "model"), silent), name=name, original=name)
    with contextlib.nullcontext() if is_same else pytest.raises(abele.AbeleError, match="another model"):
        assert AdapterFolder(adapter).adapter_for(model).terms


def test_gemma_3_with_its_vision_tower_has_pefts_names(tmp_path):
    whole = with_vision_tower(make_model(tmp_path / "text", "gemma3_text", **GEMMA_3), tmp_path / "model")
    reference = with_random_adapter(whole, target_modules=["q_proj", "down_proj"])
    reference.save_pretrained(tmp_path / "adapter")
    model = open_checkpoint(str(tmp_path / "model"), silent)
    for name, content in adapter_files(model, AdapterFolder(tmp_path / "adapter").adapter_for(model)).items():
        (tmp_path / name).write_bytes(content)
    again = peft.PeftModel.from_pretrained(type(whole).from_pretrained(tmp_path / "model"), tmp_path)
    np.testing.assert_allclose(logits_of(again, TOKENS), logits_of(reference, TOKENS), atol=1e-4)
