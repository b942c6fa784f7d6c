"""Whole models beside llama.cpp."""

import itertools
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import abele
from abele.checkpoints.hub import download
from abele.text.tokenizer import Message, Tokenizer
from benchmarks.measure import Result, in_turns

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
STEPS = 64
# What is measured, by the length of the prompt, and its target.
WORK = {
    128: ("decoding at 128 tokens", 1.25),
    1024: ("decoding at 1,024 tokens", 1.25),
    512: ("512-token prompt", 1),
}

_turns = itertools.count()


def _conversation(tokenizer: Tokenizer, length: int) -> list[Message]:
    """`length` tokens that ask for a long reply. They start differently each time, so that none is cached."""
    opening = f"{next(_turns) % 10} is a number."

    def padded(words: int) -> list[Message]:
        request = "Write a long story about a lighthouse keeper."
        return [
            {"role": "system", "content": opening + " word" * words},
            {"role": "user", "content": request},
        ]

    return padded(length - len(tokenizer.encode_chat(padded(0))))


def _abele_speed(model: abele.Model, tokenizer: Tokenizer, length: int, decodes: bool) -> float:
    reply = model.generate(
        _conversation(tokenizer, length), max_tokens=STEPS if decodes else 1, temperature=0
    )
    return reply.tokens_per_second if decodes else reply.prompt_tokens_per_second


def _compare(size: str, scratch: Path, rounds: int) -> Iterator[Result]:
    from benchmarks.inference.llama_cpp_peer import LlamaCpp, write_q4_0

    folder, path = download(MODELS[size]), scratch / f"{size}.gguf"
    write_q4_0(folder, path)
    model, tokenizer = abele.load(MODELS[size], int8_activations=True), Tokenizer.from_folder(folder)
    ours, theirs = model._network.weight_bytes / 1e6, path.stat().st_size / 1e6
    yield Result(f"{size}, size", f"{ours:.1f} MB", f"Q4_0: {theirs:.1f} MB", theirs / ours, 1 / 1.05)

    peers = {"llama.cpp": LlamaCpp(path, False), "llama.cpp, flash attention": LlamaCpp(path, True)}
    answer = peers["llama.cpp"].next_token(tokenizer.encode("The capital of France is the city of"))
    assert tokenizer.decode([answer]) == " Paris", "The file for llama.cpp holds another model."

    def peer_speed(peer: LlamaCpp, length: int, decodes: bool) -> float:
        return peer.speeds(tokenizer.encode_chat(_conversation(tokenizer, length)), STEPS * decodes)[decodes]

    for length, (work, target) in WORK.items():
        decodes = work.startswith("decoding")
        contenders = {name: partial(peer_speed, peer, length, decodes) for name, peer in peers.items()}
        speeds = in_turns(
            {"Abele": partial(_abele_speed, model, tokenizer, length, decodes), **contenders}, rounds
        )
        best = max(peers, key=speeds.__getitem__)
        ours, theirs = speeds["Abele"], speeds[best]
        yield Result(
            f"{size}, {work}", f"{ours:.0f} tokens/s", f"{best}: {theirs:.0f}", ours / theirs, target
        )


def results(rounds: int) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        for size in MODELS:
            yield from _compare(size, Path(scratch), rounds)
