"""The same GGUF files in Abele and in llama.cpp, whose programs must be on the PATH."""

import argparse
import itertools
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import abele
from benchmarks.inference.generation import DECODING, abele_reply, llama_cpp_speeds, prompt_of
from benchmarks.measure import THREADS, Result, report

CONTEXT, REPLY_TOKENS = 128, 32
PROMPTS = (
    "The lighthouse stood at the end of a long pier, and every evening its keeper",
    "def fibonacci(n):\n    if n < 2:\n        return n\n    return",
    "The three largest cities of France are",
    "To make bread, first mix flour, water and",
)


def _their_logits(path: Path, prompt: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        options = ["-c", "256", "-t", str(THREADS), "--save-logits", "--logits-output-dir", folder]
        subprocess.run(["llama-debug", "-m", path, "-p", prompt, *options], check=True, capture_output=True)
        return np.fromfile(next(Path(folder).glob(f"*{path.stem}.bin")), np.float32)


def _errors(path: Path) -> tuple[float, float]:
    """Ours and theirs: the RMS error of the next logits, against the dequantised weights in float32."""
    exact, fast, errors = abele.load(path), abele.load(path, int8_activations=True), []
    for prompt in PROMPTS:
        tokens = exact.tokenizer.encode(prompt, special_tokens=True)
        # Padding after the prompt changes nothing before it, and lets one program serve them all.
        expected = exact.logits(tokens + [0] * (REPLY_TOKENS - len(tokens)))[len(tokens) - 1]
        errors.append(
            [fast.logits(tokens, cache=True)[-1] - expected, _their_logits(path, prompt) - expected]
        )
    # Adding a constant to all the logits changes no probability.
    ours, theirs = np.sqrt(np.var(errors, axis=2).mean(axis=0))
    return ours, theirs


def same_file(path: Path, rounds: int) -> Iterator[Result]:
    prompt = prompt_of(abele.load(path), CONTEXT)
    abele_reply(str(path), prompt)
    readings = [
        (abele_reply(str(path), prompt)[DECODING], llama_cpp_speeds(path, CONTEXT)[DECODING])
        for _ in range(rounds)
    ]
    ours, theirs = map(statistics.median, zip(*readings, strict=True))
    yield Result(
        f"{path.stem}, decoding", f"{ours:.1f} tokens/s", f"llama.cpp: {theirs:.1f}", ours / theirs, 1.25
    )
    ours, theirs = _errors(path)
    yield Result(
        f"{path.stem}, error of the logits", f"{ours:.3f}", f"llama.cpp: {theirs:.3f}", theirs / ours, 1
    )


def exported(name: str) -> Result:
    """How many greedy replies llama.cpp repeats from an exported model."""
    model, same = abele.load(name), 0
    with tempfile.TemporaryDirectory() as folder:
        path = abele.export(name, Path(folder, "model.gguf")).path
        for question in ("What is the capital of France?", "Count from one to ten.", "What is 17 + 25?"):
            ours = model.generate(question, temperature=0, max_tokens=REPLY_TOKENS).text
            options = [
                "--temp",
                "0",
                "-n",
                str(REPLY_TOKENS),
                "-c",
                "256",
                "-t",
                str(THREADS),
                "--no-display-prompt",
            ]
            prompt = model.tokenizer.render_chat([{"role": "user", "content": question}])
            command = ["llama-completion", "-m", path, "-no-cnv", "--no-escape", "-p", prompt, *options]
            printed = subprocess.run(
                command, check=True, capture_output=True, stdin=subprocess.DEVNULL
            ).stdout
            same += printed.decode().replace("[end of text]", "").strip() == ours.strip()
    return Result(f"{Path(name).name}, exported: the same greedy reply", str(same), "of 3", same / 3, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.model_files", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="GGUF files to run in both")
    parser.add_argument("--export", nargs="*", default=[], help="models to export, and run in both")
    parser.add_argument("--rounds", type=int, default=3, help="how many turns each contender takes")
    options = parser.parse_args()
    results = (result for path in options.files for result in same_file(path, options.rounds))
    report(itertools.chain(results, map(exported, options.export)))
