"""Drawing tokens."""

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import chisquare

from abele_kernels import NONE_ALLOWED, NOT_FINITE, SamplingOptions, sample_tokens

DRAWS, VOCABULARY = 6000, 37
LOGITS = np.random.default_rng(0).normal(0, 1.2, VOCABULARY).astype(np.float32)


def draw(logits=LOGITS, bias=0, counts=0, recent=-1, seeds=7, positions=None, **options):
    def rows(value, width, dtype):
        return np.broadcast_to(np.asarray(value, dtype), (DRAWS, width))

    return np.asarray(
        sample_tokens(
            rows(logits, VOCABULARY, np.float32),
            rows(SamplingOptions(**options), 8, np.float32),
            rows(seeds, 2, np.uint32),
            np.arange(DRAWS, dtype=np.int32) if positions is None else np.full(DRAWS, positions, np.int32),
            rows(bias, VOCABULARY, np.float32),
            rows(counts, VOCABULARY, np.int32),
            rows(recent, 3, np.int32),
        )
    )


def assert_follows(tokens, logits):
    expected = torch.as_tensor(logits).double().softmax(-1).numpy().ravel()
    found = np.bincount(tokens, minlength=len(expected))
    assert not found[expected == 0].any()
    assert chisquare(found[expected > 0], len(tokens) * expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1.0, 0, 1, 0),
        (0.7, 5, 1, 0),
        (2.0, 0, 0.6, 0),
        (1.3, 0, 1, 0.2),
        (1.5, 12, 0.8, 0.1),
        (1e30, 3, 1, 0),
    ],
)
def test_the_distribution_is_that_of_transformers(kernel, temperature, top_k, top_p, min_p):
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or VOCABULARY),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    tokens = draw(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    assert_follows(tokens, warpers(None, torch.tensor(LOGITS[None])))


def test_neighbouring_seeds_and_positions_are_independent(kernel):
    seeds = np.stack([np.arange(DRAWS), np.zeros(DRAWS)], axis=1)
    first, second = (draw(seeds=seeds, positions=position, top_k=4) for position in (5, 6))
    logits = np.where(np.sort(LOGITS)[-4] <= LOGITS, LOGITS, -np.inf)
    for a, b in (first, second), (first[1:], second[:-1]), (first[::2], first[1::2]):
        assert_follows(a * VOCABULARY + b, (logits[:, None] + logits).ravel())


def test_bias_and_penalties(kernel):
    logits, bias, counts = np.full(VOCABULARY, -np.inf), np.zeros(VOCABULARY), np.zeros(VOCABULARY)
    logits[:6], bias[:6], counts[:6] = [2, -1, 3, 4, 0, 9], [0, 0, 1, 0, 0.5, -np.inf], [-1, -1, 2, -1, 0, 0]
    penalties = {"repetition_penalty": 2, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    tokens = draw(logits, bias, counts, [3, -1, 3], is_adjusted=True, **penalties)
    assert_follows(tokens, [1, -2, 2 - 0.5 - 0.5, 2 - 0.5 - 0.5, 0.5])


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1e-30}, {"top_p": 0}, {"min_p": 1}])
def test_the_narrowest_settings_take_the_likeliest_token(kernel, options):
    assert (draw(LOGITS - LOGITS.max(), **options) == LOGITS.argmax()).all()


def test_every_path_draws_the_same_tokens(kernel, monkeypatch):
    tokens = draw(top_p=0.9)
    monkeypatch.setenv("ABELE_KERNEL", "portable")
    assert (tokens == draw(top_p=0.9)).mean() > 0.999


@pytest.mark.parametrize("temperature", [0, 1])
def test_nothing_is_drawn_from_nan_or_from_no_tokens(kernel, temperature):
    for value in np.nan, np.inf:
        assert (draw(np.append(LOGITS[1:], value), temperature=temperature) == NOT_FINITE).all()
    assert (draw(bias=-np.inf, is_adjusted=True, temperature=temperature) == NONE_ALLOWED).all()
    assert not draw(np.nan, positions=-1).any()
