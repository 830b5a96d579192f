"""Variations of the pretrained optimizer's rule, on the tasks that it is meta-trained on.

    python -m tests.benchmarks.transfer.step_sizes ["decay=1 rate_table=1" ...] [--tasks NAME ...]

It finds the hand-written rule's best `step_scale` for each task, in factors of two, by validation
loss on one seed, and what a run of half the length loses. Those are the yardsticks of the recipe
`pretrain-v3`. It then scores each variation by its speed-up over that best step.

A variation is a saved optimizer, or weights written as HYPERPARAMETER_INPUT=VALUE, or
HYPERPARAMETER=VALUE for the constant input.
"""

import argparse
import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from step_size_objective import batches_to_score, validation_loss
from step_size_tasks import TASKS

import lopt
from lopt._pretrained import constants
from lopt._pretrained.control import INPUTS
from lopt.recipes.reading import read_recipe
from tests.benchmarks.transfer.cores import pinned_pool
from tests.benchmarks.transfer.tables import print_table

_OCTAVES = range(-6, 7)


def read_weights(variation):
    if variation.endswith(".eqx"):
        return lopt.load(variation).weights
    hyperparameters = list(constants.HYPERPARAMETERS)
    weights = np.zeros((len(hyperparameters), len(INPUTS)), np.float32)
    for name, value in (setting.split("=") for setting in variation.split()):
        hyperparameter, _, source = name.partition("_")
        row = hyperparameters.index(hyperparameter)
        weights[row, INPUTS.index(source or "constant")] = float(value)
    return jnp.asarray(weights)


def best_octave(loss, octave=0):
    """Walks downhill in the base-2 logarithm of `step_scale`, until neither neighbour is better."""
    best = min((x for x in (octave, octave - 1, octave + 1) if x in _OCTAVES), key=loss)
    return best if best == octave else best_octave(loss, best)


def measure(name, variations):
    """The best `step_scale`, its loss, its gain from a longer run, and the variations' losses."""
    task, num_steps = TASKS[name].make(), TASKS[name].num_steps

    @functools.cache
    def loss(variation="", octave=0, length=num_steps):
        blank = lopt.AutoSoap(step_scale=jnp.float32(2.0**octave))
        optimizer = eqx.tree_at(lambda x: x.weights, blank, read_weights(variation))
        sizes = jnp.int32(length), batches_to_score(num_steps)
        return float(jnp.nan_to_num(validation_loss(optimizer, task, *sizes, jr.key(0)), nan=1e30))

    best = best_octave(lambda x: loss(octave=x))
    gain = math.log2(loss(octave=best, length=num_steps // 2) / loss(octave=best))
    found = 2.0**best, loss(octave=best), gain, [loss(x) for x in variations]
    jax.clear_caches()
    return found


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("variations", nargs="*")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="NAME")
    options = parser.parse_args()
    with pinned_pool() as pool:
        jobs = {x: pool.submit(measure, x, ["", *options.variations]) for x in options.tasks}
        found = {name: job.result() for name, job in jobs.items()}

    # The recipe's gains have a floor, since a task that overfits gains nothing from a longer run.
    yardsticks = read_recipe("pretrain-v3").table["trainer"]["estimators"]["tasks"]["yardsticks"]
    rows, logs = [], []
    for name, (scale, best, gain, losses) in found.items():
        log_speed_ups = np.log(best / np.array(losses)) / yardsticks[name][1]
        logs.append(np.clip(log_speed_ups, -math.log(10), math.log(10)))
        rows.append([name, *(f"{x:.3g}" for x in (scale, best, gain, *np.exp(logs[-1])))])
    rows.append(["Geometric mean", "", "", "", *(f"{x:.3g}" for x in np.exp(np.mean(logs, 0)))])
    print_table(["Task", "Best step_scale", "Loss", "Gain", "Plain", *options.variations], rows)


if __name__ == "__main__":
    main()
