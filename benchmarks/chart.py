"""A table of results as a bar chart."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measure import Result, machine


def draw(results: list[Result], path: Path) -> None:
    """Each ratio as a bar from 1 on a log scale, with a tick at its target."""
    figure = Figure((9, 1.2 + 0.28 * len(results)), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(results):
        is_met = result.ratio >= (result.target or 0)
        axes.barh(row, result.ratio - 1, left=1, color="#2a7ab0" if is_met else "#d9822b")
        axes.text(1.01, row, f"{result.ratio:.2f}", va="center", transform=axes.get_yaxis_transform())
        if result.target:
            axes.plot(result.target, row, "k|", markersize=14)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(results)), [result.work for result in results])
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_xlabel("Above 1, Abele is ahead. A tick is a target; orange missed it.")
    axes.set_title(machine(), fontsize=10)
    figure.savefig(path, dpi=100)
