"""Each estimator's bias, result and memory on the quickstart's problem.

python -m tests.benchmarks.estimators [bias] [result] [memory]

Windowed estimators advance 16 problems by 20 steps in a call, and full ones 4 problems by 100.
All else is the quickstart's.
"""

import argparse
import time

import jax
import jax.random as jr
import numpy as np

import lopt
from lopt.recipes.reading import read_recipe
from lopt.recipes.sections import build_plan
from tests.benchmarks.timing import machine
from tests.estimators.support import ALL, EVOLVING, WINDOWED, flat, make

SEEDS = (1, 2, 3)
SECONDS = 12


def quickstart(seed):
    """The optimizer as that seed draws it, and the unroll."""
    plan = build_plan(read_recipe("quickstart", seed=seed))
    return plan.meta, plan.trainer.estimators[0].unroll


def estimator_of(kind, unroll, sigma):
    return make(kind, unroll, num_tasks=16 if kind in WINDOWED else 4, window=20, sigma=sigma)


def bias():
    """At the first weights, where backprop through whole episodes gives the exact gradient."""
    shares, unroll = {kind.__name__: [] for kind in ALL}, quickstart(0)[1]
    for seed in SEEDS:
        meta = quickstart(seed)[0]
        exact = estimator_of(lopt.FullBackprop, unroll, sigma=0.01)
        truth = flat(lopt.gradient_variance(exact, meta, key=jr.key(100 + seed), num_calls=8).mean)
        for kind in ALL:
            found = lopt.gradient_variance(
                estimator_of(kind, unroll, sigma=0.01),
                meta,
                key=jr.key(seed),
                num_seeds=4,
                num_calls=60 if kind in EVOLVING else 15,
            )
            shares[kind.__name__].append(flat(found.mean) @ truth / (truth @ truth))
    for name, found in shares.items():
        print(f"{name:18} share of the true gradient {np.round(found, 2)}")


def result():
    """The mean loss on fresh seeds after `SECONDS` of meta-training, without compiling."""
    unroll = quickstart(0)[1]

    def train(trainer, seed):
        state = trainer.init(quickstart(seed)[0], jr.key(seed))
        jax.block_until_ready(trainer.step(state))
        start = time.perf_counter()
        while time.perf_counter() - start < SECONDS:
            state = jax.block_until_ready(trainer.step(state)[0])
        run = {"num_steps": 100, "num_seeds": 8, "key": jr.key(11)}
        return float(lopt.evaluate(state.meta, unroll.tasks, **run).loss.mean())

    for kind in ALL:
        trainer = lopt.Trainer(estimator_of(kind, unroll, sigma=0.03))
        losses = ", ".join(f"{train(trainer, seed):.3f}" for seed in SEEDS)
        print(f"{kind.__name__:18} {losses}", flush=True)


def memory():
    meta, unroll = quickstart(0)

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
    parts = {"bias": bias, "result": result, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default, all")
    names = parser.parse_args().parts or parts
    lopt.use_cpu_cores()
    print(machine())
    for name in names:
        parts[name]()


if __name__ == "__main__":
    main()
