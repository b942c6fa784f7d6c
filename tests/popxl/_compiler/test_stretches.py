"""The repeats of a long graph are traced once, and give the values that its ops would one by one."""

import numpy as np
import pytest
import torch

from popxl import ops
from popxl._compiler import stretches
from popxl._compiler.scope import Scope
from tests.harness import evaluate, gradients

X, W = np.random.default_rng(0).uniform(0.3, 0.6, (2, 3, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def short_graphs_count_as_long(monkeypatch):
    monkeypatch.setattr(stretches, "_LEAST_GRAPH_OPS", 0)
    monkeypatch.setattr(stretches, "_LEAST_STRETCH_OPS", 4)


def recurrent(x, w, library=ops, steps=12):
    for step in range(steps):
        x = library.tanh(x @ w.T + step / 8) - x * w
    return x


def test_tracing_does_not_grow_with_the_repeats(monkeypatch):
    traced, run_op = [], Scope._run_op
    monkeypatch.setattr(Scope, "_run_op", lambda *arguments: traced.append(1) or run_op(*arguments))
    found = evaluate(lambda x, w: recurrent(x, w, steps=40), X, W)
    np.testing.assert_allclose(found, recurrent(X, W, np, 40), rtol=1e-5)
    assert len(traced) < 25


def test_gradients_match_torch():
    x, w = (torch.tensor(a, requires_grad=True) for a in (X, W))
    expected = torch.autograd.grad(recurrent(x, w, torch), (x, w), torch.tensor(X))
    np.testing.assert_allclose(gradients(recurrent, [X, W], [X]), np.stack(expected), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_one_line_may_differ_in_attributes_operands_and_later_uses(seed):
    choices = np.random.default_rng(seed).random((30, 4)) < 0.15

    def program(x, w, library=ops):
        kept = []
        for axis, swaps, keeps, updates in choices:
            inner = library.sin(x - library.sum(x, int(axis)) / 3)
            left, right = (inner, w) if swaps else (w, inner)
            x = library.tanh(left - right)
            kept += [inner] if keeps else []
            if updates:
                w += library.sin(x) / 8
        return sum(kept, x)

    np.testing.assert_allclose(evaluate(program, X, W), program(X, W.copy(), np), atol=1e-4)


def test_a_graph_with_one_call_and_many_saved_values_is_traced_in_its_caller(monkeypatch):
    monkeypatch.setattr("popxl._compiler.scope._MOST_WORTH_PASSING", 10)
    monkeypatch.delattr(Scope, "_as_function")
    test_gradients_match_torch()
