"""A long search: `python -m tests.random_programs.campaign --programs 10000`."""

import argparse
import gc
import itertools
import sys
import traceback
from collections import Counter

import jax

from tests.random_programs.search import CHECKS, run_session

# State has the most ways to go wrong, and is the cheapest to check.
ROUND = [*CHECKS, *["state", "straight"] * 34, *["fused"] * 3]
FULLY_OPTIMISED_EVERY = 50
PROGRAMS_PER_SESSION = 40


def main():
    parser = argparse.ArgumentParser(description="Compare random PopXL programs with a NumPy interpreter.")
    parser.add_argument("--programs", type=int, default=1000, help="how many different programs to try")
    parser.add_argument("--seed", type=int, default=0, help="of the first session; each takes the next")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=ROUND)
    parser.add_argument("--replicas", type=int, help="by default it changes from session to session")
    arguments = parser.parse_args()
    # Collecting garbage and recording tracebacks would take a good part of the time.
    gc.set_threshold(200_000)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_include_full_tracebacks_in_locations", False)

    print(f"Devices: {jax.device_count()}")
    passed, counts, failures = set(), Counter(), 0
    for seed in itertools.count(arguments.seed):
        if len(passed) + failures * PROGRAMS_PER_SESSION >= arguments.programs:
            break
        name = arguments.checks[seed % len(arguments.checks)]
        quick = seed % FULLY_OPTIMISED_EVERY > 0
        try:
            programs = run_session(name, seed, arguments.replicas, quick, PROGRAMS_PER_SESSION)
        except Exception:
            traceback.print_exc()
            failures += 1
            continue
        # Programs that differ only in their data count once.
        new = {repr(program).split("\n", 1)[1] for program in programs} - passed
        passed |= new
        counts[name] += len(new)
        print(f"seed {seed}: {failures} sessions failed, {len(passed)} agree: {dict(counts)}", flush=True)
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
