"""The table and the chart of what has been measured."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.quantization.judge import DOMAINS

# The figures, by model and then by contender.
Results = Mapping[str, Mapping[str, Mapping[str, float]]]


def table(results: Results) -> str:
    lines = ["| Model | Weights | MB | Prose | Code | Chat | Mean | 99th | Top token |", "|---" * 9 + "|"]
    for model, contenders in results.items():
        for name, found in contenders.items():
            means = " | ".join(f"{found[key]:.3f}" for key in (*DOMAINS, "mean"))
            rest = f"{found['p99']:.2f} | {found['agreement']:.1%}"
            lines.append(f"| {model} | {name} | {found['bytes'] / 1e6:.1f} | {means} | {rest} |")
    return "\n".join(lines)


def draw(results: Results, path: Path) -> None:
    figure = Figure((4 * len(results), 4), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False, sharey=True)[0]
    for axes, (model, contenders) in zip(panels, results.items(), strict=True):
        for name, found in contenders.items():
            point, is_ours = (found["bytes"] / 1e6, found["mean"]), name.startswith("Abele")
            axes.plot(*point, "o" if is_ours else "s", color="#2a7ab0" if is_ours else "#d9822b")
            axes.annotate(name, point, xytext=(6, -3), textcoords="offset points", fontsize=8)
        low, high = axes.get_xlim()
        axes.set(title=f"SmolLM2-{model}", xlabel="MB", yscale="log", xlim=(low, high + 0.3 * (high - low)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3, which="both", axis="y")
    panels[0].set_ylabel("Mean KL divergence from the float model")
    figure.savefig(path, dpi=100)
