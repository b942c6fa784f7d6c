"""The bytes that a model's matrices may take."""

import math
import re

from abele._numbers import integer, real
from abele.checkpoints.checkpoint import Checkpoint
from abele.errors import AbeleError
from abele.quantization.allocation import GGUF_BLOCK, Ladders, least_bytes
from abele.weights.spec import Kind

# More than the manifest and the header of the weights' file take, in all and for each weight.
_HEADER_BYTES, _ENTRY_BYTES = 4096, 640
# What a GGUF file spends on its tokenizer, at least.
_GGUF_TOKEN_BYTES = 22
# The share of its weights' bytes that a model gives up, at most, to make room for a larger tokenizer.
_MOST_GIVEN_UP = 0.02
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def usual_budget(model: Checkpoint) -> int:
    """What makes a folder no larger than llama.cpp's Q4_0 file, which gives the output head more bits."""
    architecture, total = model.architecture, 0.0
    for spec in architecture.weights.values():
        if spec.name == architecture.head_role:
            total += spec.size * (8.5 if spec.shape[1] % GGUF_BLOCK else 6.5625) / 8
        elif spec.is_matrix:
            total += spec.size * (32 if spec.kind is Kind.ROUTER else 4.5) / 8
    excess = max(0, _other_bytes(model) - _GGUF_TOKEN_BYTES * architecture.vocabulary)
    return int(total - min(excess, _MOST_GIVEN_UP * total))


def ordered_budget(model: Checkpoint, choices: Ladders, bits: float | None, size: int | str | None) -> int:
    """What gives at most so many `bits` a weight, or else a folder of at most that `size`."""
    architecture = model.architecture
    vectors = sum(4 * spec.size for spec in architecture.weights.values() if not spec.is_matrix)
    least, others = least_bytes(choices) + vectors, _other_bytes(model)
    if size is None:
        wanted = real(bits, "bits")
        if not 0 < wanted <= 32:
            raise AbeleError(f"bits must be above 0 and at most 32, not {wanted:g}.")
        total, asked = int(wanted * architecture.weight_count / 8), f"{wanted:g} bits a weight"
    elif bits is None:
        total, asked = _in_bytes(size) - others, f"a size of {_in_bytes(size):,} bytes"
    else:
        raise AbeleError("Give either bits or a size, not both.")
    if total < least:
        raise AbeleError(
            f"{model.name} does not fit in {asked}. It needs at least "
            f"{math.ceil(800 * least / architecture.weight_count) / 100:g} bits a weight, "
            f"or {math.ceil((least + others) / 1e4) / 100:g}MB."
        )
    return total - vectors


def _other_bytes(model: Checkpoint) -> int:
    """Those of a folder that are not weights."""
    copies = sum(map(len, model.files.values()))
    return copies + _HEADER_BYTES + _ENTRY_BYTES * len(model.architecture.weights)


def _in_bytes(size: int | str) -> int:
    if not isinstance(size, str):
        return integer(size, "size")
    if not (found := _SIZE.fullmatch(size)):
        raise AbeleError(f"A size is a number of bytes, or like 200MB, 1.5GB or 2GiB, not {size!r}.")
    number, prefix, is_binary = found.groups()
    return int(float(number) * (1024 if is_binary else 1000) ** " kmgt".index((prefix or " ").lower()))
