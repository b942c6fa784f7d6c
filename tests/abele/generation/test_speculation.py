"""Guessing ahead changes the speed, and nothing else."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import abele
from abele.generation import speculation
from abele.generation.speculation import NgramGuesser
from tests.abele.generation.replies import Submitted
from tests.abele.small_models import logits_of, make_model

# Leaves two tokens, of which one is so likely that the reply repeats itself.
REPETITIVE = {"logit_bias": {9: 53, 11: 50}, "temperature": 1, "max_tokens": 200}


@pytest.fixture(scope="module")
def drafted(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("draft")
    draft = make_model(folder, max_position_embeddings=320)
    draft.lm_head.weight.data += 0.03 * torch.randn_like(draft.lm_head.weight)
    draft.save_pretrained(folder)
    return abele.load(small.folder, quantize=False, draft=folder)


@pytest.mark.parametrize("more", [{}, {"frequency_penalty": 0.01, "logprobs": 1}], ids=str)
def test_ngram_guesses_leave_a_seed_s_reply_as_it_is(model, more):
    prompts, settings = ["Hi", "Ho"], {**REPETITIVE, **more, "seed": 0}
    plain = [model.generate(prompt, speculate=False, **settings) for prompt in prompts]
    for reply, right in zip(
        [*model.generate(prompts, **settings), model.generate("Hi", **settings)], plain * 2, strict=False
    ):
        assert (reply.token_ids, set(reply.token_ids)) == (right.token_ids, {9, 11})
        assert reply.speculated_tokens > 20 > right.speculated_tokens == 0
        logprobs = ([token.logprob for token in r.logprobs or ()] for r in (reply, right))
        np.testing.assert_allclose(*logprobs, atol=1e-4)


@pytest.mark.parametrize(
    "more", [{"temperature": 0}, {"seed": 1, "top_k": 20, "repetition_penalty": 1.2}], ids=str
)
def test_a_draft_model_leaves_a_reply_as_it_is_and_rests_if_it_does_not_pay(
    model, drafted, more, monkeypatch
):
    assert drafted.generate("Hi", max_tokens=100, ignore_eos=True, **more).speculated_tokens < 15
    monkeypatch.setattr(speculation, "_MOST_CREDIT", 1e9)
    prompts, settings = ["Hi", "A longer one. " * 9], {"max_tokens": 150, "ignore_eos": True, **more}
    for reply, right in zip(
        drafted.generate(prompts, **settings), model.generate(prompts, **settings), strict=True
    ):
        assert reply.token_ids == right.token_ids
        assert reply.speculated_tokens > 30


def test_guessed_tokens_have_the_model_s_distribution(drafted, small):
    def chances(tokens):
        logits = logits_of(small.reference, tokens)[-1].astype(np.float64)
        return {token: np.exp(logits[token]) / np.exp(logits[allowed]).sum() for token in allowed}

    allowed, expected = [9, 11], {(): 1.0}
    for _ in range(4):
        expected = {(*r, t): p * q for r, p in expected.items() for t, q in chances([1, 2, *r]).items()}
    settings = {"logit_bias": dict.fromkeys(allowed, 50), "temperature": 1, "max_tokens": 4}
    replies = [s.result() for s in [Submitted(drafted, [1, 2], seed=seed, **settings) for seed in range(500)]]
    assert sum(reply.speculated_tokens for reply in replies) > 0
    found = [sum(reply.token_ids == tokens for reply in replies) for tokens in expected]
    assert chisquare(found, 500 * np.array([*expected.values()])).pvalue > 1e-3


def test_ngrams_are_guessed_from_a_long_repeat_and_less_readily_after_a_miss():
    guesser, text = NgramGuesser(), [*range(100)]
    assert guesser.guess([*text, *range(5)], 6) == []
    assert guesser.guess([*text, *range(12)], 6) == [*range(12, 18)]
    guesser.judge(6, 0)
    assert guesser.guess([*text, *range(13)], 6) == []
    assert guesser.guess([*text, *range(30)], 3) == [30, 31, 32]
    guesser.judge(3, 3)
    assert guesser.guess([*text, *range(34), 7, 8, 9], 6) == [10, 11, 12]


def test_a_draft_with_another_tokenizer_is_refused(small, tmp_path):
    make_model(tmp_path)
    path = tmp_path / "tokenizer.json"
    path.write_text(path.read_text().replace('"ByteLevel"', '"Fuse"').replace('"Fuse"', '"ByteLevel"', 1))
    with pytest.raises(abele.AbeleError, match="tokenizers differ"):
        abele.load(small.folder, quantize=False, draft=tmp_path).generate("Hi")
