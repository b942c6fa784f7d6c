"""Opening folders, and the cache of quantised models."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import abele
from abele import _verified
from abele._progress import silent
from abele.checkpoints import hub
from abele.checkpoints.opening import open_float
from abele.loading import open_quantised
from abele.network import programs
from tests.abele.small_models import edit_json, make_model

DOWN = "model.layers.1.mlp.down_proj.weight"


def stages_of_loading(folder):
    stages = set()
    abele.load(folder, progress=lambda stage, done: stages.add(stage))
    return stages


def test_a_model_is_quantised_again_only_when_its_files_change(folder, cache):
    assert stages_of_loading(folder) == {"Quantising"}
    assert stages_of_loading(folder) == set()
    make_model(folder, num_hidden_layers=1)
    assert stages_of_loading(folder) == {"Quantising"}
    assert len(list(cache.glob("models/*/*"))) == 1


def test_a_damaged_copy_in_the_cache_is_made_again(folder, cache):
    abele.load(folder)
    (weights,) = cache.glob("models/*/*/weights.safetensors")
    weights.write_bytes(weights.read_bytes()[:-100])
    assert stages_of_loading(folder) == {"Quantising"}


def test_a_second_start_compiles_nothing(folder, cache, monkeypatch, capfd):
    monkeypatch.setattr(programs, "cache_folder", lambda: cache)
    monkeypatch.setenv("POPART_LOG_LEVEL", "INFO")
    replies, logs = [], []
    for _ in range(2):
        replies.append(abele.load(folder).generate("Hi", max_tokens=8, temperature=0).text)
        logs.append(capfd.readouterr().err)
    assert replies[0] == replies[1]
    assert ["Starting compilation" in log for log in logs] == [True, False]


def test_a_cache_that_cannot_be_written_is_named(folder, cache):
    cache.write_text("a file")
    with pytest.raises(abele.AbeleError, match="ABELE_CACHE_DIR"):
        abele.load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "'bert', which is not supported"),
        ({"hidden_act": "mish"}, "hidden_act to 'mish'"),
        ({"is_causal": False}, "is_causal to False"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.LlamaForCausalLM"}}, "auto_map .* mine.Llama"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "sets per_layer_config"),
        ({"transformers_weights": "other.safetensors"}, "sets transformers_weights"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types to 'sliding_attention'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "sets full_attention"),
        ({"rope_parameters": {"rope_type": "longrope", "short_factor": [1]}}, "short_factor .* 8 entries"),
        ({"rope_parameters": {"rope_type": "axial"}}, "rope_type to 'axial'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "already quantised"),
        ({"vocab_size": None}, "lacks the setting vocab_size"),
        ({"hidden_size": "64"}, "hidden_size .* positive int"),
        ({"num_hidden_layers": 0}, "num_hidden_layers .* positive int"),
        ({"num_hidden_layers": 10**9}, "1000000000 layers"),
        ({"num_hidden_layers": 1}, r"model\.layers\.1\..* does not use"),
        ({"num_hidden_layers": 3}, r"lack the tensor model\.layers\.2\."),
        ({"num_key_value_heads": 3}, "3 key heads"),
        ({"intermediate_size": 64}, r"gate_proj.weight .* \(128, 64\).* \(64, 64\)"),
    ],
)
def test_a_configuration_that_cannot_run_as_written_is_refused(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(abele.AbeleError, match=message):
        abele.load(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.safetensors", lambda data: data[:-10], "model.safetensors is truncated"),
        ("model.safetensors", lambda data: b"\xff" * 8 + data[8:], "not a safetensors file"),
        ("model.safetensors", None, "pickled ones"),
        ("config.json", lambda data: data[:-10], "config.json is not valid JSON"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
        ("config.json", None, "Cannot read .*config.json"),
        ("tokenizer.json", None, "Cannot read .*tokenizer.json"),
        ("tokenizer.json", lambda data: data[:-10], "Cannot read the tokenizer"),
    ],
)
def test_a_damaged_or_missing_file_is_named(folder, name, change, message):
    content = (folder / name).read_bytes()
    (folder / name).unlink()
    if change:
        (folder / name).write_bytes(change(content))
    with pytest.raises(abele.AbeleError, match=message):
        abele.load(folder).generate("Hi")


def test_weights_that_cannot_be_quantised_are_named_and_leave_nothing_behind(folder, cache):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {DOWN: np.full_like(tensors[DOWN], np.nan)}, folder / "model.safetensors")
    with pytest.raises(abele.AbeleError, match=f"{DOWN}: .*NaN"):
        abele.load(folder)
    assert not list(cache.glob("models/*/*"))


def test_an_index_cannot_lead_out_of_its_folder(tmp_path):
    make_model(tmp_path, max_shard_size="100KB")
    edit_json(tmp_path / "model.safetensors.index.json", weight_map={DOWN: "../other.safetensors"})
    with pytest.raises(abele.AbeleError, match="same folder"):
        abele.load(tmp_path)


def test_a_loaded_model_needs_none_of_its_files(folder, cache):
    expected = abele.load(folder).generate("Hi", max_tokens=4, temperature=0)
    models = abele.load(folder), abele.load(folder, quantize=False)
    shutil.rmtree(folder)
    shutil.rmtree(cache / "models")
    quantised, floats = (model.generate("Hi", max_tokens=4, temperature=0) for model in models)
    assert (quantised.text, floats.prompt_tokens) == (expected.text, expected.prompt_tokens)


def test_weights_that_are_overwritten_while_open_are_not_mixed(folder):
    model = abele.load(folder, quantize=False)
    with (folder / "model.safetensors").open("ab") as file:
        file.write(b" ")
    with pytest.raises(abele.AbeleError, match="overwritten while it was in use"):
        model.logits([1])


def test_the_cache_knows_its_revision(tmp_path, monkeypatch):
    old, new = "a" * 40, "b" * 40
    branches = {"main": old, "v1": old}
    for seed, commit in enumerate((old, new)):
        make_model(tmp_path / commit, seed=seed, num_hidden_layers=1)

    def download(name, revision, bits):
        commit = branches.get(revision or "main", revision)
        return tmp_path / commit, commit

    def commits(name):
        return {open_(name, silent).name.rpartition("@")[2] for open_ in (open_quantised, open_float)}

    monkeypatch.setattr(hub, "download", download)
    assert commits("owner/model") == {old}
    branches["main"] = new
    assert commits("owner/model") == commits("owner/model@v1") == {old}
    assert commits("owner/model@main") == commits("owner/model") == {new}
    assert commits(f"owner/model@{old}") == {old}
    assert commits("owner/model") == {new}
    with pytest.raises(abele.AbeleError, match="Only a model on the hub has a revision"):
        abele.load(tmp_path / old, revision="main")


def test_an_unchanged_file_is_verified_once(tmp_path, monkeypatch):
    monkeypatch.setattr(_verified, "_SMALLEST_REMEMBERED", 0)
    monkeypatch.setattr(_verified, "_SETTLED_NS", -(10**9))
    path, checked = tmp_path / "weights", []
    for content in (b"a", None, b"bb", None):
        if content:
            path.write_bytes(content)
        _verified.verified_once(path.stat(), lambda: checked.append(path.read_bytes()))
    assert checked == [b"a", b"bb"]
