"""What the emulated device adds to an unchanged transformers model, as a ratio to the host.

The models have the sizes of real ones and random float32 weights. Times are CPU time on one thread.
"""

import argparse
import copy
import time
import timeit
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import torch_npu  # noqa: F401

VOCABULARY, PROMPT, NEW_TOKENS = 49152, 64, 6
# The depth, width, MLP width, heads and key heads.
MODELS = {
    "SmolLM2 135M": (30, 576, 1536, 9, 3),
    "SmolLM2 360M": (32, 960, 2560, 15, 5),
}


def build(depth: int, width: int, hidden: int, heads: int, key_heads: int) -> Any:
    config = AutoConfig.for_model(
        "llama",
        vocab_size=VOCABULARY,
        num_hidden_layers=depth,
        hidden_size=width,
        intermediate_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        tie_word_embeddings=True,
    )
    return AutoModelForCausalLM.from_config(config)


@torch.no_grad()
def read_prompt(model: Any, tokens: torch.Tensor) -> None:
    model(tokens)


def decode(model: Any, tokens: torch.Tensor) -> None:
    model.generate(tokens[:, :1], min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, pad_token_id=0)


def train(model: Any, tokens: torch.Tensor) -> None:
    model(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(model.parameters()).step()
    model.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    seconds = partial(timeit.timeit, number=1, timer=time.process_time)

    print(f"| Model | Prompt of {PROMPT} tokens | Decoding | Training step |\n|---|---|---|---|")
    for name in options.models:
        host = build(*MODELS[name])
        device, tokens = copy.deepcopy(host).to("npu"), torch.randint(host.config.vocab_size, (1, PROMPT))
        ratios = []
        for work in (read_prompt, decode, train):
            runs = (partial(work, device, tokens.npu()), partial(work, host, tokens))
            pairs = [[seconds(run) for run in runs] for _ in range(options.repeats)]
            ours, peer = map(min, zip(*pairs, strict=True))
            ratios.append(f"{ours / peer:.2f}")
        print(f"| {name} | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
