"""Generating, as a user of `Model` sees it."""

import json
import multiprocessing
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.special import log_softmax

import abele
import popxl
from abele.generation.page_format import PageFormat
from tests.abele.generation.replies import TOKENIZER, Submitted, greedy, tokens_of
from tests.abele.small_models import logits_of, make_model

STORY = "Über den Fluß und in die Wälder, " * 8
# The template adds 21 tokens, so the ends of these fall on and around those of pages and chunks.
PROMPTS = ["a" * 43, "b" * 44, "c" * 45, STORY[:140], STORY[:140], STORY[:120], "d" * 76, "Hi"]


@pytest.fixture(scope="module")
def expected(small):
    return [greedy(small.reference, prompt, 12) for prompt in PROMPTS]


def test_greedy_replies_match_transformers_whatever_was_asked_before(model, expected):
    for prompt, tokens in zip(PROMPTS, expected, strict=True):
        pieces = []
        reply = model.generate(prompt, max_tokens=12, temperature=0, on_text=pieces.append)
        assert reply.text == "".join(pieces) == TOKENIZER.decode(tokens, skip_special_tokens=True)
        assert (reply.token_ids, reply.prompt_tokens) == (tokens, len(prompt.strip().encode()) + 21)


def test_a_list_of_prompts_gives_a_list_of_replies(model, expected):
    conversations = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    replies = model.generate([*PROMPTS, *conversations, *PROMPTS], max_tokens=12, temperature=0)
    assert [reply.token_ids for reply in replies] == 3 * expected


def test_threads_share_a_model(model, expected):
    with ThreadPoolExecutor(4) as threads:
        replies = threads.map(
            lambda prompt: model.generate(prompt, max_tokens=12, temperature=0), PROMPTS * 8
        )
        assert [reply.token_ids for reply in replies] == 8 * expected


def test_a_stream_gives_the_pieces_and_then_the_whole(model):
    stream = model.stream("Hi", max_tokens=40, seed=1)
    pieces = list(stream)
    assert len(pieces) > 1
    assert "".join(pieces) == stream.result().text == model.generate("Hi", max_tokens=40, seed=1).text


def test_by_default_a_reply_runs_to_the_end_of_the_context_and_compiles_nothing_more(model):
    model.warm_up()
    compiled = []
    with popxl.observe_sessions(compiled.append):
        reply = model.generate("Hi", ignore_eos=True)
    assert (reply.prompt_tokens + reply.tokens, reply.finish_reason, compiled) == (320, "length", [])
    with pytest.raises(abele.AbeleError, match="320 tokens, and the model's context of 320 allows 319"):
        model.generate("x" * 299)


def test_a_seed_gives_one_reply_whoever_shares_the_batch(model):
    settings = {"max_tokens": 60, "temperature": 0.9, "top_p": 0.8, "presence_penalty": 0.5}
    alone, other = (model.generate("Hi", seed=seed, **settings).token_ids for seed in (2**70, 1))
    assert alone == model.generate([*PROMPTS, "Hi"], seed=2**70, **settings)[-1].token_ids != other
    assert model.generate("Hi", **settings).token_ids != model.generate("Hi", **settings).token_ids


def test_numpy_numbers_are_numbers(model):
    given = {
        "max_tokens": np.int64(9),
        "temperature": np.float32(0.5),
        "top_k": np.uint8(7),
        "seed": np.int32(3),
    }
    plain = {name: value.item() for name, value in given.items()}
    assert model.generate("Hi", **given).token_ids == model.generate("Hi", **plain).token_ids


def test_penalties_and_bias_follow_openai_s_formula(model, small):
    tokens, reply = tokens_of("Hi"), []
    for _ in range(40):
        logits, counts = logits_of(small.reference, tokens + reply)[-1], np.bincount(reply, minlength=258)
        logits[[5, 257]] += [4, -100]
        reply.append(int((logits - 0.3 * counts + 1.5 * (counts > 0)).argmax()))
    settings = {"presence_penalty": -1.5, "frequency_penalty": 0.3, "logit_bias": {5: 4, 257: -100}}
    assert model.generate("Hi", max_tokens=40, temperature=0, **settings).token_ids == tuple(reply)


def test_a_stop_string_ends_the_reply_and_no_part_of_it_is_streamed(model):
    pieces, settings = [], {"regex": "one, two, twelve, twenty", "temperature": 0}
    reply = model.generate("Hi", stop=["twent", ", twe"], on_text=pieces.append, **settings)
    assert (reply.text, "".join(pieces), reply.finish_reason) == ("one, two", "one, two", "stop")
    assert model.generate("Hi", stop="twenty!", **settings).text == "one, two, twelve, twenty"


def test_log_probabilities_are_the_model_s_own(model, small):
    model.generate(STORY[:70], max_tokens=1)
    reply = model.generate(STORY[:70], max_tokens=9, seed=0, top_k=5, logprobs=3, prompt_logprobs=3)
    first, *scored = (*reply.prompt_logprobs, *reply.logprobs)
    tokens = [*tokens_of(STORY[:70]), *reply.token_ids]
    assert ([token.id for token in (first, *scored)], first.logprob) == (tokens, None)
    for token, logprobs in zip(scored, log_softmax(logits_of(small.reference, tokens[:-1]), 1), strict=True):
        top = [(best, logprobs[best]) for best in np.argsort(-logprobs)[:3]]
        np.testing.assert_allclose(
            [(token.id, token.logprob), *token.top], [(token.id, logprobs[token.id]), *top], atol=1e-4
        )


