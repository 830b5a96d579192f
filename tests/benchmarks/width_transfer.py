"""An optimizer that was meta-trained narrow, tried wide: with μP, and without.

    python -m tests.benchmarks.width_transfer --folder DIR [--plot docs/widths.png]

Runs that the folder already has are not repeated.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

import lopt

NAMES = {True: "μP", False: "Standard"}


def losses(mup, seed, folder):
    """The mean and the final training loss, by width."""
    run = folder / f"{'mup' if mup else 'standard'}-{seed}"
    if not (run / "evaluation.json").exists():
        options = {"seed": seed, "folder": run, "resume": run.exists(), "progress": False}
        lopt.run_recipe("width-transfer", overrides={"define.mup": mup}, **options)
    [row] = lopt.read_runs(run)
    widths = [key.split("/")[1] for key in row if key.endswith("/mean_loss")]
    return {
        int(x.removeprefix("width-")): [row[f"evaluation/{x}/{y}_loss"] for y in ("mean", "final")]
        for x in widths
    }


def plot(found, file):
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    titles = "Mean training loss", "Final training loss"
    for index, (axes, title) in enumerate(zip(figure.subplots(1, 2), titles, strict=True)):
        widths = list(found[True][0])
        axes.axvspan(widths[0], 64, color="0.93")
        axes.text(32, 0.95, "Meta-trained here", ha="center", transform=axes.get_xaxis_transform())
        for mup, colour in {True: "#0b62c4", False: "#cc3366"}.items():
            for number, run in enumerate(found[mup]):
                label = None if number else NAMES[mup]
                axes.loglog(
                    widths, [x[index] for x in run.values()], "o-", c=colour, ms=4, label=label
                )
        axes.set_xticks(widths, [f"{width:,}" for width in widths])
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_yticks([], minor=True)
        axes.set(xlabel="Width", title=title)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, loc="center left")
    figure.savefig(file, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    found = {mup: [] for mup in NAMES}
    for seed in options.seeds:
        for mup, name in NAMES.items():
            found[mup].append(run := losses(mup, seed, options.folder))
            cells = (f"{width}: {np.round(x, 4).tolist()}" for width, x in run.items())
            print(f"{name}, seed {seed}, mean and final loss.", *cells, flush=True)
    if options.plot:
        plot(found, options.plot)


if __name__ == "__main__":
    main()
