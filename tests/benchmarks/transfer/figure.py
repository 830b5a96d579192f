"""The README's figure: the test set's final training losses."""

from matplotlib import ticker
from matplotlib.figure import Figure

from tests.benchmarks.transfer.runs import mean
from tests.benchmarks.transfer.tables import best_baseline

MARKS = {
    "Adam": ("Adam, tuned", "#e08a00", "s"),
    "Muon": ("Muon, tuned", "#1a9463", "^"),
    "SOAP": ("SOAP, tuned", "#d57fc0", "D"),
    "v1": ("v1, untuned", "#9aa1aa", "o"),
    "v2": ("v2, untuned", "#0b62c4", "o"),
}
LOWEST, HIGHEST = 0.8, 1.3


def draw(found, file):
    figure = Figure(figsize=(8.6, 4.8), layout="constrained")
    axes = figure.add_subplot()
    for place, (column, (label, colour, marker)) in enumerate(MARKS.items()):
        ratios = [mean(task[column]) / best_baseline(task) for task in found.values()]
        shown = [min(max(ratio, LOWEST), HIGHEST) for ratio in ratios]
        rows = [row + 0.13 * (place - 2) for row in range(len(found))]
        axes.scatter(shown, rows, 55 if column == "v2" else 22, colour, marker, label=label)
        for ratio, x, row in zip(ratios, shown, rows, strict=True):
            if column == "v2":
                axes.annotate(
                    f"{ratio:.3f}", (x, row), (-34, -3), textcoords="offset points", fontsize=8
                )
    axes.axvline(1, color="#424a53", lw=0.8, zorder=0)
    for row in range(0, len(found), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f2f4f6", zorder=-1)
    axes.set_yticks(range(len(found)), list(found))
    axes.set(xlim=(LOWEST - 0.04, HIGHEST + 0.01), ylim=(len(found) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(
        ticker.FuncFormatter(
            lambda x, _: {LOWEST: "≤ ", HIGHEST: "≥ "}.get(round(x, 2), "") + f"{x:.1f}"
        )
    )
    axes.set_xlabel("Final training loss over the best tuned baseline's (lower is better)")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize=9)
    figure.savefig(file, dpi=130, metadata={"Software": None})
