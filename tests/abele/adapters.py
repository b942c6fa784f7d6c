"""PEFT's adapters on small models, and data to train on."""

import json

import peft
import torch

from abele._progress import silent
from abele.loading import open_quantised
from abele.weights import saved
from abele.weights.matrix import Layout, arrays_in
from tests.abele.small_models import make_model

TEXT = "".join(f"The {a} sat on the {b}. " for a in ("cat", "dog", "hen") for b in ("mat", "log", "pen")) * 3


def with_quantised_weights(model, folder):
    """`model`, which was saved in `folder`, with the weights that Abele quantises it to."""
    quantised, parameters = open_quantised(str(folder), silent), dict(model.named_parameters())
    for spec in quantised.architecture.weights.values():
        pieces = next(form for form in (spec.pieces, *spec.alternatives) if form[0].name in parameters)
        parts = torch.tensor(quantised.weights.floats(spec)).split([piece.rows for piece in pieces])
        for piece, rows in zip(pieces, parts, strict=True):
            parameters[piece.name].data = (
                rows.T if spec.transposed else rows.reshape(piece.shape)
            ).contiguous()
    return model


def quantised_model(folder, *arguments, **settings):
    """`make_model`, with the weights that Abele quantises it to."""
    return with_quantised_weights(make_model(folder, *arguments, **settings), folder)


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


def save_in(folder, checkpoint, bands_of):
    """Save a float checkpoint as a quantised model, whose matrices `bands_of(spec, floats)` gives."""
    weights, layouts, arrays = checkpoint.architecture.weights, {}, {}
    for name, spec in weights.items():
        floats = checkpoint.weights.floats(spec)
        if spec.is_matrix:
            bands = bands_of(spec, floats)
            layouts[name] = Layout.of(bands)
            arrays |= {f"{name}.{part}": array for part, array in arrays_in(bands).items()}
        else:
            arrays[name] = floats
    saved.save(folder, weights, layouts, arrays.items(), checkpoint.files, {"source": checkpoint.name})
