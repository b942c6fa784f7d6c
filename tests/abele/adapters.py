"""PEFT's adapters on small models, and data to train on."""

import json

import peft
import torch

from tests.abele.models.test_architectures import rounded

TEXT = "".join(f"The {a} sat on the {b}. " for a in ("cat", "dog", "hen") for b in ("mat", "log", "pen")) * 3


def with_rounded_weights(model):
    """`model` with the weights that Abele quantises it to."""
    for name, weight in model.named_parameters():
        if weight.ndim < 2:
            continue
        if ".h." in name:
            weight.data = rounded(weight.data.T, 4, 64).T.contiguous()
        else:
            weight.data = rounded(weight.data, *((4, 64) if "layers" in name else (8, 32)))
    return model


def with_random_adapter(model, **settings):
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4} | settings))
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data = torch.normal(0, 0.1, parameter.shape)
    return adapted.eval()


def chat(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[index % 2], "content": content} for index, content in enumerate(contents)]


def json_lines(chats):
    return "".join(json.dumps({"messages": messages}, ensure_ascii=False) + "\n" for messages in chats)
