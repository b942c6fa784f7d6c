"""`Model.evaluate`."""

import pytest
import torch

import abele
from tests.abele.adapters import with_quantised_weights
from tests.abele.small_models import make_model, make_tokenizer

TEXT = "The tide turned, and every boat swung round on its chain while gulls rose over the grey water. " * 2


@torch.no_grad()
def test_perplexity_and_divergence_are_those_of_transformers_on_whole_windows(tmp_path):
    reference = make_model(tmp_path)
    windows = torch.tensor(make_tokenizer().encode(TEXT)[:150]).reshape(3, 50)
    model = abele.load(tmp_path, quantize=False)
    for most, used in ((2, 2), (9, 3), (None, 3)):
        result = model.evaluate(TEXT, context=50, windows=most)
        expected = reference(windows[:used], labels=windows[:used]).loss.exp().item()
        assert (result.windows, result.bits_per_weight, result.kl_divergence) == (used, 32, None)
        assert result.perplexity == pytest.approx(expected, rel=1e-5)

    compared = abele.load(tmp_path).evaluate(TEXT, context=50, reference=model)
    theirs = reference(windows).logits[:, :-1].log_softmax(-1)
    ours = with_quantised_weights(reference, tmp_path)(windows).logits[:, :-1].log_softmax(-1)
    divergences = torch.nn.functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)
    assert compared.unquantised == result
    assert compared.kl_divergence == pytest.approx(divergences.mean().item(), rel=1e-3)
    assert compared.kl_divergence_p99 == pytest.approx(divergences.quantile(0.99).item(), rel=1e-3)
    agreement = (ours.argmax(-1) == theirs.argmax(-1)).float().mean().item()
    assert compared.top_token_agreement == pytest.approx(agreement)


def test_a_reference_must_have_the_same_tokens(folder, tmp_path):
    make_model(tmp_path / "other", vocab_size=300)
    model, other = (abele.load(path, quantize=False) for path in (folder, tmp_path / "other"))
    with pytest.raises(abele.AbeleError, match="258 tokens cannot be compared with one of 300"):
        model.evaluate(TEXT, context=50, reference=other)
