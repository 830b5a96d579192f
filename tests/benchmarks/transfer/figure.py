"""The README's figure: the test set's final training losses."""

from matplotlib import ticker
from matplotlib.figure import Figure

from tests.benchmarks.transfer.runs import mean

BARS = {
    "Muon": ("Muon, tuned", "#1a9463"),
    "Starting rule": ("The starting rule, untuned", "#9aa1aa"),
    "Pretrained": ("lopt.pretrained(), untuned", "#0b62c4"),
}
TALLEST = 1.35


def draw(found, file):
    figure = Figure(figsize=(8.6, 3.6), layout="constrained")
    axes = figure.add_subplot()

    for place, (column, (label, colour)) in enumerate(BARS.items()):
        ratios = [mean(task[column]) / mean(task["Adam"]) for task in found.values()]
        centres = [index + 0.28 * (place - 1) for index in range(len(found))]
        bars = axes.bar(centres, [min(x, TALLEST) for x in ratios], 0.27, color=colour, label=label)
        labels = [f"{x:.2f}" if x < TALLEST else f"↑ {x:.1f}" for x in ratios]
        axes.bar_label(bars, labels, fontsize=7, padding=2)
    axes.axhline(1, color="#e08a00", lw=1.2, label="Adam, tuned", zorder=0)
    axes.set_xticks(range(len(found)), [name.replace(" ", "\n") for name in found])
    axes.set_ylabel("Final training loss over Adam's\n(lower is better)")
    axes.yaxis.set_major_locator(ticker.MaxNLocator(6))
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="x", length=0)
    axes.margins(x=0.01, y=0.08)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(file, dpi=130, metadata={"Software": None})
