"""Generation over several replicas, against transformers and PEFT."""

import numpy as np
import pytest

import abele
from abele.models.tensor_parallel import Cut, share_of
from abele.weights.formats import Int4
from popxl import ops
from tests.abele.adapters import with_random_adapter, with_rounded_weights
from tests.abele.models.test_architectures import TOKENS
from tests.abele.small_models import logits_of, make_model
from tests.harness import evaluate

# As in SmolLM2, two replicas divide neither the heads, the key heads nor the groups of the perceptron.
NINE_HEADS = {
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "hidden_size": 576,
    "intermediate_size": 192,
    "num_hidden_layers": 1,
}


def test_a_cut_never_falls_inside_a_group():
    stored_as = Int4(4)
    row = np.repeat(np.float32([[1, 2, 3]]), 4, axis=1)
    cut = Cut(1, (12,), (share_of(12, 1, stored_as.group_size, replicas=2),))

    def product(x, *parts):
        return ops.collectives.replicated_all_reduce(x @ stored_as.decode(parts, (1, 8)).T)

    arrays = [cut.parts(array, 2) for array in (np.ones((1, 12), np.float32), *stored_as.encode(row))]
    assert evaluate(product, *arrays, replicas=2).ravel().tolist() == [24, 24]


@pytest.mark.parametrize(
    ("settings", "replicas"),
    [({"attention_bias": True, "mlp_bias": True}, 4), ({"kind": "gpt2", "tie_word_embeddings": False}, 3)],
    ids=["llama", "gpt2"],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_float_logits_with_an_adapter(tmp_path, settings, replicas):
    reference = with_random_adapter(make_model(tmp_path / "model", **settings), target_modules="all-linear")
    reference.save_pretrained(tmp_path / "adapter")
    model = abele.load(tmp_path / "model", adapter=tmp_path / "adapter", quantize=False, replicas=replicas)
    np.testing.assert_allclose(model.logits(TOKENS, cache=True), logits_of(reference, TOKENS), atol=2e-4)


@pytest.mark.parametrize("settings", [NINE_HEADS, {}], ids=["nine-heads", "heads-narrower-than-a-group"])
def test_quantised_logits(tmp_path, settings):
    expected = logits_of(with_rounded_weights(make_model(tmp_path, **settings)), TOKENS)
    found = abele.load(tmp_path, replicas=2).logits(TOKENS, cache=True)
    # The cache is float16.
    np.testing.assert_allclose(found, expected, atol=0.02 * expected.std())


@pytest.mark.parametrize("replicas", [0, 257])
def test_an_impossible_number_of_replicas(replicas):
    with pytest.raises(abele.AbeleError, match=f"from 1 to 256, not {replicas}"):
        abele.load("no-such-model", replicas=replicas)
