"""Print the table of 4-bit inference, and draw its chart."""

import argparse
import itertools
import shutil
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.inference import generation, gpu, layers, startup
from benchmarks.measure import report

PARTS = {
    "layers": lambda: layers.results(options.rounds),
    "generation": lambda: generation.results(options.models, options.lengths, options.gguf, options.rounds),
    "startup": lambda: startup.results([m for m in options.models if m in generation.MODELS], options.rounds),
    "gpu": lambda: gpu.results(options.rounds),
}

parser = argparse.ArgumentParser("python -m benchmarks.inference", description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
parser.add_argument(
    "--models", nargs="+", choices=[*generation.MODELS, generation.RANDOM], default=list(generation.MODELS)
)
parser.add_argument("--lengths", nargs="+", type=int, default=[128, 512, 4096], help="of the prompts")
parser.add_argument("--gguf", type=Path, help="a folder of such files as SmolLM2-360M-Instruct-Q4_0.gguf")
parser.add_argument("--rounds", type=int, default=5, help="how many turns each contender takes")
parser.add_argument("--chart", type=Path, default=Path("inference.png"))
options = parser.parse_args()
if "generation" in options.only and not (options.gguf and shutil.which("llama-batched-bench")):
    parser.error("generation needs --gguf, and llama.cpp's llama-batched-bench on the PATH")
draw(report(itertools.chain.from_iterable(PARTS[part]() for part in options.only)), options.chart)
