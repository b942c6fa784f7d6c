"""Files as people save them, and files that have been damaged."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from safetensors import safe_open

import abele
from abele._progress import silent
from abele._tensor_file import TensorFile, tensor_bytes
from abele.adapters.peft_files import adapter_files
from abele.checkpoints.opening import open_checkpoint, open_float
from abele.finetuning.output import STATE, Run, claimed
from abele.finetuning.trainable import Trainable
from abele.finetuning.trainer import State
from abele.generation.defaults import stop_tokens_of
from abele.network.network import Network
from abele.quantization import default
from tests.abele.small_models import edit_json, make_model

STORED = Path(__file__).parents[1] / "stored"
CHAT = [{"role": "user", "content": "Héllo\n第二行"}]


def behaviour(model):
    """All that the model's results depend on, which is quicker to compare than to compile."""
    network, tokenizer = model._network, model.tokenizer
    arrays = {
        name: x.tobytes()
        for spec in network.architecture.weights.values()
        for name, x in network.source.arrays(spec).items()
    }
    stops = stop_tokens_of(model._base.checkpoint)
    return arrays, network.architecture.epsilon, tokenizer.encode_chat(CHAT), stops


def flipped(content, count):
    generator = np.random.default_rng(0)
    for place in generator.integers(len(content), size=count):
        copy = bytearray(content)
        copy[place] ^= 1 << generator.integers(8)
        yield bytes(copy)


def assert_flips_are_noticed(path, read):
    """Each is an error, or changes nothing, as in the name of a checksum."""
    content, expected, noticed = path.read_bytes(), read(), 0
    for damaged in flipped(content, 60):
        path.write_bytes(damaged)
        try:
            assert read() == expected
        except abele.AbeleError as error:
            assert path.name in str(error)
            noticed += 1
    assert noticed > 50


def as_saved_on_windows(folder, target):
    shutil.copytree(folder, target)
    for path in (*target.glob("*.json"), *target.glob("*.jinja")):
        text = path.read_text() if path.suffix == ".jinja" else f"\n{path.read_text()}\n\n"
        path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return target


@pytest.fixture
def quantised(folder):
    default.save(open_float(str(folder), silent), folder.with_name("quantised"), silent)
    return folder.with_name("quantised")


def test_line_ends_marks_blank_lines_and_odd_paths_change_nothing(tmp_path, quantised):
    make_model(tmp_path / "sharded", max_shard_size="100KB")
    for clean in (tmp_path / "sharded", quantised):
        untidy = as_saved_on_windows(clean, tmp_path / "My Models [模型]" / clean.name)
        assert behaviour(abele.load(untidy)) == behaviour(abele.load(clean))
    adapters = STORED / "adapter-1", as_saved_on_windows(STORED / "adapter-1", tmp_path / "мой adapter")
    clean, untidy = (behaviour(abele.load(STORED / "model-1", adapter=adapter)) for adapter in adapters)
    assert clean == untidy


def test_a_tilde_is_the_home_folder(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.chdir(folder)
    assert open_float(f"~/{folder.name}", silent).name == str(folder)


def test_the_checksum_is_as_documented_and_survives_another_layout(tmp_path):
    arrays = {"b": np.float32([1, 2, 3]), "a": np.arange(300_000).astype(np.int8)}
    (path := tmp_path / "file").write_bytes(tensor_bytes(arrays, {"format": "pt"}))
    crcs = np.array([zlib.crc32(arrays["a"]), zlib.crc32(arrays["b"])], "<u4")
    metadata = safe_open(path, "numpy").metadata()
    assert metadata == {"format": "pt", "abele_crc32": f"{zlib.crc32(crcs):08x}"}
    safetensors.numpy.save_file(arrays, path, metadata | {"author": "me"})
    TensorFile(path).verify()
    safetensors.numpy.save_file(arrays | {"b": np.float32([1, 2, 4])}, path, metadata)
    with pytest.raises(abele.AbeleError, match="do not match its checksum"):
        TensorFile(path).verify()


def test_flipped_bits_in_quantised_weights_are_noticed(quantised):
    assert_flips_are_noticed(quantised / "weights.safetensors", lambda: behaviour(abele.load(quantised)))


def test_flipped_bits_in_an_adapter_and_its_training_state_are_noticed(tmp_path):
    model, output = STORED / "model-1", tmp_path / "adapter"
    base = open_checkpoint(str(model), silent)
    trainable = Trainable.of(Network(base.architecture, base.weights), rank=2, alpha=4)
    like = State.initial(trainable, seed=0)
    with claimed(output) as target:
        target.save(Run({}, like, [3.0], 2.0), adapter_files(base, trainable.adapter(like.adapter)))
    weights = output / "adapter_model.safetensors"
    assert_flips_are_noticed(weights, lambda: behaviour(abele.load(model, adapter=output)))

    def resumed():
        with claimed(output) as target:
            run = target.resume({}, like, lambda old: old)
        return run.losses, run.initial_held_out_loss, [x.tobytes() for x in run.state.arrays().values()]

    assert_flips_are_noticed(output / STATE, resumed)


def test_a_changed_record_of_training_is_noticed(tmp_path):
    with claimed(tmp_path) as output:
        output.save(Run({}, State(1, {}, {}, {}), [1.25], 2.0), {})
    (tmp_path / STATE).write_bytes((tmp_path / STATE).read_bytes().replace(b"1.25", b"1.75"))
    with pytest.raises(abele.AbeleError, match="record does not match"), claimed(tmp_path):
        pass


def test_any_damage_to_any_file_of_the_cache_is_repaired(folder, cache):
    expected = behaviour(abele.load(folder))
    for path in sorted(cache.glob("models/*/*/*")):
        content = path.read_bytes()
        for damaged in (None, b"", *flipped(content, 1)):
            path.unlink()
            if damaged is not None:
                path.write_bytes(damaged)
            assert behaviour(abele.load(folder)) == expected


def test_a_quantised_model_may_be_edited_but_not_lose_a_part(quantised):
    (quantised / "chat_template.jinja").write_text("ab")
    assert len(abele.load(quantised).tokenizer.encode_chat(CHAT)) == 2
    edit_json(quantised / "config.json", num_hidden_layers=1)
    with pytest.raises(abele.AbeleError, match=r"has layers\.1\..* does not use"):
        abele.load(quantised)
    (quantised / "chat_template.jinja").unlink()
    with pytest.raises(abele.AbeleError, match="lacks chat_template.jinja"):
        abele.load(quantised)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", "[" * 100_000, "not valid JSON"),
        ("config.json", {"rms_norm_eps": float("inf")}, "rms_norm_eps .* positive float"),
        ("config.json", {"rms_norm_eps": 10**400}, "rms_norm_eps .* positive float"),
        ("generation_config.json", {"eos_token_id": "257"}, "eos_token_id .*must be an int"),
        ("tokenizer_config.json", {"bos_token": 256}, "sets bos_token to 256"),
        ("tokenizer_config.json", {"chat_template": ["text"]}, "template .* is not text"),
        ("chat_template.jinja", "", "template .* is empty"),
    ],
    ids=range(7),
)
def test_a_setting_of_the_wrong_kind_is_named(tmp_path, name, change, message):
    model = shutil.copytree(STORED / "model-1", tmp_path / "model")
    if isinstance(change, str):
        (model / name).write_text(change)
    else:
        edit_json(model / name, **change)
    if "chat_template" in change:
        (model / "chat_template.jinja").unlink()
    with pytest.raises(abele.AbeleError, match=message):
        behaviour(abele.load(model))
