"""What decides the best step size of the candidate, on the training tasks.

    python -m tests.benchmarks.transfer.step_sizes ["decay=2 rate_table=1" ...] [--tasks NAME ...]

It finds each task's best `step_scale`, in factors of two, by validation loss on one seed. It then
asks how well the signals of a run's middle half predict the way to that step, by least squares, on
kinds of task that the fit has not seen. Last, it scores each variation that is given.

A variation's score is its speed-up over the plain candidate at the task's best step. The loss is
turned into steps by what a run of half the length loses.
"""

import argparse
import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np

from lopt.unrolls import descent
from tests.benchmarks.transfer.candidate import Candidate, Signals
from tests.benchmarks.transfer.cores import pinned_pool
from tests.benchmarks.transfer.tables import print_table
from tests.benchmarks.transfer.training_tasks import TASKS

_OCTAVES = range(-8, 9)
# The least that doubling a run counts as gaining in log loss. Where a model overfits it gains
# nothing, and every variation would get the least score or the greatest.
_LEAST_GAIN, _LEAST_GAIN_IF_OVERFITTING = 0.04, 0.25


def can_overfit(name):
    return "few" in name or "little" in name


@eqx.filter_jit
def _train(task, optimizer, num_steps, num_batches):
    """The final validation loss, and the mean of the signals over the middle half of the run."""
    start_key, step_key = jr.split(jr.key(0))
    state = descent.start(optimizer, task, num_steps, start_key)
    layout, half = descent.find_layout(optimizer, task, state), num_steps // 2

    def step(index, carry):
        key = jr.fold_in(step_key, index)
        state = descent.step(optimizer, task, layout.unpack(carry[0]), key)[0]
        share = ((index >= half // 2) & (index < half // 2 + half)) / half
        return layout.pack(state), carry[1] + share * jnp.stack(state.optimizer_state.signals)

    first = layout.pack(state), jnp.zeros(len(Signals._fields))
    arrays, signals = jax.lax.fori_loop(0, num_steps, step, first)
    state, keys = layout.unpack(arrays), jr.split(jr.key(1), num_batches)
    return jax.lax.map(lambda x: descent.score(task, state, "valid", x)[0], keys).mean(), signals


def measure(name, variations):
    """The best octave of `step_scale`, the signals at each octave tried, and the log speed-ups."""
    task, num_steps, signals = TASKS[name].make(), TASKS[name].num_steps, {}
    num_batches = min(max(num_steps // 4, 32), 2048)

    def run(length=num_steps, **settings):
        loss, found = _train(task, Candidate(**settings), jnp.int32(length), num_batches)
        return math.log(loss) if 0 < loss < math.inf else math.inf, np.asarray(found)

    @functools.cache
    def log_loss_at(octave):
        log_loss, signals[octave] = run(step_scale=2.0**octave)
        return log_loss

    best = 0
    while (
        found := min((x for x in (best, best - 1, best + 1) if x in _OCTAVES), key=log_loss_at)
    ) != best:
        best = found
    gain = (run(num_steps // 2, step_scale=2.0**best)[0] - log_loss_at(best)) / math.log(2)
    gain = max(gain, _LEAST_GAIN_IF_OVERFITTING if can_overfit(name) else _LEAST_GAIN)
    log_speed_ups = [(log_loss_at(best) - run(**x)[0]) / gain for x in variations]
    jax.clear_caches()
    return best, signals, np.clip(log_speed_ups, -math.log(10), math.log(10))


def show_predictions(found):
    rows = [
        (TASKS[name].kind, best - octave, np.clip(values, -3, 3))
        for name, (best, signals, _) in found.items()
        for octave, values in signals.items()
        if np.isfinite(values).all() and best != _OCTAVES[0]
    ]
    kinds, ways, signals = map(np.array, zip(*rows, strict=True))

    def held_out_error(columns):
        inputs, errors = np.c_[np.ones(len(ways)), signals[:, columns]], []
        for kind in set(kinds):
            weights = np.linalg.lstsq(inputs[kinds != kind], ways[kinds != kind])[0]
            errors.extend(inputs[kinds == kind] @ weights - ways[kinds == kind])
        return f"{np.sqrt(np.mean(np.square(errors))):.2f}"

    choices = {"none": []} | {name: [i] for i, name in enumerate(Signals._fields)}
    choices["all"] = list(range(len(Signals._fields)))
    rows = [[name, held_out_error(columns)] for name, columns in choices.items()]
    print_table(["Signal", "Error in octaves, on held-out kinds"], rows)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("variations", nargs="*", help="settings of the candidate")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="NAME")
    options = parser.parse_args()
    labels = ["", *options.variations]
    pairs = ([setting.split("=") for setting in label.split()] for label in labels)
    variations = [{name: float(value) for name, value in each} for each in pairs]
    with pinned_pool() as pool:
        jobs = {name: pool.submit(measure, name, variations) for name in options.tasks}
        found = {name: job.result() for name, job in jobs.items()}

    show_predictions(found)
    rows = [[name, f"{2.0**best:.3g}", *x] for name, (best, _, x) in found.items()]
    rows.append(["Geometric mean", "", *np.mean([x for *_, x in found.values()], 0)])
    rows = [[name, best, *(f"{math.exp(x):.2f}" for x in logs)] for name, best, *logs in rows]
    print_table(["Task", "Best step_scale", "Plain", *options.variations], rows)


if __name__ == "__main__":
    main()
