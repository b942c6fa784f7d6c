"""KL divergence against bytes for SmolLM2, beside llama.cpp's files, whose programs must be on the PATH."""

import argparse
import json
import time
from pathlib import Path

from huggingface_hub import snapshot_download

import abele
from abele._progress import silent
from abele.checkpoints.checkpoint import Checkpoint
from abele.checkpoints.opening import open_checkpoint
from abele.quantization import default
from abele.weights.source import WeightSource
from benchmarks.quantization import llama_cpp_files, report
from benchmarks.quantization.judge import Judge

# The windows of each domain that judge each size.
WINDOWS = {"135M": 2, "360M": 2, "1.7B": 1}
# The arguments of `abele.quantize`, or None for the first start.
OURS: dict[str, dict | None] = {
    "Abele, first start": None,
    "Abele, no text": {},
    "Abele, calibrated": {"calibration": True},
    "Abele, 3.5 bits": {"bits": 3.5, "windows": 8},
    "Abele, 4.5 bits": {"bits": 4.5, "windows": 8},
    "Abele, 6 bits": {"bits": 6, "windows": 8},
    "Abele, GGUF's types": {"format": "gguf", "windows": 8},
}
THEIRS = [f"{kind}{suffix}" for suffix in ("", ", imatrix") for kind in ("Q4_0", "IQ4_NL", "Q4_K_M")]


def made(name: str, model: Checkpoint, stem: Path, calibration: Path) -> tuple[WeightSource, int]:
    """The weights of a contender, and the size of all its files."""
    if name in THEIRS:
        kind, _, imatrix = name.partition(", ")
        path = llama_cpp_files.quantised(Path(model.name), stem, kind, calibration if imatrix else None)
        return llama_cpp_files.Dequantised(path, model), path.stat().st_size
    folder, settings, started = Path(f"{stem} {name}"), OURS[name], time.perf_counter()
    if not folder.exists():
        if settings is None:
            default.save(model, folder, silent)
        else:
            text = calibration.read_text("utf-8") if "calibration" in settings else None
            abele.quantize(model.name, folder, **settings | {"calibration": text})
        print(f"{folder.name} took {time.perf_counter() - started:.0f} s", flush=True)
    return open_checkpoint(str(folder), silent).weights, sum(path.stat().st_size for path in folder.iterdir())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quantization", description=__doc__)
    parser.add_argument("text", type=Path, help="prose: its first half calibrates, and its second judges")
    parser.add_argument("work", type=Path, help="a folder for the files and the figures, which are reused")
    parser.add_argument("--models", nargs="*", choices=WINDOWS, default=list(WINDOWS))
    parser.add_argument("--only", nargs="*", choices=[*THEIRS, *OURS], default=[*THEIRS, *OURS])
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    lines = options.text.read_text("utf-8-sig").splitlines(keepends=True)
    (calibration := options.work / "calibration.txt").write_text("".join(lines[: len(lines) // 2]), "utf-8")

    def figures(size: str, name: str) -> Path:
        return options.work / f"{size} {name}.json"

    for size in options.models:
        stem = options.work / f"SmolLM2-{size}-Instruct"
        folder = snapshot_download(f"HuggingFaceTB/{stem.name}", allow_patterns=["*.json", "*.safetensors"])
        model = open_checkpoint(folder, silent)
        judge = Judge(model, "".join(lines[len(lines) // 2 :]), WINDOWS[size], Path(f"{stem}.npz"))
        for name in options.only:
            if not figures(size, name).exists():
                weights, size_in_bytes = made(name, model, stem, calibration)
                figures(size, name).write_text(json.dumps({"bytes": size_in_bytes, **judge(weights)}))

    results: dict[str, dict[str, dict[str, float]]] = {}
    for size in WINDOWS:
        for name in (*THEIRS, *OURS):
            if figures(size, name).exists():
                results.setdefault(size, {})[name] = json.loads(figures(size, name).read_bytes())
    print(report.table(results))
    if options.chart:
        report.draw(results, options.chart)


if __name__ == "__main__":
    main()
