"""A fine-tuning step against PEFT's on the float32 model: its time, and the peak memory of a whole run."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, ALPHA, LEARNING_RATE = 8, 16, 5e-4
_MEASURED_STEPS = 3


def _tokens(context: int) -> np.ndarray:
    return np.random.default_rng(0).integers(100, 40_000, (1, context), np.int32)


def abele_step(context: int, int8_activations: bool) -> Callable[[], object]:
    from abele._progress import silent
    from abele.finetuning.data import Windows
    from abele.finetuning.trainable import Trainable
    from abele.finetuning.trainer import State, Trainer
    from abele.loading import open_quantised
    from abele.network.network import Network

    base = open_quantised(MODEL, silent)
    model = Trainable.of(Network(base.architecture, base.weights), RANK, ALPHA)
    trainer = Trainer(
        model,
        State.initial(model, 0),
        context=context,
        batch_size=1,
        learning_rate=LEARNING_RATE,
        int8_activations=int8_activations,
    )
    batch = Windows(_tokens(context), np.ones((1, context), bool))
    return lambda: trainer.step(batch)


def peft_step(context: int) -> Callable[[], object]:
    import peft
    import torch
    import transformers

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"),
    ).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0)
    tokens = torch.from_numpy(_tokens(context)).long()

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def compare(context: int, rounds: int) -> None:
    # Imported here, so that the process which measures PEFT's memory does not load JAX.
    from benchmarks.measure import Result, in_turns, peak_bytes, report, timer

    def results() -> Iterator[Result]:
        steps = abele_step(context, True), abele_step(context, False), peft_step(context)
        ours, exact, theirs = in_turns(dict(enumerate(map(timer, steps))), rounds).values()
        del steps
        peer = f"PEFT, {theirs:.2f} s"
        yield Result(f"A step of {context} tokens", f"{ours:.2f} s", peer, theirs / ours, 2)
        yield Result("The same with float32 activations", f"{exact:.2f} s", peer, theirs / exact, 1)

        with tempfile.TemporaryDirectory() as folder:
            text, output = Path(folder, "text.txt"), Path(folder, "adapter")
            text.write_text(" ".join(map(str, range(context))))
            options = ["--model", MODEL, "--context", str(context), "--steps", str(_MEASURED_STEPS)]
            command = [
                sys.executable,
                "-m",
                "abele",
                "finetune",
                str(text),
                "--output",
                str(output),
                *options,
            ]
            # With an empty cache, so that quantising and compiling count.
            ours = peak_bytes(command, os.environ | {"ABELE_CACHE_DIR": str(Path(folder, "cache"))})
        theirs = peak_bytes([sys.executable, "-m", "benchmarks.finetuning", "--peft", f"--context={context}"])
        yield Result("Peak memory", f"{ours / 1e6:.0f} MB", f"PEFT, {theirs / 1e6:.0f} MB", theirs / ours, 2)

    report(results())


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.finetuning", description=__doc__)
    parser.add_argument("--context", type=int, default=512, help="the tokens in a step")
    parser.add_argument("--rounds", type=int, default=5, help="how many turns each contender takes")
    parser.add_argument("--peft", action="store_true", help="only take PEFT's steps, to measure its memory")
    options = parser.parse_args()
    if options.peft:
        take_step = peft_step(options.context)
        for _ in range(_MEASURED_STEPS):
            take_step()
    else:
        compare(options.context, options.rounds)
