"""`abele generate` with its default weights and no speculation, beside llama.cpp's `llama-bench` on Q4_0."""

import json
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import abele
from benchmarks.inference.stacks import plain_read
from benchmarks.measure import THREADS, Result, in_turns, timer

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
STEPS = 64
PROMPT, DECODING = "prompt_tokens_per_second", "tokens_per_second"
# Times llama.cpp's speed, by the work, the length of the prompt and the model.
TARGETS = {
    (DECODING, 128): {"135M": 1.25, "360M": 1.6, "1.7B": 1.6},
    (DECODING, 4096): {"360M": 2.75, "1.7B": 2.25},
    (PROMPT, 512): {"135M": 1.0, "360M": 2.75, "1.7B": 2.75},
    (PROMPT, 4096): {"360M": 2.75, "1.7B": 2.75},
}
# llama-bench warms up with the whole prompt, which a long one does not need.
_LONGEST_WARMED = 512


def prompt_of(model: abele.Model, length: int) -> str:
    """With the chat template's, it has `length` tokens."""
    request = "Write a long story about a lighthouse keeper."
    used = len(model.tokenizer.encode_chat([{"role": "user", "content": request}]))
    return request + " word" * (length - used)


def abele_reply(model: str, prompt: str) -> dict[str, float]:
    command = [sys.executable, "-m", "abele", "generate", "--model", model, "--json"]
    command += ["--no-speculate", "--ignore-eos", "--max-tokens", str(STEPS)]
    return json.loads(subprocess.run(command, input=prompt.encode(), capture_output=True, check=True).stdout)


def llama_cpp_speed(path: Path, work: str, length: int) -> float:
    """The better of its two kinds of attention."""
    sizes = f"-p 0 -n {STEPS} -d {length}" if work == DECODING else f"-p {length} -n 0"
    options = f"{sizes} -t {THREADS} -fa 0,1 -r 1 -o json {'--no-warmup' * (length > _LONGEST_WARMED)}"
    printed = subprocess.run(["llama-bench", "-m", path, *options.split()], capture_output=True, check=True)
    return max(test["avg_ts"] for test in json.loads(printed.stdout))


def _compare(size: str, lengths: Iterable[int], path: Path, rounds: int) -> Iterator[Result]:
    model = abele.load(MODELS[size])
    weights, peer = model._network.weight_bytes, path.stat().st_size
    yield Result(
        f"{size}, size", f"{weights / 1e6:.1f} MB", f"Q4_0: {peer / 1e6:.1f} MB", peer / weights, 1 / 1.05
    )
    abele_reply(MODELS[size], "This compiles its programs.")

    for length in lengths:
        works = [work for work in (DECODING, PROMPT) if (work, length) in TARGETS] or [DECODING, PROMPT]
        readings = defaultdict(list)
        for _ in range(rounds):
            reply = abele_reply(MODELS[size], prompt_of(model, length))
            for work in works:
                readings[work].append((reply[work], llama_cpp_speed(path, work, length)))
        for work in works:
            ours, theirs = map(statistics.median, zip(*readings[work], strict=True))
            name = (
                f"{size}, decoding at {length:,} tokens"
                if work == DECODING
                else f"{size}, {length:,}-token prompt"
            )
            target, speed = TARGETS.get((work, length), {}).get(size), f"{ours:.1f} tokens/s"
            yield Result(name, speed, f"llama.cpp: {theirs:.1f}", ours / theirs, target)
            if (size, work, length) == ("1.7B", DECODING, 128):
                reads = 1 / in_turns({"read": timer(plain_read(weights))}, rounds)["read"]
                yield Result(
                    f"{name}, against the limit", speed, f"plain read: {reads:.1f}", ours / reads, 0.9
                )


def results(sizes: Iterable[str], lengths: Iterable[int], gguf: Path, rounds: int) -> Iterator[Result]:
    for size in sizes:
        yield from _compare(size, lengths, gguf / f"SmolLM2-{size}-Instruct-Q4_0.gguf", rounds)
