"""`lopt.pretrained("kfac")`, untuned, beside tuned K-FAC, SOAP and AdamW.

    python -m tests.benchmarks.learned_kfac RESULTS.jsonl [--validation] [--tasks NAME ...]

A run's losses are its final model's, on 32 fresh training batches and on 32 held-out ones.
Baselines are tuned for the first of those on other seeds, and every figure is then from seeds 1 to
5. Finished tasks are read from the results file. Run it on one core, with `taskset`.

- "Zero weights" is the controller with nothing learned: its hand-written starting values.
- "Tuned K-FAC" has momentum 0.9. Its rate, damping and bound on the step, and whether its whole
  step falls linearly to zero, are tuned in turn until none of them gains.
- "SOAP" and "AdamW" have warm-up and linear decay, and their rates are the best of a grid,
  refined. Each runs for as many steps as K-FAC does, or for as many seconds.
"""

import argparse
import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
from jax import lax

import lopt
from lopt.unrolls import descent
from tests.benchmarks.kfac_tasks import TEST, VALIDATION
from tests.benchmarks.timing import interleave, machine

SEEDS = range(1, 6)
# At its best rate for one seed, AdamW leaves the autoencoder on a plateau for most others.
TUNING_SEEDS = {"Deep autoencoder": [0, 6, 7]}
RATES = [2.0**power for power in range(-11, -4)]
FIRST_ORDER = {
    "AdamW": functools.partial(optax.adamw, b2=0.95, weight_decay=0.01),
    "SOAP": functools.partial(lopt.soap, weight_decay=0.01),
}


class Tuned(lopt.AbstractOptimizer):
    """K-FAC with the controller's burn-in. Its settings are arrays, so that it compiles once."""

    settings: jax.Array  # the rate, the damping, the bound, and how far the step falls

    def init(self, params, **extra):
        return lopt.KFAC(momentum=0.9, burn_in=3).init(params, **extra), extra["num_steps"]

    def update(self, grads, state, params, **extra):
        rate, damping, bound, decay = self.settings
        length = 1 - decay * state[0].calls / state[1]
        given = {"rate": length * rate, "damping": damping, "norm_constraint": length**2 * bound}
        kfac = lopt.KFAC(momentum=0.9, burn_in=3)
        updates, after = kfac.update(grads, state[0], params, **extra, **given)
        return updates, (after, state[1])


class Scheduled(lopt.AbstractOptimizer):
    """An optax optimizer, whose rate warms up and then falls to zero."""

    make: Callable
    rate: jax.Array

    def init(self, params, **extra):
        return self.make(1.0).init(params), jnp.zeros(()), extra["num_steps"]

    def update(self, grads, state, params, **extra):
        inner, t, length = state
        rate = self.rate * jnp.minimum((t + 1) / (0.05 * length), 1) * (1 - t / length)
        updates, inner = self.make(1.0).update(grads, inner, params)
        return jax.tree.map(lambda x: rate * x, updates), (inner, t + 1, length)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _step(structure, fixed, arrays):
    """One step, on flat lists of arrays, so that calling it costs next to nothing."""
    optimizer, task, key, state = structure.rebuild([*fixed, *arrays])
    state = descent.step(optimizer, task, state, jr.fold_in(key, state.step))[0]
    return list(filter(eqx.is_array, jax.tree.leaves(state)))


class _Structure(NamedTuple):
    """All of a pytree but its arrays."""

    tree: Any
    others: tuple

    def rebuild(self, arrays):
        arrays = iter(arrays)
        return self.tree.unflatten(next(arrays) if x is None else x for x in self.others)


@eqx.filter_jit
def _score(task, state):
    def mean_loss(split):
        keys = jr.split(jr.key(99), 32)
        return lax.map(lambda key: descent.score(task, state, split, key)[0], keys).mean()

    return jnp.nan_to_num(jnp.stack([mean_loss("train"), mean_loss("test")]), nan=math.inf)


def train(optimizer, task, num_steps, seed=0):
    """The last state of a loop in Python. Within a compiled one, a CPU's convolutions are slow."""
    state = eqx.filter_jit(descent.start)(optimizer, task, jnp.int32(num_steps), jr.key(seed))
    given = optimizer, task, jr.key(seed)
    leaves, tree = jax.tree.flatten((*given, state))
    structure = _Structure(tree, tuple(None if eqx.is_array(x) else x for x in leaves))
    fixed, arrays = (list(filter(eqx.is_array, jax.tree.leaves(x))) for x in (given, state))
    for _ in range(num_steps):
        arrays = _step(structure, fixed, arrays)
    return structure.rebuild([*fixed, *arrays])[-1]._replace(optimizer_state=())


