"""K-FAC's two recipes against their tuned baselines.

python -m tests.benchmarks.kfac_recipes autoencoder   # against Adam, at equal wall time
python -m tests.benchmarks.kfac_recipes meta          # against the best constant rate and damping
"""

import argparse
import functools
import itertools
import math
import time

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
import optax

import lopt
from lopt.recipes.reading import read_recipe
from lopt.recipes.sections import build_plan
from tests.benchmarks.timing import machine

FIRST_BATCH_SIZE, FIRST_RATE = 256, 1e-3


@eqx.filter_jit
def loss_on(task, model, split):
    return task.loss(model, task.data.sample(jr.key(0), 10_000, split), jr.key(0))


def report(label, task, model, steps, seconds):
    """Prints a run's losses, and returns the training loss, which is infinite if it diverged."""
    train, test = (float(loss_on(task, model, split)) for split in ("train", "test"))
    print(
        f"  {label}: {steps} steps in {seconds:.0f} s, "
        f"training loss {train:.1f}, test loss {test:.1f}",
        flush=True,
    )
    return train if math.isfinite(train) else math.inf


def fit_kfac(plan, seed):
    """Runs the recipe, and returns the seconds that it took without compiling."""
    fitter, state = plan.trainer, plan.trainer.init(plan.meta, jr.key(seed))
    jax.block_until_ready(fitter.step(state))
    start = time.perf_counter()
    for _ in range(plan.steps):
        state = jax.block_until_ready(fitter.step(state)[0])
    seconds = time.perf_counter() - start
    report("K-FAC", fitter.task, fitter.model(state), plan.steps, seconds)
    return seconds


@eqx.filter_jit(donate="all-except-first")
def adam_step(constants, model, state, rate):
    task, key, batch_size = constants
    key = jr.fold_in(key, state.count)
    grads = eqx.filter_grad(task.loss)(model, task.data.sample(key, batch_size), key)
    updates, state = optax.scale_by_adam().update(grads, state)
    return eqx.apply_updates(model, jax.tree.map(lambda u: -rate * u, updates)), state


def fit_adam(task, seed, seconds, batch_size, rate):
    """Trains with Adam for `seconds`, without compiling, and returns the training loss.

    The rate warms up over the first twentieth of the time and decays as a cosine, by the clock,
    since the number of steps is not known beforehand. The loop is not the recipe's, which copies
    the model and the state at every step: that would be much of a step as short as Adam's.
    """
    model_key, steps_key = jr.split(jr.key(seed))
    model, constants = task.init(model_key), (task, steps_key, batch_size)
    state = optax.scale_by_adam().init(eqx.filter(model, eqx.is_inexact_array))

    def step(model, state, rate):
        return jax.block_until_ready(adam_step(constants, model, state, np.float32(rate)))

    # Placed as the step's results will be, or the second step would compile again.
    model, state = step(*eqx.filter_shard((model, state), task.data.x.sharding), 0)
    start = time.perf_counter()
    while (share := (time.perf_counter() - start) / seconds) < 1:
        scale = min(20 * share, (1 + math.cos(math.pi * share)) / 2)
        model, state = step(model, state, rate * scale)
    label = f"Adam, batch {batch_size}, peak rate {rate:g}"
    return report(label, task, model, int(state.count) - 1, seconds)


def descend(loss, point, neighbours):
    """Moves to a better neighbour until none is better, so the result is at no grid's edge."""
    loss = functools.cache(loss)
    while better := next((p for p in neighbours(*point) if loss(*point) > loss(*p)), None):
        point = better
    return point


def autoencoder(options):
    def each_way(size, rate):
        return [(size, 2 * rate), (size, rate / 2), (max(1, size // 2), rate), (2 * size, rate)]

    def less_noisy(size, rate):
        """The ways in which a run that is longer than the search's tends to do better."""
        return [(2 * size, rate), (size, rate / 2)]

    plan = build_plan(read_recipe("kfac-autoencoder", options.set))
    task = plan.trainer.task
    print("Seed 1:")
    seconds = fit_kfac(plan, seed=1)
    print("The search, on seed 0:")
    short_run = functools.partial(fit_adam, task, 0, options.search_share * seconds)
    found = descend(short_run, (FIRST_BATCH_SIZE, FIRST_RATE), each_way)
    print("Seed 1, for as long as K-FAC:")
    whole_run = functools.partial(fit_adam, task, 1, seconds)
    size, rate = descend(whole_run, found, less_noisy)
    print(f"Adam is best with batch {size} and peak rate {rate:g}.")


def meta(options):
    lopt.use_cpu_cores()
    plan = build_plan(read_recipe("kfac-meta", options.set))
    unroll = plan.trainer.estimators[0].unroll
    run = {"task": unroll.tasks, "num_steps": unroll.schedule.max_length}

    def constant(pair):
        return lopt.KFAC(
            jax.device_put(pair[0]), plan.meta.momentum, jax.device_put(pair[1]), burn_in=0
        )

    rates, dampings = np.logspace(-2.5, 0.5, 13), np.logspace(-4, 0, 13)
    grid = list(itertools.product(rates, dampings))
    tuned = lopt.tune(constant, grid, key=jr.key(10), **run)
    rate, damping = tuned.best
    if rate in rates[[0, -1]] or damping in dampings[[0, -1]]:
        raise SystemExit(f"The best pair, {rate:.3g} and {damping:.3g}, is at the grid's edge.")
    state = plan.trainer.init(plan.meta, jr.key(plan.seed))
    for _ in range(plan.steps):
        state, _ = plan.trainer.step(state)
    sides = {
        "first schedules": plan.meta,
        f"best of {len(grid)} pairs, rate {rate:.3g} and damping {damping:.3g}": tuned.optimizer,
        "learned schedules": state.meta,
    }
    for name, optimizer in sides.items():
        losses = lopt.evaluate(optimizer, num_seeds=32, key=jr.key(11), **run).loss.mean(axis=1)
        print(f"{name}: {losses.mean():.4f} ± {losses.std(ddof=1) / len(losses) ** 0.5:.4f}")
    print(
        "rate", np.exp(state.meta.rate.log_values), "damping", np.exp(state.meta.damping.log_values)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipe", choices=["autoencoder", "meta"])
    parser.add_argument("--set", action="append", default=[], help="overrides a key of the recipe")
    parser.add_argument(
        "--search-share", type=float, default=0.1, help="a trial of Adam's, over K-FAC's time"
    )
    options = parser.parse_args()
    {"autoencoder": autoencoder, "meta": meta}[options.recipe](options)
    print(machine())


if __name__ == "__main__":
    main()
