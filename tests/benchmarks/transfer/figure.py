"""The README's figure: speed-ups over the best tuned baseline of each task."""

from matplotlib import ticker
from matplotlib.figure import Figure

MARKS = ("#0b62c4", "o"), ("#9aa1aa", "o"), ("#e08a00", "s"), ("#1a9463", "^"), ("#d57fc0", "D")


def draw(found, file):
    """`found` has each task's speed-ups by optimizer. The first optimizer is drawn largest."""
    labels = list(next(iter(found.values())))
    names = sorted(found, key=lambda name: -found[name][labels[0]])
    figure = Figure(figsize=(8.6, 1.2 + 0.24 * len(names)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlim=(0.09, 11), ylim=(len(names) - 0.5, -0.5))
    for place, (label, (colour, marker)) in enumerate(zip(labels, MARKS, strict=False)):
        values, size = [found[name][label] for name in names], 22 if place else 55
        axes.scatter(values, range(len(names)), size, colour, marker, label=label, zorder=2 + place)
    axes.axvline(1, color="#424a53", lw=0.8, zorder=0)
    for row in range(0, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f2f4f6", zorder=-1)
    axes.set_yticks(range(len(names)), names)
    axes.set_xticks([0.1, 0.25, 0.5, 1, 2, 4, 10], ["≤ 0.1", "0.25", "0.5", "1", "2", "4", "≥ 10"])
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.set_xlabel("Speed-up in steps over the best tuned baseline (higher is better)")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize=9)
    figure.savefig(file, dpi=130, metadata={"Software": None})
