"""`lopt.pretrained("kfac")`, untuned, beside tuned K-FAC and tuned AdamW.

    python -m tests.benchmarks.learned_kfac RESULTS.jsonl [--validation] [--tasks NAME ...]

A run's score is its final model's loss on 32 fresh training batches. Baselines are tuned on seed 0,
and every column is then the mean over seeds 1 to 3. Finished tasks are read from the results file.
Run it on one core, with `taskset`, so that the times per step can be compared.

- "K-FAC" has momentum 0.9, the best of a 5 by 5 grid of rate and damping, and the best of several
  bounds on the step, which is chosen before the grid and again after it.
- "Decayed" is the same with its whole step falling linearly to zero, and its length tuned again.
- "AdamW" has warm-up and linear decay, and its rate is tuned until neither neighbour is better. It
  runs for as many steps as K-FAC does, and again for as many seconds.
"""

import argparse
import itertools
import json
import math
import time
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax

import lopt
from lopt.unrolls import descent
from tests.benchmarks.kfac_tasks import TEST, VALIDATION
from tests.benchmarks.timing import machine

RATES, DAMPINGS = (0.003, 0.01, 0.03, 0.1, 0.3), (1e-4, 1e-3, 1e-2, 1e-1, 1.0)
BOUNDS, SEEDS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0), (1, 2, 3)


class Tuned(lopt.AbstractOptimizer):
    """K-FAC with the controller's burn-in. Its settings are arrays, so that it compiles once."""

    settings: jax.Array  # the rate, damping and bound, a multiple of the step, and how far it falls

    def init(self, params, **extra):
        return lopt.KFAC(momentum=0.9, burn_in=3).init(params, **extra), extra["num_steps"]

    def update(self, grads, state, params, **extra):
        rate, damping, bound, length, decay = self.settings
        length *= 1 - decay * state[0].calls / state[1]
        given = {"rate": length * rate, "damping": damping, "norm_constraint": length**2 * bound}
        kfac = lopt.KFAC(momentum=0.9, burn_in=3)
        updates, after = kfac.update(grads, state[0], params, **extra, **given)
        return updates, (after, state[1])


class AdamW(lopt.AbstractOptimizer):
    rate: jax.Array

    def init(self, params, **extra):
        return optax.adamw(1.0).init(params), jnp.zeros(()), extra["num_steps"]

    def update(self, grads, state, params, **extra):
        inner, t, length = state
        rate = self.rate * jnp.minimum((t + 1) / (0.05 * length), 1) * (1 - t / length)
        updates, inner = optax.adamw(1.0, b2=0.95, weight_decay=0.01).update(grads, inner, params)
        return jax.tree.map(lambda x: rate * x, updates), (inner, t + 1, length)


@eqx.filter_jit(donate="all-except-first")
def _step(fixed, state, t):
    optimizer, task, key = fixed
    return descent.step(optimizer, task, state, jr.fold_in(key, t))[0], t + 1


@eqx.filter_jit
def _batch_loss(task, state, key):
    batch, model = task.batch(key, "train"), state.copy_model()
    return task.forward(model, state.model_state, batch, key, step=state.step, inference=False)[0]


def run(optimizer, task, num_steps, seed):
    """The final loss, which is infinite if the run diverged, and the seconds for a step."""
    key = jr.key(seed)
    state = eqx.filter_jit(descent.start)(optimizer, task, jnp.int32(num_steps), key)
    state, t = jax.block_until_ready(_step((optimizer, task, key), state, jnp.int32(0)))
    start = time.perf_counter()
    for _ in range(num_steps - 1):
        state, t = _step((optimizer, task, key), state, t)
    jax.block_until_ready(state)
    seconds = (time.perf_counter() - start) / (num_steps - 1)
    loss = np.mean([_batch_loss(task, state, key) for key in jr.split(jr.key(99), 32)])
    return float(loss) if np.isfinite(loss) else math.inf, seconds


def climb(score, start, factor):
    """Multiplies or divides `start` by `factor` for as long as that lowers the score."""
    best = 0
    for direction in 1, -1:
        while score(start * factor ** (best + direction)) < score(start * factor**best):
            best += direction
    return start * factor**best


def compare(task, num_steps):
    def report(optimizer, steps, setting=None):
        losses, seconds = zip(*(run(optimizer, task, steps, seed) for seed in SEEDS), strict=True)
        return {"losses": losses, "seconds": min(seconds), "steps": steps, "setting": setting}

    scores = {}

    def score(optimizer, steps=num_steps):
        name = type(optimizer), steps, *np.ravel(jax.tree.leaves(optimizer)).tolist()
        if name not in scores:
            scores[name] = run(optimizer, task, steps, 0)[0]
        return scores[name]

    def kfac(rate, damping, bound, length=1.0, decay=0.0):
        return Tuned(jnp.array([rate, damping, bound, length, decay]))

    result = {"Pretrained": report(lopt.pretrained("kfac"), num_steps)}
    bound = min(BOUNDS, key=lambda bound: score(kfac(0.03, 1e-2, bound)))
    pair = min(itertools.product(RATES, DAMPINGS), key=lambda pair: score(kfac(*pair, bound)))
    best = *pair, climb(lambda bound: score(kfac(*pair, bound)), bound, 10)
    result["K-FAC"] = report(kfac(*best), num_steps, best)
    length = climb(lambda length: score(kfac(*best, length, 1.0)), 2.0, 2)
    result["Decayed"] = report(kfac(*best, length, 1.0), num_steps, length)
    rate, steps = 3e-3, num_steps
    for name in "AdamW, same steps", "AdamW, same time":
        rate = climb(lambda rate, steps=steps: score(AdamW(jnp.float32(rate)), steps), rate, 2)
        result[name] = report(AdamW(jnp.float32(rate)), steps, rate)
        steps = round(num_steps * result["Pretrained"]["seconds"] / result[name]["seconds"])
    return result


def print_table(results):
    columns = list(next(iter(results.values())))
    print("| Task |", " | ".join(columns), "| Pretrained / K-FAC | Step / AdamW's |")
    print("|---" * (len(columns) + 3) + "|")
    for name, result in results.items():
        means = [np.mean(result[column]["losses"]) for column in columns]
        cells = [f"**{mean:.4g}**" if mean == min(means) else f"{mean:.4g}" for mean in means]
        cost = result["Pretrained"]["seconds"] / result["AdamW, same steps"]["seconds"]
        print(f"| {name} | {' | '.join(cells)} | {means[0] / means[1]:.2f} | {cost:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--tasks", nargs="+")
    options = parser.parse_args()
    suite = VALIDATION if options.validation else TEST
    print(machine(), flush=True)
    options.results.touch()

    def finished():
        return dict(map(json.loads, options.results.read_text().splitlines()))

    for name in options.tasks or suite:
        if name not in finished():
            line = json.dumps([name, compare(*suite[name]())])
            with options.results.open("a") as file:
                print(line, file=file)
    print_table({name: finished()[name] for name in suite if name in finished()})


if __name__ == "__main__":
    main()
