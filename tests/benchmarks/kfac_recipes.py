"""K-FAC's two recipes against their tuned baselines.

python -m tests.benchmarks.kfac_recipes autoencoder   # against Adam, at equal wall time
python -m tests.benchmarks.kfac_recipes meta          # against the best constant rate and damping
"""

import argparse
import itertools
import time

import jax
import jax.random as jr
import numpy as np

import lopt
from lopt.recipes.jobs import build_job
from lopt.recipes.reading import read_recipe
from tests.benchmarks.timing import machine


def fit(overrides, seed, seconds=None):
    """Trains for the recipe's steps, or else for `seconds`. Compiling is not counted."""
    job = build_job(read_recipe("kfac-autoencoder", overrides))
    fitter, state = job.trainer, job.trainer.init(job.meta, jr.key(seed))
    jax.block_until_ready(fitter.step(state))
    start, spent = time.perf_counter(), 0.0
    while (spent < seconds) if seconds else (state.step < job.steps):
        state = jax.block_until_ready(fitter.step(state)[0])
        spent = time.perf_counter() - start
    model, task = fitter.model(state), fitter.task
    batches = [task.data.sample(jr.key(0), 10_000, split) for split in ("train", "test")]
    train, test = (float(task.loss(model, batch, jr.key(0))) for batch in batches)
    print(
        f"seed {seed}, {' '.join(overrides) or 'K-FAC'}: {int(state.step)} steps in {spent:.0f} s, "
        f"training loss {train:.1f}, test loss {test:.1f}",
        flush=True,
    )
    return train, spent


def autoencoder():
    seconds = fit([], seed=0)[1]
    grid = [
        [f'meta={{type="optax.adam", learning_rate={rate}}}', f"fit.task.batch_size={size}"]
        for size, rate in [*itertools.product([250], [3e-4, 1e-3, 3e-3]), (1000, 1e-3), (64, 1e-3)]
    ]
    best = min(grid, key=lambda overrides: fit(overrides, 0, seconds)[0])
    print("On a fresh seed:")
    fit(best, 1, fit([], seed=1)[1])


def meta():
    lopt.use_cpu_cores()
    job = build_job(read_recipe("kfac-meta"))
    unroll = job.trainer.estimators[0].unroll
    run = {"task": unroll.tasks, "num_steps": unroll.schedule.max_length}

    def constant(pair):
        return lopt.KFAC(
            jax.device_put(pair[0]), job.meta.momentum, jax.device_put(pair[1]), burn_in=0
        )

    grid = list(itertools.product(np.logspace(-2.5, 0.5, 13), np.logspace(-4, 0, 13)))
    tuned = lopt.tune(constant, grid, key=jr.key(10), **run)
    state = job.trainer.init(job.meta, jr.key(job.seed))
    for _ in range(job.steps):
        state, _ = job.trainer.step(state)
    rate, damping = tuned.best
    sides = {
        "first schedules": job.meta,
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
    {"autoencoder": autoencoder, "meta": meta}[parser.parse_args().recipe]()
    print(machine())


if __name__ == "__main__":
    main()
