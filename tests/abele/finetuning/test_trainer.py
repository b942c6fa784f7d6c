"""Training steps against PyTorch and PEFT."""

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch

from abele._progress import silent
from abele.finetuning.data import Windows
from abele.finetuning.frozen import Frozen
from abele.finetuning.trainer import State, Trainer, mean_loss
from abele.models.adapter import WEIGHTS, adapter_files
from abele.models.loading import open_quantised
from tests.abele.adapters import with_rounded_weights
from tests.abele.small_models import make_model

LEARNING_RATE = 1e-3
# The vocabularies of over a thousand take several blocks of the head, of which the last overlaps.
CASES = {
    "llama-tied": ({"tie_word_embeddings": True, "vocab_size": 2051}, {"context": 150}),
    "qwen2-replicas": ({"kind": "qwen2"}, {"context": 12, "replicas": 2}),
    "gpt2-low-memory": ({"kind": "gpt2", "vocab_size": 1100}, {"context": 12, "low_memory": True}),
}


def by_peft_name(model, stacks):
    files = adapter_files(model.architecture, model.low_ranks, stacks, "")
    return safetensors.numpy.load(files[WEIGHTS])


def torch_loss(reference, batch):
    tokens = torch.from_numpy(batch.tokens).long()
    return reference(tokens, labels=tokens.where(torch.from_numpy(batch.counted), -100)).loss


@pytest.mark.parametrize(("size", "settings"), CASES.values(), ids=CASES)
def test_losses_gradients_and_steps_match(tmp_path, size, settings):
    base = with_rounded_weights(make_model(tmp_path / "model", **size))
    model = Frozen.of(open_quantised(str(tmp_path / "model"), silent)[0], rank=4, alpha=6)
    generator, state = np.random.default_rng(0), State.initial(model, seed=0)
    for stack in state.adapter.values():
        stack[...] = generator.normal(0, 0.05, stack.shape)
    for name, content in adapter_files(model.architecture, model.low_ranks, state.adapter, "").items():
        (tmp_path / name).write_bytes(content)
    reference = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True).eval()
    trained = {n.replace(".default", ""): p for n, p in reference.named_parameters() if p.requires_grad}
    optimizer = torch.optim.Adam(trained.values(), LEARNING_RATE)

    trainer = Trainer(model, state, batch_size=4, learning_rate=LEARNING_RATE, **settings)
    shape = (4, settings["context"])
    for _ in range(3):
        tokens = generator.integers(0, model.architecture.vocabulary, shape, np.int32)
        batch = Windows(tokens, generator.random(shape) < [[0.3], [0.5], [0.8], [1]])
        optimizer.zero_grad()
        loss = torch_loss(reference, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()
        assert trainer.step(batch) == pytest.approx(loss.item(), abs=1e-4)

    state = trainer.state()
    factors, moments = by_peft_name(model, state.adapter), by_peft_name(model, state.first_order)
    assert factors.keys() == trained.keys()
    for name, parameter in trained.items():
        # Adam's first moment is a weighted sum of the gradients.
        np.testing.assert_allclose(moments[name], optimizer.state[parameter]["exp_avg"], rtol=1e-3, atol=2e-6)
        np.testing.assert_allclose(factors[name], parameter.detach(), atol=LEARNING_RATE / 10)
    assert mean_loss(model, state.adapter, batch) == pytest.approx(
        torch_loss(reference, batch).item(), abs=1e-4
    )