def test_a_whole_context_can_be_scored_without_a_reply(model):
    submitted = Submitted(model, [7] * 320, max_tokens=0, prompt_logprobs=0)
    assert (submitted.result().tokens, len(submitted.events[0].tokens)) == (0, 320)


def test_logits_through_the_cache_match_transformers(model, small):
    tokens = tokens_of(STORY[:60])
    np.testing.assert_allclose(
        model.logits(tokens, cache=True), logits_of(small.reference, tokens), atol=1e-4
    )


def test_a_reply_can_be_held_to_a_schema_or_a_regex(model):
    properties = {
        "colour": {"enum": ["red", "grün"]},
        "size": {"type": "integer", "minimum": 3, "maximum": 90},
    }
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    for seed in range(4):
        reply = model.generate("Hi", json_schema=schema, seed=seed, temperature=2)
        found = json.loads(reply.text)
        assert (reply.finish_reason, found["colour"] in ("red", "grün"), 3 <= found["size"] <= 90) == (
            "stop",
            True,
            True,
        )
        assert re.fullmatch(
            r"[a-f]{2,9}-[0-9]", model.generate("Hi", regex=r"[a-f]{2,9}-[0-9]", seed=seed).text
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_tokens": 0}, "At least one"),
        ({"max_tokens": 2.5}, "max_tokens must be a whole number"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": "0.5"}, "temperature"),
        ({"top_p": 0}, "top-p"),
        ({"seed": -1}, "seed"),
        ({"stop": ["a", ""]}, "stop"),
        ({"logit_bias": {258: 1}}, "logit_bias has the token 258"),
        ({"regex": "(a"}, "regex cannot be used"),
        ({"json_schema": {"type": "colour"}}, "schema cannot be used"),
        ({"regex": "a", "logit_bias": {tokens_of("a")[8]: -np.inf}}, "rule out every token"),
        ({"adapter": "other"}, "no adapter 'other'"),
        ({"prompt": "caf\udce9"}, "UTF-8"),
        ({"prompt": [{"role": "robot", "content": ""}]}, "No robots"),
    ],
)
def test_bad_requests_are_refused(model, arguments, message):
    with pytest.raises(abele.AbeleError, match=message):
        model.generate(**{"prompt": "Hi"} | arguments)


@pytest.mark.parametrize(
    ("tokens", "message"), [([], "empty"), ([3, 258], "258"), ([-1], "-1"), ([0.5], "ids")]
)
def test_tokens_outside_the_vocabulary_are_refused(model, tokens, message):
    with pytest.raises(abele.AbeleError, match=message):
        model.logits(tokens)


def test_a_thread_may_outlive_the_main_one(folder):
    script = (
        "import abele, sys, threading\n"
        "model = abele.load(sys.argv[1], quantize=False)\n"
        "def later():\n"
        "    threading.main_thread().join()\n"
        "    print(model.generate('Hi', max_tokens=3, ignore_eos=True).tokens)\n"
        "threading.Thread(target=later).start()"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "3\n"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_is_told_the_remedy(model):
    model.generate("Hi", max_tokens=1)
    context = multiprocessing.get_context("fork")
    messages = context.SimpleQueue()

    def generate():
        with pytest.raises(abele.AbeleError) as error:
            model.generate("Hi")
        messages.put(str(error.value))

    child = context.Process(target=generate, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert re.search(r"fork.*spawn", messages.get())


@pytest.mark.parametrize(
    ("kind", "int8_activations", "types"),
    [
        ("llama", False, "float16 float16"),
        ("llama", True, "int8 int8"),
        ("qwen2", True, "float16 int8"),
        ("qwen3", True, "float16 int8"),
    ],
)
def test_the_cache_has_8_bits_only_where_they_lose_little(tmp_path, kind, int8_activations, types):
    make_model(tmp_path, kind, hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=1)
    form = PageFormat.of(abele.load(tmp_path, int8_activations=int8_activations)._network, None)
    assert f"{form.keys.name} {form.values.name}" == types


def test_keys_and_values_that_float16_cannot_hold_and_a_cache_that_is_not_copied(tmp_path):
    reference = make_model(tmp_path, max_position_embeddings=8192)
    for layer in reference.model.layers:
        layer.input_layernorm.weight.data *= 1e5
        layer.self_attn.o_proj.weight.data /= 100
    reference.save_pretrained(tmp_path)
    model, tokens = abele.load(tmp_path), tokens_of("Hi")[:6]
    whole = model.logits(tokens)
    np.testing.assert_allclose(
        model.logits(tokens, cache=True), whole, atol=0.03 * np.abs(whole).max(), equal_nan=False
    )
    (engine,) = model._generator._engines.values()
    for program in engine._programs.values():
        assert 0 < program._session._state.temporary_bytes < 8192 * engine.cache.token_bytes
