"""Generating."""

import pytest
import torch

import abele
from abele.generation.sampling import Sampler
from tests.abele.small_models import edit_json, make_model, make_tokenizer


def greedy(reference, messages, count):
    prompt = make_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = reference.generate(prompt["input_ids"], max_new_tokens=count, do_sample=False)
    return tokens[0, prompt["input_ids"].shape[1] :].tolist()


def said(text):
    return [{"role": "user", "content": text}]


@torch.no_grad()
def test_greedy_replies_match_transformers_whatever_was_asked_before(tmp_path):
    reference = make_model(tmp_path)
    model = abele.load(tmp_path, quantize=False)
    story = "Über den Fluß und in die Wälder, " * 5
    # The template adds 21 tokens, so the ends of these fall on and around those of the chunks.
    prompts = ["a" * 43, "b" * 44, "c" * 45, story[:140], story[:140], story[:120], "d" * 109, "Hi"]
    for prompt in prompts:
        pieces = []
        reply = model.generate(prompt, max_tokens=12, temperature=0, on_text=pieces.append)
        expected = greedy(reference, said(prompt), 12)
        assert reply.text == "".join(pieces) == make_tokenizer().decode(expected, skip_special_tokens=True)
        assert (reply.tokens, reply.prompt_tokens) == (len(expected), len(prompt.strip().encode()) + 21)


def test_a_reply_ends_at_a_stop_token_of_the_model(tmp_path):
    expected = greedy(make_model(tmp_path), said("Hi"), 4)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[257, expected[3], 2**40])
    reply = abele.load(tmp_path, quantize=False).generate("Hi", temperature=0)
    kept = expected[: expected.index(expected[3])]
    assert (reply.text, reply.finish_reason) == (make_tokenizer().decode(kept), "stop")


def test_the_context_bounds_the_prompt_and_the_reply(folder):
    model = abele.load(folder)
    reply = model.generate("x" * 177, temperature=0)
    assert (reply.prompt_tokens, reply.tokens, reply.finish_reason) == (198, 2, "length")
    with pytest.raises(abele.AbeleError, match="200 tokens, and the model's context of 200 allows 199"):
        model.generate("x" * 179)


def test_a_seed_repeats_a_reply(folder):
    model = abele.load(folder)
    first, again, other = (model.generate("Hi", max_tokens=20, seed=seed).text for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("top_p", [1, 0.8])
def test_a_reply_is_what_the_sampler_draws_a_token_at_a_time(folder, top_p):
    model, tokenizer, sample = abele.load(folder), make_tokenizer(), Sampler(0.9, top_p, seed=3)
    reply = model.generate("Hi", max_tokens=40, temperature=0.9, top_p=top_p, seed=3)
    tokens = tokenizer.apply_chat_template(said("Hi"), add_generation_prompt=True)["input_ids"]
    decoder = model._decoder_for(100)
    logits = decoder.append(tokens[decoder.restart(tokens) :])
    for _ in range(reply.tokens):
        logits = decoder.append([sample(logits)])
    assert reply.tokens > 20
    assert reply.text == tokenizer.decode(decoder.tokens[len(tokens) :], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_tokens": 0}, "At least one"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 0}, "top-p"),
        ({"seed": -1}, "seed"),
        ({"prompt": "caf\udce9"}, "UTF-8"),
        ({"prompt": [{"role": "robot", "content": ""}]}, "No robots"),
    ],
)
def test_bad_requests_are_refused(folder, arguments, message):
    with pytest.raises(abele.AbeleError, match=message):
        abele.load(folder, quantize=False).generate(**{"prompt": "Hi"} | arguments)


@pytest.mark.parametrize(("tokens", "message"), [([], "empty"), ([3, 258], "258"), ([-1], "-1")])
def test_tokens_outside_the_vocabulary_are_refused(folder, tokens, message):
    with pytest.raises(abele.AbeleError, match=message):
        abele.load(folder, quantize=False).logits(tokens)


def test_a_step_does_not_copy_the_cache(tmp_path):
    make_model(tmp_path / "model", max_position_embeddings=8192)
    decoder = abele.load(tmp_path / "model")._decoder_for(8192)
    keys_bytes = 2 * 2 * 8192 * 16 * 2
    assert 0 < decoder._session._state.temporary_bytes < keys_bytes / 2
