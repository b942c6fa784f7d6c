"""Time and extra memory of `npu_group_quant` on float16, as ratios to `x.float()` and to `x`.

Needs the `abele-npu` package, and about 6 GiB at the default sizes.
"""

import argparse
import resource
import statistics
import sys
import timeit
from concurrent.futures import ProcessPoolExecutor

import torch

import torch_npu

WIDTH, GROUPS = 4096, 64


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(rows: int, repeats: int) -> str:
    """One line of the table. Peak memory is per process, so this needs a fresh one."""
    torch.manual_seed(0)
    # Filled in place, since a temporary would raise the peak and hide the op's own memory.
    x = torch.empty(rows, WIDTH, dtype=torch.float16, device="npu").uniform_(-4, 4)
    scale = x.new_empty(GROUPS, WIDTH).uniform_(8, 40)
    ends = torch.cat([torch.randint(rows, (GROUPS - 1,)).sort().values, torch.tensor([rows])]).npu()
    offset = x.new_ones(1)

    def quantise() -> torch.Tensor:
        return torch_npu.npu_group_quant(x, scale, ends, offset=offset)

    before = peak_bytes()
    quantise()
    extra_memory = peak_bytes() - before

    # The peer is torch's own conversion of a host tensor, free of the emulated device's overhead.
    x_bytes, host_x = x.nbytes, x.cpu()
    pairs = [
        (timeit.timeit(quantise, number=1), timeit.timeit(host_x.float, number=1)) for _ in range(repeats)
    ]
    ours, peer = (statistics.median(times) for times in zip(*pairs, strict=True))
    return (
        f"| {rows} | {ours * 1e3:.0f} | {peer * 1e3:.0f} | {ours / peer:.2f} | {extra_memory / x_bytes:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[16_384, 163_840])
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()

    print(
        f"{WIDTH} columns, {GROUPS} groups, {torch.get_num_threads()} threads; memory includes the result\n"
    )
    print("| Rows | Op (ms) | `x.float()` (ms) | Time ratio | Extra memory / `x` |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(max_workers=1, max_tasks_per_child=1) as pool:
        for rows in options.rows:
            print(pool.submit(measure, rows, options.repeats).result())


if __name__ == "__main__":
    main()
