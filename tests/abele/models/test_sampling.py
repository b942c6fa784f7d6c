import numpy as np
import pytest

from abele import AbeleError
from abele.models.sampling import Sampler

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


def test_nan_logits_are_an_error():
    with pytest.raises(AbeleError, match="NaN"):
        Sampler(0, 1, None)(np.float32([1, np.nan, 2]))
