"""generation_config.json."""

import pytest
import transformers

import abele
from abele.generation import defaults
from abele.generation.defaults import Defaults
from tests.abele.generation.replies import greedy
from tests.abele.small_models import edit_json

HONOURED = {
    *("do_sample", "eos_token_id", "min_length", "max_length", "no_repeat_ngram_size", "forced_eos_token_id"),
    *("sequence_bias", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
}
HARMLESS = {
    *("early_stopping", "length_penalty", "diversity_penalty", "low_memory", "use_mtp", "speculation_type"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config", "transformers_version"),
    *(
        "output_attentions",
        "output_hidden_states",
        "output_scores",
        "output_logits",
        "return_dict_in_generate",
    ),
    *(
        "pad_token_id",
        "bos_token_id",
        "decoder_start_token_id",
        "renormalize_logits",
        "remove_invalid_values",
    ),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_early_exit"),
    *("assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
}


def test_every_key_that_transformers_reads_is_accounted_for():
    keys = {key for key in vars(transformers.GenerationConfig()) if not key.startswith("_")}
    assert (
        not keys - HONOURED - HARMLESS - {*defaults._SETTINGS, *defaults._ONLY, *defaults._ONLY_IF_SAMPLING}
    )


@pytest.fixture(scope="module")
def plain(small):
    return greedy(small.reference, "Hi", 30)


@pytest.mark.parametrize(
    "changes",
    [
        lambda t: {"repetition_penalty": 1.3, "suppress_tokens": [t[1]], "begin_suppress_tokens": [t[0]]},
        lambda t: {"bad_words_ids": [[t[0], t[1]]], "sequence_bias": [[[9], 2.5], [[t[0], 11], 30.0]]},
        lambda t: {"no_repeat_ngram_size": 2, "sequence_bias": [[[9], 30.0]], "forced_eos_token_id": 12},
    ],
)
def test_rules_give_the_reply_of_transformers(configured, small, plain, changes):
    reply = configured(do_sample=False, max_new_tokens=30, **changes(plain)).generate("Hi")
    assert reply.token_ids == greedy(small.reference, "Hi", 30, **changes(plain)) != plain


def test_sampling_defaults_come_from_the_file_and_a_request_overrides_them(configured, model):
    own = {"temperature": 1.7, "top_k": 9, "top_p": 0.8, "min_p": 0.1}
    tuned, usual = configured(**own), {"seed": 4, "max_tokens": 30}
    assert tuned.generate("Hi", **usual).text == model.generate("Hi", **usual, **own).text
    off = {"temperature": 0.7, "top_k": 0, "top_p": 1, "min_p": 0}
    assert tuned.generate("Hi", **usual, **off).text == model.generate("Hi", **usual).text


def test_only_the_newer_stop_tokens_end_a_reply_and_not_before_its_least_length(
    configured, small, plain, tmp_path
):
    stale, stop = list(dict.fromkeys(plain))[1:3]
    configured(eos_token_id=[stop, 2**40], do_sample=False)
    edit_json(tmp_path / "copy" / "config.json", eos_token_id=stale)
    model = abele.load(tmp_path / "copy", quantize=False)
    reply, end = model.generate("Hi"), plain.index(stop)
    assert (reply.token_ids, reply.tokens, reply.finish_reason) == (plain[:end], end + 1, "stop")
    assert reply.end_token.id == stop
    longer = greedy(small.reference, "Hi", 20, min_new_tokens=20, eos_token_id=[stop, 257])
    assert model.generate("Hi", min_tokens=20, max_tokens=20).token_ids == longer


@pytest.mark.parametrize(
    ("generation", "config", "tokenizer", "stops"),
    [
        ({"eos_token_id": 2}, {"eos_token_id": 1}, 1, {2}),
        ({"eos_token_id": [1, 2]}, {"eos_token_id": 1}, 3, {1, 2, 3}),
        ({}, {"text_config": {"eos_token_id": [1]}}, None, {1}),
        (None, {}, 3, {3}),
    ],
)
def test_stop_tokens(generation, config, tokenizer, stops):
    assert Defaults.read(generation, config, tokenizer, "m").stop_tokens == stops


def test_config_json_counts_only_where_there_is_no_generation_config():
    config = {"do_sample": True, "top_k": 3, "max_length": 50}
    alone, beside = (Defaults.read(generation, config, None, "m") for generation in (None, {}))
    assert (alone.settings.temperature, alone.settings.top_k, alone.max_length) == (1, 3, 50)
    assert (beside.settings.temperature, beside.settings.top_k, beside.max_length) == (0.7, None, 0)


@pytest.mark.parametrize(
    "setting",
    [
        *({"num_beams": 4}, {"typical_p": 0.5}, {"guidance_scale": 2}, {"watermarking_config": {}}),
        *({"eos_token_id": "2"}, {"temperature": "hot"}, {"do_sample": "no"}, {"sequence_bias": [1]}),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(setting):
    with pytest.raises(abele.AbeleError, match=f"generation_config.json of m: {next(iter(setting))}"):
        Defaults.read(setting, {}, None, "m")
