"""What each way of quantising costs in perplexity, and what calibrating costs in time and memory."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import abele
from abele.checkpoints.names import DEFAULT_MODEL
from benchmarks.measure import machine, peak_bytes

CALIBRATION_WINDOWS = 32


def calibrate(model: str, text: str, folder: Path) -> None:
    """Time `abele quantize`, beside evaluating the float model on the same windows."""
    (path := folder.with_suffix(".txt")).write_text(text, "utf-8")
    started = time.perf_counter()
    peak = peak_bytes(
        [sys.executable, "-m", "abele", "quantize", model, str(folder), "--calibration", str(path)]
    )
    quantised = time.perf_counter()
    abele.load(model, quantize=False).evaluate(text, windows=CALIBRATION_WINDOWS)
    ours, peer = quantised - started, time.perf_counter() - quantised
    print(f"Calibrating: {ours:.0f} s, {ours / peer:.1f} times evaluating, in {peak / 1e6:.0f} MB\n")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quantization", description=__doc__)
    parser.add_argument("text", type=Path, help="its first half calibrates, and its second judges")
    parser.add_argument("others", type=Path, nargs="*", help="more texts to judge on")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--windows", type=int, default=8, help="how many windows of each text judge")
    options = parser.parse_args()
    lines = options.text.read_text("utf-8-sig").splitlines(keepends=True)
    texts = {options.text.name: "".join(lines[len(lines) // 2 :])}
    texts |= {path.name: path.read_text("utf-8-sig") for path in options.others}

    print(f"{options.model}; {machine()}\n")
    with tempfile.TemporaryDirectory() as scratch:
        searched, calibrated = Path(scratch, "searched"), Path(scratch, "calibrated")
        calibrate(options.model, "".join(lines[: len(lines) // 2]), calibrated)
        abele.quantize(options.model, searched)
        print(f"| Weights | MB | {' | '.join(texts)} |\n|---|---|{'---|' * len(texts)}")
        for name, source, settings in (
            ("float32", options.model, {"quantize": False}),
            ("min-max", options.model, {}),
            ("range-search", searched, {}),
            ("gptq", calibrated, {}),
            ("gptq, int8 activations", calibrated, {"int8_activations": True}),
        ):
            model = abele.load(source, **settings)
            results = [model.evaluate(text, windows=options.windows) for text in texts.values()]
            perplexities = " | ".join(f"{result.perplexity:.2f}" for result in results)
            print(f"| {name} | {results[0].weight_bytes / 1e6:.0f} | {perplexities} |", flush=True)


if __name__ == "__main__":
    main()
