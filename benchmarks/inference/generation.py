"""`abele generate` with its default weights and no speculation, beside llama.cpp on Q4_0."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import abele
from abele.generation.page_format import PageFormat
from abele.generation.pages import pages_for
from benchmarks.inference.random_model import write_random_7b
from benchmarks.inference.stacks import plain_read
from benchmarks.measure import THREADS, Result, in_turns, peak_bytes, timer

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
RANDOM = "7B"
STEPS = 64
PROMPT, DECODING = "prompt_tokens_per_second", "tokens_per_second"
# Times llama.cpp's speed, by the work, the length of the prompt and the model.
TARGETS = {
    (DECODING, 128): {"135M": 1.25, "360M": 1.6, "1.7B": 1.6, RANDOM: 1.6},
    (DECODING, 4096): {"360M": 2.75, "1.7B": 2.25, RANDOM: 2.25},
    (PROMPT, 512): {"135M": 1.0, "360M": 2.75, "1.7B": 2.75, RANDOM: 2.75},
    (PROMPT, 4096): {"360M": 2.75, "1.7B": 2.75, RANDOM: 2.75},
}


def prompt_of(model: abele.Model, length: int) -> str:
    """With the chat template's, it has `length` tokens."""
    request = "Write a long story about a lighthouse keeper."
    used = len(model.tokenizer.encode_chat([{"role": "user", "content": request}]))
    return request + " word" * (length - used)


def _command(model: str, prompt: str, steps: int = STEPS) -> list[str]:
    options = "--json", "--no-speculate", "--ignore-eos", "--max-tokens", str(steps)
    return [sys.executable, "-m", "abele", "generate", prompt, "--model", model, *options]


def abele_reply(model: str, prompt: str) -> dict[str, float]:
    command = _command(model, prompt)
    return json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL))


def llama_cpp_speeds(path: Path, length: int) -> dict[str, float]:
    """Of a prompt and of decoding after it, each with the better of the two kinds of attention."""
    options = f"-npp {length} -ntg {STEPS} -npl 1 -c {length + 256} -t {THREADS} --output-format jsonl -fa"
    runs = []
    for flash_attention in ("on", "off"):
        command = ["llama-batched-bench", "-m", str(path), *options.split(), flash_attention]
        printed = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True)
        runs.append(json.loads(printed[printed.index("{") :]))
    return {PROMPT: max(run["speed_pp"] for run in runs), DECODING: max(run["speed_tg"] for run in runs)}


def _compare(size: str, name: str, path: Path, lengths: Iterable[int], rounds: int) -> Iterator[Result]:
    model = abele.load(name, int8_activations=True)
    weights, peer = model._network.weight_bytes, path.stat().st_size
    yield Result(
        f"{size}, size", f"{weights / 1e6:.1f} MB", f"Q4_0: {peer / 1e6:.1f} MB", peer / weights, 1 / 1.05
    )
    # This run also compiles the programs, unless they are cached.
    peak = peak_bytes(_command(name, prompt_of(model, 120), 8)) / 1e6
    bound = (weights + pages_for(128) * PageFormat.of(model._network, None).nbytes) / 1e6 + 400
    against = f"weights + KV cache + 400 MB: {bound:.0f} MB"
    yield Result(f"{size}, peak memory", f"{peak:.0f} MB", against, bound / peak, 1)

    for length in lengths:
        prompt = prompt_of(model, length)
        readings = [(abele_reply(name, prompt), llama_cpp_speeds(path, length)) for _ in range(rounds)]
        for work in [work for work in (DECODING, PROMPT) if (work, length) in TARGETS] or [DECODING, PROMPT]:
            ours, theirs = (statistics.median(pair[side][work] for pair in readings) for side in (0, 1))
            title = f"decoding at {length:,} tokens" if work == DECODING else f"{length:,}-token prompt"
            target, speed = TARGETS.get((work, length), {}).get(size), f"{ours:.1f} tokens/s"
            yield Result(f"{size}, {title}", speed, f"llama.cpp: {theirs:.1f}", ours / theirs, target)
            if size in ("1.7B", RANDOM) and (work, length) == (DECODING, 128):
                reads = 1 / in_turns({"read": timer(plain_read(weights))}, 3)["read"]
                yield Result(f"{size}, {title}", speed, f"a plain read: {reads:.1f}", ours / reads, 0.9)


def results(sizes: Iterable[str], lengths: Iterable[int], gguf: Path, rounds: int) -> Iterator[Result]:
    for size in sizes:
        if size != RANDOM:
            name, path = MODELS[size], gguf / f"SmolLM2-{size}-Instruct-Q4_0.gguf"
        else:
            name = str(path := gguf / "random-7B-Q4_0.gguf")
            if not path.exists():
                write_random_7b(MODELS["135M"], path)
        yield from _compare(size, name, path, lengths, rounds)
