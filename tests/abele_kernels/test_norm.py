"""RMSNorm."""

import jax
import numpy as np
import torch

from abele_kernels import rms_norm

X, WEIGHTS = (
    np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((2, 16, 3, 75), (2, 75))
)


def test_value_and_gradient_match_torch(kernel):
    x = torch.tensor(X, requires_grad=True)
    expected = torch.stack(
        [torch.rms_norm(a, (75,), torch.tensor(w), 0.1) for a, w in zip(x, WEIGHTS, strict=True)]
    )
    expected.sum().backward()

    def normalise(x):
        return jax.vmap(lambda a, w: rms_norm(a, w, 0.1))(x, WEIGHTS)

    np.testing.assert_allclose(jax.jit(normalise)(X), expected.detach(), atol=1e-5)
    np.testing.assert_allclose(jax.jit(jax.grad(lambda x: normalise(x).sum()))(X), x.grad, atol=1e-5)


def test_a_row_is_the_same_alone(native_kernel):
    np.testing.assert_array_equal(
        rms_norm(X, WEIGHTS[0], 1e-5)[1, 5, 2], rms_norm(X[1, 5, 2], WEIGHTS[0], 1e-5)
    )
