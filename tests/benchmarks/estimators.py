"""Each estimator's bias, variance and time to target on the quickstart's problem.

python -m tests.benchmarks.estimators [gradients] [target] [memory]

Windowed estimators advance 16 problems by 20 steps in a call, and full ones 4 problems by 100.
All else is the quickstart's, the outer optimizer included.
"""

import argparse
import math
import statistics
import time

import jax
import jax.random as jr
import numpy as np
import optax

import lopt
from lopt.recipes.reading import read_recipe
from lopt.recipes.sections import build_plan
from tests.benchmarks.timing import interleave, machine
from tests.estimators.support import ALL, EVOLVING, WINDOWED, flat, make

SEEDS = (1, 2, 3)
LIMIT_SECONDS = 45


def quickstart(seed):
    """The optimizer as that seed draws it, the unroll, and the outer optimizer."""
    plan = build_plan(read_recipe("quickstart", seed=seed))
    return plan.meta, plan.trainer.estimators[0].unroll, plan.trainer.learner.outer_optimizer


def estimator_of(kind, unroll):
    return make(kind, unroll, num_tasks=16 if kind in WINDOWED else 4, window=20, sigma=0.01)


def gradients():
    """At the first weights, where backprop through whole episodes gives the exact gradient."""
    rows, calls = {kind: [] for kind in ALL}, {}
    _, unroll, outer = quickstart(0)
    for seed in SEEDS:
        meta = quickstart(seed)[0]
        exact = estimator_of(lopt.FullBackprop, unroll)
        exact = lopt.gradient_variance(exact, meta, key=jr.key(100 + seed), num_calls=8)
        truth = flat(exact.mean)
        for kind in ALL:
            found = lopt.gradient_variance(
                estimator_of(kind, unroll),
                meta,
                key=jr.key(seed),
                num_seeds=4,
                num_calls=60 if kind in EVOLVING else 15,
            )
            along = flat(found.mean) @ truth / (truth @ truth)
            rows[kind].append((along, found.variance / (truth @ truth)))
    for kind in ALL:
        trainer = lopt.Trainer(estimator_of(kind, unroll), outer)
        state = trainer.init(meta, jr.key(0))
        for _ in range(5):
            state, _ = trainer.step(state)
        calls[kind] = lambda trainer=trainer, state=state: trainer.step(state)
    for kind, seconds in interleave(calls).items():
        along, variance = np.array(rows[kind]).T
        print(
            f"{kind.__name__:18}{1e3 * seconds:5.0f} ms a call; share of the gradient "
            f"{along.round(2)}; relative variance after a second {(variance * seconds).round(4)}"
        )


def target():
    _, unroll, outer = quickstart(0)
    run = {"num_steps": 100, "num_seeds": 8}
    grid = np.logspace(-3, 0, 7)
    adam = lopt.tune(optax.adam, grid, unroll.tasks, key=jr.key(10), refine=2, **run)

    def score(optimizer):
        return float(lopt.evaluate(optimizer, unroll.tasks, key=jr.key(11), **run).loss.mean())

    goal = 0.85 * score(adam.optimizer)
    print(f"The target is {goal:.4f}, 15% below Adam at the rate {adam.best:.3g}.")
    for kind in ALL:
        trainer = lopt.Trainer(estimator_of(kind, unroll), outer)
        ends = [race(trainer, quickstart(seed)[0], seed, score, goal) for seed in SEEDS]
        shown = [f"{s:.0f} s" if loss <= goal else f"not reached ({loss:.3f})" for s, loss in ends]
        median = statistics.median(s if loss <= goal else math.inf for s, loss in ends)
        print(f"{kind.__name__:18} median {median:.0f} s: {', '.join(shown)}", flush=True)


def race(trainer, meta, seed, score, goal):
    """The seconds of training, without compiling and scoring, and the best score in them."""
    state, seconds, best = trainer.init(meta, jr.key(seed)), 0.0, math.inf
    jax.block_until_ready(trainer.step(state))
    while seconds < LIMIT_SECONDS and best > goal:
        start = time.perf_counter()
        while time.perf_counter() - start < 1:
            state, _ = trainer.step(state)
        jax.block_until_ready(state)
        seconds += time.perf_counter() - start
        best = np.fmin(best, score(state.meta))
    return seconds, best


def memory():
    meta, unroll, _ = quickstart(0)

    def sizes(kind, length, **settings):
        episodes = lopt.InnerTraining(unroll.tasks, lopt.ConstantSchedule(length))
        estimator = make(kind, episodes, num_tasks=1, window=length, **settings)
        state = estimator.init(meta, jr.key(0))
        call = jax.jit(lambda state, key: estimator.estimate(meta, state, 0, key))
        use = call.lower(state, jr.key(0)).compile().memory_analysis()
        return use.temp_size_in_bytes, sum(x.nbytes for x in jax.tree.leaves(state))

    carry = sizes(lopt.TruncatedBackprop, 100)[1]
    print(f"One carry is {carry / 1e3:.1f} kB.")
    for kind, settings in [*((kind, {}) for kind in ALL), (lopt.FullBackprop, {"remat": False})]:
        short, long = (sizes(kind, length, **settings)[0] for length in (100, 1000))
        print(
            f"{kind.__name__:18}{settings or ''} {short / 1e6:.2f} MB at 100 steps, "
            f"{long / 1e6:.2f} MB at 1,000: {(long - short) / 900 / carry:.3f} carries a step"
        )


def main():
    parts = {"gradients": gradients, "target": target, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default, all")
    names = parser.parse_args().parts or parts
    lopt.use_cpu_cores()
    print(machine())
    for name in names:
        parts[name]()


if __name__ == "__main__":
    main()
