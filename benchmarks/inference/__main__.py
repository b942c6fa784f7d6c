"""Print the table of 4-bit inference, and draw its chart."""

import argparse
import itertools
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.inference import generation, gpu, layers, startup
from benchmarks.measure import report

PARTS = {
    "layers": layers.results,
    "generation": generation.results,
    "startup": startup.results,
    "gpu": gpu.results,
}

parser = argparse.ArgumentParser("python -m benchmarks.inference", description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
parser.add_argument("--rounds", type=int, default=5, help="how many turns each contender takes")
parser.add_argument("--chart", type=Path, default=Path("inference.png"))
options = parser.parse_args()
draw(
    report(itertools.chain.from_iterable(PARTS[part](options.rounds) for part in options.only)), options.chart
)
