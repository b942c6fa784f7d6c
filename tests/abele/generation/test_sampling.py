import jax
import numpy as np
import pytest

from abele import AbeleError
from abele.generation.sampling import Sampler, draw_on_device

TOKENS = [0, 255, 256, 699]


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.1, 0.4, 0.2, 0.3]),
        (0.5, 1, np.array([1, 16, 4, 9]) / 30),
        (1, 0.65, [0, 4 / 7, 0, 3 / 7]),
        (1, 0.01, [0, 1, 0, 0]),
        (1e-30, 1, [0, 1, 0, 0]),
        (0, 1, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_they_should_be(temperature, top_p, expected):
    logits = np.full(700, -np.inf, np.float32)
    logits[TOKENS] = 100 + np.log([0.1, 0.4, 0.2, 0.3])
    sample = Sampler(temperature, top_p, seed=0)
    counts = np.bincount([sample(logits) for _ in range(4000)], minlength=700)
    assert counts[TOKENS].sum() == 4000
    np.testing.assert_allclose(counts[TOKENS] / 4000, expected, rtol=0.12)


@pytest.mark.parametrize(
    ("temperature", "uniforms", "expected"),
    [
        # The blocks of 256 tokens weigh 0.5, 0.2 and 0.3, and the first has a fifth of that on token 0.
        (1, [0, 0], 0),
        (1, [0.49, 0.19], 0),
        (1, [0.49, 0.21], 255),
        (1, [0.51, 0.99], 256),
        (1, [0.71, 0], 699),
        (1, [1, 1], 699),
        (0.5, [0.56, 0.06], 255),
        (1e-30, [0.9, 0.9], 255),
        (0, [0, 0], 255),
    ],
)
def test_the_device_draws_a_block_and_then_a_token(temperature, uniforms, expected):
    logits = np.full(700, -np.inf, np.float32)
    logits[TOKENS] = 100 + np.log([0.1, 0.4, 0.2, 0.3])
    assert jax.jit(draw_on_device)(logits, np.float32(temperature), np.float32(uniforms)) == (expected, True)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 30_001, 49_151])
def test_the_device_draws_nothing_from_logits_that_are_not_finite(value, place):
    logits = np.zeros(49_152, np.float32)
    logits[place] = value
    assert not jax.jit(draw_on_device)(logits, np.float32(1), np.zeros(2, np.float32))[1]


def test_nan_logits_are_an_error():
    with pytest.raises(AbeleError, match="NaN"):
        Sampler(0, 1, None)(np.float32([1, np.nan, 2]))
