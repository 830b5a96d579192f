"""The pretrained optimizer's best `step_scale`, as one transformer's size and run are swept.

    python -m tests.benchmarks.transfer.scaling [--figure FILE]

The transformer predicts the characters of a dictionary. Its width, depth, batch and length are
changed one at a time. Step scales are tried in factors of two, by validation loss on one seed,
until both neighbours of the best are worse. The least of the parabola through those three is shown.
"""

import argparse
import math
from pathlib import Path

import jax
import jax.numpy as jnp
from matplotlib import ticker
from matplotlib.figure import Figure

import lopt
from tests.benchmarks.transfer import suites
from tests.benchmarks.transfer.cores import pinned_pool
from tests.benchmarks.transfer.speed_ups import KeptRuns
from tests.benchmarks.transfer.step_sizes import best_octave
from tests.benchmarks.transfer.tables import print_table

USUAL = {"Width": 64, "Depth": 1, "Batch": 16, "Steps": 200}
SWEEPS = {
    "Width": (16, 64, 256, 1024),
    "Depth": (1, 4, 24),
    "Batch": (2, 16, 128, 2048),
    "Steps": (30, 200, 3000, 100_000),
}


def measure(sizes, folder):
    """The best `step_scale`, and the validation losses at 1 and at the best that was tried."""
    width, depth, batch_size, num_steps = sizes
    task = lopt.tasks.GPT(
        suites.definitions(), width=width, depth=depth, heads=4, length=16, batch_size=batch_size
    )
    runs = KeptRuns(f"scaling {sizes}", suites.Case(lambda: (task, num_steps)), folder)

    def loss(octave):
        return runs.of_optimizer(lopt.pretrained(step_scale=jnp.float32(2.0**octave)), 0)[0]

    best = best_octave(loss)
    below, least, above = map(loss, (best - 1, best, best + 1))
    shift = (below - above) / (below - 2 * least + above) / 2 if math.isfinite(above) else 0
    found = 2 ** (best + shift), loss(0), least
    jax.clear_caches()
    return found


def draw(found, file):
    figure = Figure(figsize=(8.6, 2.6), layout="constrained")
    panels = figure.subplots(1, len(SWEEPS), sharey=True)
    for axes, (name, values) in zip(panels, SWEEPS.items(), strict=True):
        axes.axhspan(0.5, 2, color="#f2f4f6")
        axes.axhline(1, color="#424a53", lw=0.8)
        axes.loglog(values, [found[name, x][0] for x in values], "o-", color="#0b62c4")
        axes.set_xticks(values, [f"{x:,}" for x in values])
        axes.set_yticks([0.25, 0.5, 1, 2, 4], ["0.25", "0.5", "1", "2", "4"])
        axes.set_xlabel(name)
        for axis in axes.xaxis, axes.yaxis:
            axis.set_minor_locator(ticker.NullLocator())
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Best step_scale")
    figure.savefig(file, dpi=130, metadata={"Software": None})


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--results", type=Path, default=Path("runs/speed-ups"))
    parser.add_argument("--figure", type=Path, help="where to draw the table")
    options = parser.parse_args()
    cases = {
        (name, x): tuple((USUAL | {name: x}).values()) for name in SWEEPS for x in SWEEPS[name]
    }
    with pinned_pool() as pool:
        jobs = {x: pool.submit(measure, x, options.results) for x in dict.fromkeys(cases.values())}
        found = {case: jobs[sizes].result() for case, sizes in cases.items()}
    rows = [
        [f"{name} {value:,}", f"{scale:.2f}", *(f"{x:.3f}" for x in losses)]
        for (name, value), (scale, *losses) in found.items()
    ]
    print_table(["Size", "Best step_scale", "Loss at 1", "Least loss"], rows)
    if options.figure:
        draw(found, options.figure)


if __name__ == "__main__":
    main()
