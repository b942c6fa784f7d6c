"""Print the table of convolution, training and compilation."""

import argparse
import itertools

from benchmarks.measure import report
from benchmarks.training import compilation, convolution, overheads, steps

PARTS = {
    "convolution": convolution.results,
    "gpt2": steps.gpt2,
    "memory": steps.memory,
    "feed-forward": steps.feed_forward,
    "run": overheads.trivial_run,
    "calls": compilation.calls,
    "ops": compilation.many_ops,
    "repeat": compilation.repeat,
    "entries": overheads.single_entries,
    "recomputation": steps.recomputation,
    "layer-norm": overheads.layer_norm,
}

parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
parser.add_argument("--rounds", type=int, default=3, help="how many turns each contender takes")
options = parser.parse_args()
report(itertools.chain.from_iterable(PARTS[part](options.rounds) for part in options.only))
