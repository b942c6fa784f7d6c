"""Measuring sensitivity, and spending bytes by it."""

import numpy as np
import pytest
import torch

from abele._progress import silent
from abele.checkpoints.opening import open_float
from abele.quantization.allocation import allocate, ladders, least_bytes
from abele.quantization.passes import Passes
from abele.quantization.sensitivity import measure
from tests.abele.small_models import make_model

WINDOWS = np.random.default_rng(0).integers(256, size=(8, 64), dtype=np.int32)


@torch.no_grad()
def divergence_under_noise(model, spec, share=0.01, draws=3):
    """The KL divergence that noise in a matrix gives, over the noise's relative mean square."""
    tokens, parameters, total = torch.tensor(WINDOWS), dict(model.named_parameters()), 0
    clean = model(tokens).logits.double().log_softmax(-1)
    pieces = next(form for form in (spec.pieces, *spec.alternatives) if form[0].name in parameters)
    for _ in range(draws):
        noisy = {}
        for piece in pieces:
            weight = parameters[piece.name]
            rms = weight.square().mean(0 if spec.transposed else -1, keepdim=True).sqrt()
            noisy[piece.name] = weight + share * rms * torch.randn_like(weight)
        found = torch.func.functional_call(model, noisy, tokens).logits.double().log_softmax(-1)
        total += (clean.exp() * (clean - found)).sum(-1).mean().item()
    return total / draws / share**2


def assert_predicts_divergences(folder, reference):
    model = open_float(str(folder), silent)
    found = measure(model, Passes(model.architecture, model.weights), list(WINDOWS), lambda done: None)
    torch.manual_seed(0)
    for name, spec in model.architecture.weights.items():
        if spec.is_matrix and spec.role != "router":
            assert found[name].divergence == pytest.approx(
                divergence_under_noise(reference, spec), rel=0.4
            ), name


def test_sensitivity_predicts_what_noise_does_in_transformers(small):
    assert_predicts_divergences(*small)


@pytest.mark.manual
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {}),
        ("gemma2", {"head_dim": 16, "sliding_window": 8}),
        ("gpt_neox", {}),
        ("bloom", {}),
        ("olmo2", {}),
        # Every expert is chosen, since a change of route is no small change.
        ("mixtral", {"num_local_experts": 3, "num_experts_per_tok": 3}),
    ],
)
def test_sensitivity_in_other_families(tmp_path, kind, settings):
    assert_predicts_divergences(tmp_path, make_model(tmp_path, kind, **settings))


def test_bytes_go_where_they_gain_most_and_never_past_the_budget(small):
    model = open_float(str(small[0]), silent)
    choices = ladders(model, "abele", None, is_sized=True)
    divergences = {spec.name: spec.size for spec in choices}
    divergences["layers.0.qkv"] *= 1000
    divergences["head"] /= 1000
    for budget in range(least_bytes(choices), 130_000, 7000):
        chosen = allocate(choices, divergences, budget)
        used = sum(chosen[spec.name].nbytes(*spec.shape) for spec in choices)
        bits = {name: stored_as.bits for name, stored_as in chosen.items()}
        assert used <= budget
        assert used > budget - 4500 or set(bits.values()) == {8}
        assert bits["layers.0.qkv"] >= bits["layers.1.qkv"]
    bits = {name: stored_as.bits for name, stored_as in allocate(choices, divergences, 62_000).items()}
    assert (bits["layers.0.qkv"], bits["layers.1.qkv"], bits["head"]) == (8, 4, 2)
