"""An unchanged transformers model gives the host's results on the device."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import torch_npu  # noqa: F401


@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.bfloat16), ("granitemoe", torch.float32)])
def test_it_generates_and_trains_as_on_the_host(family, dtype):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    config = AutoConfig.for_model(family, num_attention_heads=2, num_key_value_heads=1, **sizes)
    host, tokens = AutoModelForCausalLM.from_config(config, dtype=dtype), torch.randint(3, 32, (2, 5))
    padding, results = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]]), []
    for model in (copy.deepcopy(host).to("npu"), host):
        inputs = {"input_ids": tokens.to(model.device), "attention_mask": padding.to(model.device)}
        generated = model.eval().generate(**inputs, max_new_tokens=4, do_sample=False)
        model.train().gradient_checkpointing_enable()
        loss = model(**inputs, labels=inputs["input_ids"]).loss
        loss.backward()
        torch.optim.AdamW(model.parameters()).step()
        results.append((generated.cpu(), loss.cpu(), model.cpu().state_dict()))
    torch.testing.assert_close(*results)
