"""Reading GGUF files, against the gguf package and transformers."""

import contextlib
import struct

import gguf
import numpy as np
import pytest

import abele
from abele._progress import silent
from abele.checkpoints.gguf.choosing import chosen_parts
from abele.checkpoints.gguf.vocabulary import Vocabulary
from abele.checkpoints.opening import open_checkpoint
from abele.text.tokenizer import Tokenizer
from abele.weights.formats import GGUF_FORMATS, Quantized
from abele.weights.gguf.blocks import bytes_from, codes_from
from tests.abele.gguf_files import WIDE, Type, blocks_of, write_llama
from tests.abele.small_models import TOKENS, logits_of, make_tokenizer

# As in a Q4_K_M file, with a type that has no kernel too.
MIXED = {
    "": "Q4_K",
    "attn_v": "Q6_K",
    "attn_k": "Q4_0",
    "ffn_down": "Q5_K",
    "output": "Q8_0",
    "ffn_up": "IQ3_S",
}


@pytest.mark.parametrize("name", [name for name, kind in GGUF_FORMATS.items() if isinstance(kind, Quantized)])
def test_blocks_keep_their_values_and_their_bytes(name):
    blocks = blocks_of(name, np.random.default_rng(0).normal(size=(5, 512)).astype(np.float32))
    codes = codes_from(name, blocks)
    np.testing.assert_array_equal(GGUF_FORMATS[name].values(codes), gguf.dequantize(blocks, Type[name]))
    np.testing.assert_array_equal(bytes_from(name, codes), blocks)


def test_a_split_file_of_mixed_types_runs_from_its_own_codes(tmp_path):
    reference = write_llama(tmp_path, MIXED, split_max_tensors=7, attention_bias=True, **WIDE)
    first, *_, last = sorted(tmp_path.glob("*.gguf"))
    stages = []
    model = abele.load(last, progress=lambda stage, done: stages.append(stage))
    np.testing.assert_allclose(model.logits(TOKENS), logits_of(reference, TOKENS), atol=2e-4)
    assert set(stages) == {"Repacking", "Compiling"}
    last.unlink()
    with pytest.raises(abele.AbeleError, match=f"Cannot read .*{last.name}"):
        abele.load(first)


def test_it_takes_about_the_size_of_its_file(tmp_path, cache):
    write_llama(tmp_path, {"": "Q4_K", "attn_v": "Q6_K"}, **WIDE)
    abele.load(tmp_path / "small.gguf")
    (weights,) = cache.glob("models/*/*/weights.safetensors")
    assert weights.stat().st_size < 1.03 * (tmp_path / "small.gguf").stat().st_size


def test_a_float_file_has_the_same_weights_template_and_tokens(tmp_path):
    reference = write_llama(tmp_path, {"": "F16", "token_embd": "BF16"}, tie_word_embeddings=True)
    found = abele.load(tmp_path, quantize=False).logits(TOKENS)
    np.testing.assert_allclose(found, logits_of(reference, TOKENS), atol=1e-4)
    chat = [{"role": "user", "content": "Héllo,  it's 42"}]
    expected = make_tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert open_checkpoint(str(tmp_path), silent).tokenizer.encode_chat(chat) == expected


def test_sentencepiece_joins_the_pair_with_the_highest_score():
    scores = {
        "<unk>": 0,
        "<s>": 0,
        "</s>": 0,
        "<0x21>": 0,
        "▁": -9,
        "a": -9,
        "b": -9,
        "ab": -1,
        "▁a": -2,
        "bb": -3,
    }
    types = [2, 3, 3, 6, *[1] * 6]
    entries = {"model": "llama", "tokens": [*scores], "scores": [*scores.values()], "token_type": types}
    files = Vocabulary({f"tokenizer.ggml.{key}": x for key, x in entries.items()}, "").tokenizer_files()
    tokens = Tokenizer(files, "").encode("abbb a!</s>a", special_tokens=True)
    assert [[*scores][token] for token in tokens] == ["<s>", "▁", "ab", "bb", "▁a", "<0x21>", "</s>", "▁a"]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "mamba"}, "general.architecture to 'mamba'"),
        ({"general.type": "adapter"}, "general.type to 'adapter'"),
        ({"llama.attention.clamp_kqv": 8.0}, "sets attention.clamp_kqv"),
        ({"llama.attention.causal": False}, "attention.causal to False"),
        ({"llama.rope.dimension_count": 8}, "partial_rotary_factor"),
        ({"llama.block_count": 3}, "lacks the tensor blk.2"),
        ({"llama.block_count": 1}, "has blk.1.* does not use"),
        ({"llama.feed_forward_length": 96}, r"ffn_gate.* \(128, 64\).* \(96, 64\)"),
        ({"tokenizer.ggml.pre": "new"}, "tokenizer.ggml.pre to 'new'"),
        ({"tokenizer.ggml.eos_token_id": 900}, "900, outside its 258 tokens"),
        ({"split.count": 2}, "one of 2 parts"),
    ],
)
def test_what_cannot_run_as_written_is_refused(tmp_path, metadata, message):
    write_llama(tmp_path, {"": "Q4_0"}, metadata)
    with pytest.raises(abele.AbeleError, match=message):
        abele.load(tmp_path / "small.gguf")


def test_damaged_files_are_named(tmp_path):
    write_llama(tmp_path, {"": "Q4_0"})
    path = tmp_path / "small.gguf"
    whole, huge = path.read_bytes(), struct.pack("<Q", 2**60)
    tokens = whole.index(b"tokenizer.ggml.tokens") + len("tokenizer.ggml.tokens") + 8
    for content, message in [
        (b"", "not a GGUF file"),
        (b"<html>Not found</html>", "not a GGUF file"),
        (whole[:4] + struct.pack(">I", 3) + whole[8:], "big-endian"),
        (whole[:1000], "truncated or damaged: its header"),
        (whole[:-100], "truncated or damaged: the tensor"),
        (whole[:8] + huge + whole[16:], "claims .* tensors"),
        (whole[:tokens] + huge + whole[tokens + 8 :], "claims .* values in an array"),
        (whole[:-200] + b"\xff" * 200, "holds NaN"),
    ]:
        path.write_bytes(content)
        with pytest.raises(abele.AbeleError, match=message):
            abele.load(path)
    generator = np.random.default_rng(0)
    for place in [*generator.integers(0, 600, 60), *generator.integers(4000, 5600, 60)]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
        with contextlib.suppress(abele.AbeleError):
            open_checkpoint(str(path), silent)


def test_choosing_among_the_files_of_a_repository():
    split = [f"big/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    files = ["README.md", "m.Q4_K_M.gguf", "m-Q4_0.gguf", "m-IQ4_0.gguf", "mmproj-Q4_0.gguf", *split]
    assert chosen_parts(files, None, "") == ["m.Q4_K_M.gguf"]
    assert chosen_parts(files, "q4_0", "") == ["m-Q4_0.gguf"]
    assert chosen_parts(files, "Q8_0", "") == chosen_parts(files, split[1], "") == split
    with pytest.raises(abele.AbeleError, match="0 GGUF files for Q6_K. Name one of: big/"):
        chosen_parts(files, "Q6_K", "there")
