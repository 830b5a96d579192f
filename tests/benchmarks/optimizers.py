"""Each learned optimizer's size and cost, and its loss before and after its recipe.

python -m tests.benchmarks.optimizers [RECIPE ...] [--adam-only]
"""

import argparse

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
import optax

import lopt
from lopt.recipes.reading import read_recipe
from lopt.recipes.sections import build_plan
from tests.benchmarks.apply import draw, our_side
from tests.benchmarks.timing import interleave, machine

RECIPES = [
    *("learnable-sgd", "learnable-momentum", "learnable-adam", "rate-controller"),
    *("adam-controller", "quickstart", "adafactor-mlp", "hierarchical", "coordinate-rnn"),
]
# A network of a million parameters, on which size and cost are measured.
SHAPES = [(700, 784), (700,), (700, 700), (700,), (10, 700), (10,)]


def count(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array)))


def loss_of(optimizer, task):
    return lopt.evaluate(optimizer, task, num_steps=100, num_seeds=16, key=jr.key(11)).loss.mean()


def tune_adam(task):
    """A learned optimizer knows the step, so Adam is tuned with schedules as well as without."""
    schedules = {
        "constant": lambda rate: rate,
        "with cosine decay": lambda rate: optax.cosine_decay_schedule(rate, 100),
        "with warm-up and cosine decay": lambda rate: optax.warmup_cosine_decay_schedule(
            rate / 5, rate, 4, 100
        ),
    }
    for name, schedule in schedules.items():
        tuned = lopt.tune(
            lambda rate, schedule=schedule: optax.adam(schedule(rate)),
            np.logspace(-3, 0, 7),
            task,
            num_steps=100,
            key=jr.key(10),
            refine=2,
        )
        loss = loss_of(tuned.optimizer, task)
        print(f"Adam at its best rate, {tuned.best:.3g}, {name}: {loss:.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipes", nargs="*", default=RECIPES)
    parser.add_argument("--adam-only", action="store_true", help="tune the baseline, and stop")
    options = parser.parse_args()
    lopt.use_cpu_cores()
    print(machine())
    tune_adam(build_plan(read_recipe(options.recipes[-1])).trainer.estimators[0].unroll.tasks)
    if options.adam_only:
        return
    grads = draw(SHAPES, 1, 0.01)
    adam = our_side(lopt.FromOptax(optax.adam(1e-3)), SHAPES, grads)
    for name in options.recipes:
        plan = build_plan(read_recipe(name))
        task = plan.trainer.estimators[0].unroll.tasks
        side = our_side(plan.meta, SHAPES, grads)
        seconds = interleave({"ours": side, "adam": adam})
        trained = lopt.run_recipe(name, overrides={"evaluation": False}, progress=False).meta
        print(
            f"{type(plan.meta).__name__:22}{count(plan.meta):6} meta-parameters, "
            f"{count(side.carry[1]) / count(grads):5.2f} floats a parameter, "
            f"{seconds['ours'] / seconds['adam']:5.1f} x Adam's update; {name} goes from "
            f"{loss_of(plan.meta, task):.3f} to {loss_of(trained, task):.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
