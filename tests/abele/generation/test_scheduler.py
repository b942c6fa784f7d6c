"""Requests that share a batch and a KV cache."""

import threading

import numpy as np
import pytest
import torch

import abele
from abele.generation.results import Piece
from tests.abele.generation.replies import Submitted, greedy, tokens_of
from tests.abele.small_models import make_model

GREEDY = {"temperature": 0, "ignore_eos": True}


def test_the_next_turn_and_a_shared_start_read_only_their_new_tokens(model, small):
    prompt = np.random.default_rng(0).integers(0, 256, 150).tolist()
    first = Submitted(model, prompt, max_tokens=9, **GREEDY).result()
    for tokens, cached in ([*prompt, *first.token_ids, 1, 2, 3], 158), ([*prompt[:100], 256, 5], 100):
        reply = Submitted(model, tokens, max_tokens=9, temperature=0).result()
        assert (reply.cached_tokens, reply.token_ids) == (cached, greedy(small.reference, tokens, 9))


def test_the_first_token_does_not_wait_for_later_ones(model):
    reply = Submitted(model, [1, 2, 3], max_tokens=9, speculate=False, **GREEDY)
    reply.result()
    assert [len(event.tokens) for event in reply.events if isinstance(event, Piece)][:2] == [1, 8]


def test_a_prompt_that_comes_several_times_at_once_is_read_once(model):
    replies = model.generate(["Four of a kind. " * 9] * 4, max_tokens=2)
    assert [reply.prompt_tokens - reply.cached_tokens for reply in replies[1:]] == [1, 1, 1]


def test_a_long_prompt_does_not_stall_a_reply(model):
    order, long = [], []

    def listen(event):
        order.append("reply")
        if not long:
            long.append(Submitted(model, [3] * 300, lambda _: order.append("long"), max_tokens=1))

    Submitted(model, [1, 2], listen, max_tokens=30, **GREEDY).result()
    long[0].result()
    assert 3 <= order.index("long") < 10


def test_requests_wait_and_make_way_within_the_budget(model, small):
    # A token has 2 layers of 2 heads of 16 float32 keys and values, and their scales.
    tight = abele.load(small.folder, quantize=False, kv_cache_bytes=256 * 544)
    prompts, settings = (
        [letter * 30 for letter in "abcdef"],
        {"max_tokens": 110, "seed": 1, "ignore_eos": True},
    )
    loads = []
    submitted = [
        Submitted(tight, tokens_of(p), lambda _: loads.append(tight.load()), **settings) for p in prompts
    ]
    assert [s.result().token_ids for s in submitted] == [
        r.token_ids for r in model.generate(prompts, **settings)
    ]
    assert max(load.kv_tokens for load in loads) <= loads[0].kv_capacity == 256
    assert any(load.running > 1 and load.waiting for load in loads)
    assert tight.generate("Hi", ignore_eos=True).tokens == 256 - 23
    with pytest.raises(MemoryError, match="257 tokens of prompt and reply"):
        tight.generate("Hi", max_tokens=234)


def test_a_cancelled_request_ends_and_frees_its_slot(model):
    known = threading.Event()
    submitted = Submitted(model, [1, 2], lambda _: known.wait() and submitted.request.cancel(), **GREEDY)
    known.set()
    reply = submitted.result()
    assert (reply.finish_reason, reply.tokens, type(submitted.events[0])) == ("cancelled", 1, Piece)
    with pytest.raises(ZeroDivisionError):
        model.generate("Hi", on_text=lambda _: 1 / 0, **GREEDY)
    model.generate("Hi", **GREEDY)
    loads = []
    Submitted(model, [1], lambda _: loads.append(model.load()), max_tokens=1).result()
    assert (loads[0].running, loads[0].waiting, loads[0].kv_tokens) == (1, 0, 1)


def test_nan_in_one_sequence_is_its_error_and_harms_no_other(small, tmp_path):
    damaged = make_model(tmp_path, max_position_embeddings=320)
    damaged.model.embed_tokens.weight.data[200] = torch.nan
    damaged.save_pretrained(tmp_path)
    model, settings = abele.load(tmp_path, quantize=False), {"max_tokens": 9, "temperature": 0}
    for _ in range(2):
        good, bad, scored, deaf = (
            Submitted(model, [1, 2, 3], **settings),
            Submitted(model, [1, 2, 3, 200, *[4] * 70], **settings),
            Submitted(model, [200, 1], prompt_logprobs=0, **settings),
            Submitted(model, [1, 2], lambda _: 1 / 0, **settings),
        )
        assert good.result().token_ids == greedy(small.reference, [1, 2, 3], 9)
        assert ("NaN" in str(bad.result()), "NaN" in str(scored.result())) == (True, True)
        assert deaf.result().finish_reason == "cancelled"


def test_a_turn_that_fails_ends_its_requests_and_the_next_start_afresh(small):
    def fail_once(stage, _):
        if stage == "Compiling" and not failed:
            failed.append(stage)
            raise MemoryError("No room.")

    failed = []
    model = abele.load(small.folder, quantize=False, progress=fail_once)
    with pytest.raises(abele.AbeleError, match="No room"):
        model.generate("Hi")
    assert model.generate("Hi", max_tokens=5, temperature=0).token_ids == greedy(small.reference, "Hi", 5)


def test_each_request_chooses_its_adapter(small, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, lora_alpha=32, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(make_model(tmp_path / "base", max_position_embeddings=320), config)
    tuned.save_pretrained(tmp_path / "tuned")
    model, prompt = (
        abele.load(small.folder, quantize=False, adapters={"tuned": tmp_path / "tuned"}),
        tokens_of("x" * 70),
    )
    expected = {None: greedy(small.reference, prompt, 9), "tuned": greedy(tuned, prompt, 9)}
    assert expected[None] != expected["tuned"]
    submitted = [
        (name, Submitted(model, prompt, adapter=name, max_tokens=9, temperature=0)) for name in expected
    ]
    assert {name: request.result().token_ids for name, request in submitted} == expected


def test_a_sequence_is_read_again_when_it_passes_longrope_s_switch(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 100.0}
    reference = make_model(
        tmp_path, "phi3", pad_token_id=0, original_max_position_embeddings=30, rope_parameters=rope
    )
    reply = abele.load(tmp_path, quantize=False).generate("Hi", max_tokens=14, temperature=0)
    assert reply.token_ids == greedy(reference, "Hi", 14, use_cache=False)
