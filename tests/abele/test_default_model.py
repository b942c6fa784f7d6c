"""The real default model."""

import numpy as np
import pytest
import torch
import transformers

import abele
from abele.checkpoints.names import DEFAULT_MODEL
from tests.abele.small_models import logits_of

pytestmark = pytest.mark.hub

QUESTION = "What is the capital of France?"


def test_it_answers_from_four_bit_weights(shared_cache):
    reply = abele.load().generate(QUESTION, temperature=0)
    assert "Paris" in reply.text
    assert reply.finish_reason == "stop"


def test_its_float_logits_match_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    messages = [{"role": "user", "content": QUESTION}]
    tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = logits_of(
        transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32), tokens
    )

    model = abele.load(quantize=False)
    assert model.tokenizer.encode_chat(messages) == tokens
    np.testing.assert_allclose(model.logits(tokens), expected, atol=1e-3)
    np.testing.assert_allclose(model.logits(tokens, cache=True), expected, atol=1e-3)
