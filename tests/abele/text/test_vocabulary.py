"""The tokens are those of transformers, whatever the class and the settings."""

import json

import pytest
import tokenizers
import transformers

from abele import AbeleError
from abele.text.tokenizer import Tokenizer
from tests.abele.small_models import edit_json
from tests.abele.text.vocabularies import NAMED, stored, write

TEXTS = [
    "Hi</s>\nHi",
    " Hi  there <s> a<|im_end|> b <think> c <new> d<|endoftext|>e <pad>",
    "It's 1234 cafe\u0301s,\r\n\n 你好 🙂 zebras . It 's",
    "",
]
SHOWS_TOKENS = "{{ bos_token }}|{{ eos_token }}|{{ unk_token }}|{{ pad_token }}|{{ image_token }}"
STRIPS = {"content": "<|im_end|>", "lstrip": True, "rstrip": True, "normalized": False, "special": True}


def listed(kind, changed):
    added = {str(token.pop("id")): token for token in json.loads(stored(kind))["added_tokens"]}
    return {n: changed if token["content"] == changed["content"] else token for n, token in added.items()}


def assert_like_transformers(folder):
    reference, tokenizer = transformers.AutoTokenizer.from_pretrained(folder), Tokenizer.from_folder(folder)
    for text in TEXTS:
        for special in (False, True):
            tokens = reference.encode(text, add_special_tokens=special)
            assert tokenizer.encode(text, special) == tokens
        assert tokenizer.decode(tokens) == reference.decode(tokens, skip_special_tokens=True)
    assert tokenizer.eos_token_id == reference.eos_token_id
    chat = [{"role": "user", "content": "Hi"}]
    assert tokenizer.encode_chat(chat) == reference.apply_chat_template(chat)["input_ids"]


CASES = [
    ("pieces", "llama", "LlamaTokenizer", {"legacy": False}),
    ("pieces", "llama", "LlamaTokenizerFast", {"legacy": True, "add_bos_token": False}),
    ("pieces", "llama", "LlamaTokenizer", {"add_prefix_space": False, "bos_token": None}),
    ("pieces", "llama", "LlamaTokenizer", {"added_tokens_decoder": listed("pieces", STRIPS)}),
    ("pieces", "llama", "CodeLlamaTokenizer", {}),
    ("pieces", "llama", None, NAMED),
    ("bytes", "llama", "LlamaTokenizerFast", NAMED),
    ("bytes", "llama", "PreTrainedTokenizerFast", {"added_tokens_decoder": listed("bytes", STRIPS)}),
    ("bytes", "llama", "TokenizersBackend", {"image_token": "<new>", "eos_token": "<think>"}),
    ("bytes", "llama", "TokenizersBackend", {"extra_special_tokens": {"image_token": "<new>"}}),
    ("bytes", "llama", "TokenizersBackend", {"additional_special_tokens": ["<new>"], "add_eos_token": True}),
    ("bytes", "llama", "TokenizersBackend", NAMED | {"split_special_tokens": True}),
    ("bytes", "llama", "GPT2Tokenizer", {"clean_up_tokenization_spaces": True, "eos_token": "<think>"}),
    ("bytes", "gpt2", None, {"add_prefix_space": True, "pad_token": {"__type": "AddedToken", **STRIPS}}),
    ("bytes", "gptj", "GPT2Tokenizer", {"add_bos_token": True}),
    ("bytes", "phi", "CodeGenTokenizer", {}),
    ("bytes", "gpt_neox", "GPTNeoXTokenizer", {"add_bos_token": True}),
    ("bytes", "bloom", "BloomTokenizerFast", NAMED | {"add_prefix_space": True}),
    ("bytes", "qwen2", "LlamaTokenizerFast", NAMED),
    ("bytes", "qwen3", "PreTrainedTokenizerFast", NAMED),
    ("bytes", "qwen3", None, {"added_tokens_decoder": listed("bytes", STRIPS), "eos_token": "<|im_end|>"}),
    ("bytes", "granitemoe", "GPT2Tokenizer", {"add_prefix_space": True}),
    ("bytes", "olmo2", "GPT2Tokenizer", NAMED),
    ("bytes", "smollm3", "PreTrainedTokenizerFast", NAMED),
    ("pieces", "mistral", "LlamaTokenizer", NAMED | {"legacy": False}),
    ("pieces", "mixtral", "LlamaTokenizer", {}),
    ("pieces", "phi3", "LlamaTokenizer", {"added_tokens_decoder": listed("pieces", STRIPS)}),
    ("pieces", "gemma2", "GemmaTokenizer", NAMED),
    ("pieces", "gemma3_text", None, {}),
]


@pytest.mark.parametrize(("kind", "model_type", "name", "settings"), CASES, ids=range(len(CASES)))
def test_each_class_gives_the_tokens_of_transformers(tmp_path, kind, model_type, name, settings):
    write(tmp_path, kind, model_type, tokenizer_class=name, chat_template=SHOWS_TOKENS, **settings)
    assert_like_transformers(tmp_path)


@pytest.mark.parametrize("lists_tokens", [False, True])
@pytest.mark.parametrize("name", ["GPT2Tokenizer", "TokenizersBackend"])
def test_the_older_files_count_only_where_the_settings_list_no_tokens(tmp_path, name, lists_tokens):
    more = {"added_tokens_decoder": listed("bytes", STRIPS)} if lists_tokens else {}
    write(tmp_path, tokenizer_class=name, chat_template=SHOWS_TOKENS, **NAMED, **more)
    older = {"eos_token": STRIPS, "additional_special_tokens": ["<pad>"]}
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(older))
    (tmp_path / "added_tokens.json").write_text('{"<new>": 1000}')
    assert_like_transformers(tmp_path)


@pytest.mark.parametrize("model_type", ["gpt2", "qwen2"])
def test_a_vocabulary_and_its_merges_may_be_two_files(tmp_path, model_type):
    write(tmp_path, model_type=model_type, chat_template=SHOWS_TOKENS, add_bos_token=True, **NAMED)
    tokenizers.Tokenizer.from_str(stored("bytes")).model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    assert_like_transformers(tmp_path)


def test_spaces_are_tidied_where_transformers_tidies_them(tmp_path):
    insist = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    write(tmp_path, chat_template=SHOWS_TOKENS, clean_up_tokenization_spaces=True, **{insist: True})
    assert_like_transformers(tmp_path)


@pytest.mark.manual
def test_mistrals_rule_is_mended_on_request(tmp_path):
    write(tmp_path, model_type="mistral", chat_template=SHOWS_TOKENS, fix_mistral_regex=True)
    layout = json.loads(stored("bytes"))
    pieces = layout["model"]["vocab"]
    pieces |= {f"#{n}": n for n in range(len(pieces), 100_001)}
    edit_json(tmp_path / "tokenizer.json", model=layout["model"])
    assert_like_transformers(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"auto_map": {"AutoTokenizer": ["a.B", None]}}, "sets auto_map"),
        ({"tokenizer_class": "CohereTokenizer"}, "tokenizer_class CohereTokenizer"),
        ({"fast_tokenizer_files": ["tokenizer.4.0.json"]}, "sets fast_tokenizer_files"),
        ({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": "no"}, "sets add_prefix_space to 'no'"),
        ({"added_tokens_decoder": {"1": {}}}, "sets added_tokens_decoder"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(tmp_path, settings, message):
    with pytest.raises(AbeleError, match=message):
        Tokenizer.from_folder(write(tmp_path, **settings)).encode("Hi")
