"""The schedules that the `kfac-meta` recipe learns, against the best constant rate and damping.

python -m tests.benchmarks.kfac_schedules
"""

import itertools

import jax
import jax.random as jr
import numpy as np

import lopt
from lopt.recipes.reading import read_recipe
from lopt.recipes.sections import build_plan


def main():
    lopt.use_cpu_cores()
    plan = build_plan(read_recipe("kfac-meta"))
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


if __name__ == "__main__":
    main()
