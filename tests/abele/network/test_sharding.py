"""Generation over several replicas, against transformers and PEFT."""

import numpy as np
import pytest

import abele
from abele._progress import silent
from abele.checkpoints.opening import open_checkpoint
from abele.network.sharding import Sharding
from abele.weights.formats import Q4_0, Q4_1, Q8_0, Int4
from abele.weights.matrix import Band, Layout
from abele.weights.spec import Kind, Piece, Split, Units, WeightSpec
from popxl import ops
from tests.abele.adapters import quantised_model, save_in, with_quantised_weights, with_random_adapter
from tests.abele.small_models import TOKENS, logits_of, make_model
from tests.harness import evaluate

# As in SmolLM2, two replicas divide neither the heads, the key heads nor the groups of the MLP.
NINE_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 144, "intermediate_size": 96}


class OneMatrix:
    def __init__(self, band):
        self.layout, self.bands = lambda spec: Layout.of([band]), lambda spec: [band]


def test_a_cut_never_falls_inside_a_group():
    split = Split(1, Units("channels", 12), (12,))
    spec = WeightSpec("down", Kind.PROJECTION, (Piece("down", (1, 12)),), split=split)
    band = Band.encode(Int4(4), np.repeat(np.float32([[1, 2, 3]]), 4, axis=1))
    sharding = Sharding({"down": spec}, OneMatrix(band), replicas=2)

    def product(x, *parts):
        return ops.collectives.replicated_all_reduce(x @ Int4(4).decode(parts, x.shape).T)

    arrays = sharding.cut(np.ones((1, 12), np.float32), split), *sharding.arrays(spec).values()
    assert evaluate(product, *arrays, replicas=2).ravel().tolist() == [24, 24]


@pytest.mark.parametrize(
    ("settings", "replicas"),
    [
        ({"kind": "olmo2", "attention_bias": True}, 4),
        ({"kind": "bloom", "tie_word_embeddings": False}, 3),
        pytest.param({"kind": "gpt2"}, 3, marks=pytest.mark.manual),
        pytest.param({"kind": "phi3"}, 2, marks=pytest.mark.manual),
    ],
    ids=["olmo2", "bloom", "gpt2", "phi3"],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_float_logits_with_an_adapter(tmp_path, settings, replicas):
    reference = with_random_adapter(make_model(tmp_path / "model", **settings), target_modules="all-linear")
    reference.save_pretrained(tmp_path / "adapter")
    model = abele.load(tmp_path / "model", adapter=tmp_path / "adapter", quantize=False, replicas=replicas)
    np.testing.assert_allclose(model.logits(TOKENS, cache=True), logits_of(reference, TOKENS), atol=2e-4)


def test_a_format_for_each_tensor(tmp_path):
    def bands_of(spec, matrix):
        pieces = np.split(matrix, np.cumsum([piece.rows for piece in spec.pieces])[:-1])
        return list(map(Band.encode, (Q4_1, Q4_0, Q8_0)[spec.layer or 0 :] * 2, pieces))

    reference = make_model(tmp_path / "float", **NINE_HEADS)
    save_in(tmp_path / "mixed", open_checkpoint(str(tmp_path / "float"), silent), bands_of)
    expected = logits_of(with_quantised_weights(reference, tmp_path / "mixed"), TOKENS)
    found = abele.load(tmp_path / "mixed", replicas=2).logits(TOKENS, cache=True)
    # The cache has 16 bits.
    np.testing.assert_allclose(found, expected, atol=0.02 * expected.std())


def test_quantised_experts(tmp_path):
    expected = logits_of(quantised_model(tmp_path, "granitemoe", num_local_experts=3), TOKENS)
    found = abele.load(tmp_path, replicas=3).logits(TOKENS, cache=True)
    np.testing.assert_allclose(found, expected, atol=0.02 * expected.std())


@pytest.mark.parametrize("replicas", [0, 257])
def test_an_impossible_number_of_replicas(replicas):
    with pytest.raises(abele.AbeleError, match=f"from 1 to 256, not {replicas}"):
        abele.load("no-such-model", replicas=replicas)