def climb(score, start, factor):
    """Multiplies or divides `start` by `factor` for as long as that lowers the score."""
    best = 0
    for direction in 1, -1:
        while score(start * factor ** (best + direction)) < score(start * factor**best):
            best += direction
    return start * factor**best


def tune_kfac(score):
    """The `Tuned` optimizer whose settings gain nothing from a change to any one of them."""

    def score_with(index, value):
        return score(Tuned(jnp.array(best).at[index].set(value)))

    best, before = [0.0625, 0.0625, 0.015625, 1.0], None
    while best != before:
        before = list(best)
        for index, factor in (2, 4), (1, 4), (0, 2):
            best[index] = climb(functools.partial(score_with, index), best[index], factor)
        best[3] = min(1.0, 0.0, key=functools.partial(score_with, 3))
    return Tuned(jnp.array(best))


def measure_costs(task, num_steps):
    """The seconds that each kind of optimizer takes for a run."""
    sides = {name: Scheduled(make, jnp.float32(1e-3)) for name, make in FIRST_ORDER.items()}
    sides["Pretrained"] = lopt.pretrained("kfac")
    return interleave(
        {k: functools.partial(train, x, task, num_steps) for k, x in sides.items()}, 3, 1
    )


def compare(task, num_steps, seconds, tuning_seeds):
    """Each column's losses, as [training, held out] for each seed."""
    scores = {}

    def report(optimizer, steps=num_steps):
        return [_score(task, train(optimizer, task, steps, seed)).tolist() for seed in SEEDS]

    def score(optimizer, steps=num_steps):
        name = repr([steps, *(np.asarray(x).tolist() for x in jax.tree.leaves(optimizer))])
        if name not in scores:
            runs = (train(optimizer, task, steps, seed) for seed in tuning_seeds)
            scores[name] = np.mean([_score(task, state)[0] for state in runs])
        return scores[name]

    def report_tuned(make, steps):
        def score_at(rate):
            return score(Scheduled(make, jnp.float32(rate)), steps)

        rate = climb(score_at, min(RATES, key=score_at), 2**0.5)
        return report(Scheduled(make, jnp.float32(rate)), steps)

    columns = {
        "Pretrained": report(lopt.pretrained("kfac")),
        "Zero weights": report(lopt.KFACController()),
        "Tuned K-FAC": report(tune_kfac(score)),
        "AdamW, same steps": report_tuned(FIRST_ORDER["AdamW"], num_steps),
    }
    for name, make in FIRST_ORDER.items():
        steps = round(num_steps * seconds["Pretrained"] / seconds[name])
        columns[f"{name}, same time"] = report_tuned(make, steps)
    return columns


def print_tables(results):
    """A table of training losses and one of held-out losses, as means and standard errors."""
    columns = list(next(iter(results.values()))["losses"])
    for index, kind in enumerate(["Training loss", "Held-out loss"]):
        print(f"\n| {kind} |", " | ".join(columns), "| Step / AdamW's |")
        print("|---" * (len(columns) + 2) + "|")
        for name, result in results.items():
            losses = np.array([result["losses"][column] for column in columns])[..., index]
            means, errors = losses.mean(1), losses.std(1, ddof=1) / math.sqrt(len(SEEDS))
            cells = [f"{x:#.4g} ± {error:.1g}" for x, error in zip(means, errors, strict=True)]
            cells[means.argmin()] = f"**{cells[means.argmin()]}**"
            cost = result["seconds"]["Pretrained"] / result["seconds"]["AdamW"]
            print(f"| {name} | {' | '.join(cells)} | {cost:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--tasks", nargs="+")
    parser.add_argument("--only-time", action="store_true", help="leave the losses for later")
    options = parser.parse_args()
    suite = VALIDATION if options.validation else TEST
    print(machine(), flush=True)
    options.results.touch()

    def finished():
        return dict(map(json.loads, options.results.read_text().splitlines()))

    def record(name, result):
        with options.results.open("a") as file:
            print(json.dumps([name, result]), file=file)

    for name in options.tasks or suite:
        if name not in finished():
            record(name, {"seconds": measure_costs(*suite[name]())})
        result = finished()[name]
        if not (options.only_time or "losses" in result):
            losses = compare(*suite[name](), result["seconds"], TUNING_SEEDS.get(name, [0]))
            record(name, result | {"losses": losses})
        jax.clear_caches()
    if not options.only_time:
        print_tables({name: x for name, x in finished().items() if "losses" in x})


if __name__ == "__main__":
    main()
