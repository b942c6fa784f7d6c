"""Training steps against PyTorch and PEFT."""

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch

from abele._progress import silent
from abele.adapters.peft_files import WEIGHTS, adapter_files
from abele.finetuning import head
from abele.finetuning.data import Windows
from abele.finetuning.trainable import Trainable
from abele.finetuning.trainer import MeanLoss, State, Trainer
from abele.loading import open_quantised
from abele.network.network import Network
from tests.abele.adapters import quantised_model
from tests.abele.small_models import GEMMA_CAPS

LEARNING_RATE = 1e-3
# A window and a soft cap, experts, and ALiBi each have a gradient of their own.
CASES = {
    "gemma2": ({"kind": "gemma2", "head_dim": 16, "sliding_window": 50, **GEMMA_CAPS}, {"context": 150}),
    "granitemoe-replicas": ({"kind": "granitemoe", "num_local_experts": 4}, {"context": 12, "replicas": 2}),
    "bloom-low-memory": ({"kind": "bloom"}, {"context": 12, "low_memory": True}),
}


def by_peft_name(checkpoint, model, stacks):
    files = adapter_files(checkpoint, model.adapter(stacks))
    return safetensors.numpy.load(files[WEIGHTS])


def torch_loss(reference, batch):
    tokens = torch.from_numpy(batch.tokens).long()
    return reference(tokens, labels=tokens.where(torch.from_numpy(batch.counted), -100)).loss


@pytest.mark.parametrize(("size", "settings"), CASES.values(), ids=CASES)
def test_losses_gradients_and_steps_match(tmp_path, monkeypatch, size, settings):
    base = quantised_model(tmp_path / "model", **size)
    # The head then takes 150 tokens in four chunks, with padding.
    monkeypatch.setattr(head, "_LOGITS_AT_ONCE", 258 * 40)
    checkpoint = open_quantised(str(tmp_path / "model"), silent)
    model = Trainable.of(Network(checkpoint.architecture, checkpoint.weights), rank=4, alpha=6)
    generator, state = np.random.default_rng(0), State.initial(model, seed=0)
    for stack in state.adapter.values():
        stack[...] = generator.normal(0, 0.05, stack.shape)
    for name, content in adapter_files(checkpoint, model.adapter(state.adapter)).items():
        (tmp_path / name).write_bytes(content)
    reference = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True).eval()
    trained = {n.replace(".default", ""): p for n, p in reference.named_parameters() if p.requires_grad}
    optimizer = torch.optim.Adam(trained.values(), LEARNING_RATE)

    trainer = Trainer(model, state, batch_size=4, learning_rate=LEARNING_RATE, **settings)
    shape = (4, settings["context"])
    for _ in range(3):
        tokens = generator.integers(0, checkpoint.architecture.vocabulary, shape, np.int32)
        batch = Windows(tokens, generator.random(shape) < [[0.3], [0.5], [0.8], [1]])
        optimizer.zero_grad()
        loss = torch_loss(reference, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()
        assert trainer.step(batch) == pytest.approx(loss.item(), abs=1e-4)

    state = trainer.state()
    factors, moments = (
        by_peft_name(checkpoint, model, state.adapter),
        by_peft_name(checkpoint, model, state.first_order),
    )
    assert factors.keys() == trained.keys()
    for name, parameter in trained.items():
        # Adam's first moment is a weighted sum of the gradients.
        np.testing.assert_allclose(moments[name], optimizer.state[parameter]["exp_avg"], rtol=1e-3, atol=2e-6)
        np.testing.assert_allclose(factors[name], parameter.detach(), atol=LEARNING_RATE / 5)
    assert MeanLoss(model, settings["context"])(state.adapter, batch) == pytest.approx(
        torch_loss(reference, batch).item(), abs=1e-4
    )
