"""The recipe `adamw-schedule` against random search, at equal inner steps.

    python -m tests.benchmarks.hyperparameters [--tasks NAME ...] [--seeds 0 1 2]

Both tune five knots of AdamW's rate and its weight decay, on validation loss. Random search draws
each log-uniformly, from 1e-4 to 1 and from 1e-3 to 10, and the recipe starts at the centre of that.
It spends its runs in two ways, on one seed for each draw and on four, and is credited with
whichever ends better. The figures are test losses, as means over fresh seeds.

The recipe's settings were chosen on its own task, `digits`.
"""

import argparse

import equinox as eqx
import jax.random as jr
import numpy as np

import lopt
from lopt.evaluation.seeds import MultiSeedRunner
from lopt.recipes.reading import read_recipe
from lopt.recipes.sections import build_plan


def network(kind, name, **data):
    return {
        "type": kind,
        "data": {"type": "datasets.load", "name": name, **data},
        "hidden": [64],
        "batch_size": 64,
    }


TASKS = {
    "digits": network("ImageMLP", "digits"),
    "breast-cancer": network("ImageMLP", "breast-cancer"),
    "diabetes": network("RegressionMLP", "diabetes"),
    "fashion-mnist": network("ImageMLP", "fashion-mnist", size=8),
}
DECADES, NUM_TEST_SEEDS = 2, 32


def random_search(centre, runner, num_draws, seed):
    """The draw with the lowest validation loss. Each is `centre`, moved by up to `DECADES`."""
    rng = np.random.default_rng([seed, num_draws])

    def draw():
        moved = {
            name: (x + np.log(10) * rng.uniform(-DECADES, DECADES, x.shape)).astype(np.float32)
            for name, x in centre.weights.items()
        }
        return eqx.tree_at(lambda meta: meta.weights, centre, moved)

    def score(meta):
        loss = runner.run(meta, jr.key(seed)).final["valid"]["loss"].mean()
        return np.nan_to_num(loss, nan=np.inf)

    return min((draw() for _ in range(num_draws)), key=score)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS)[1:])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], help="a change to the recipe")
    options = parser.parse_args()
    for name in options.tasks:
        recipe = read_recipe(
            "adamw-schedule", {"trainer.estimators.task.unroll.tasks": TASKS[name]}
        )
        plan = build_plan(recipe.with_overrides(options.set))
        [estimator] = plan.trainer.estimators
        task, length = estimator.unroll.tasks, estimator.unroll.schedule.length
        num_runs = 2 * estimator.num_tasks * plan.steps // estimator.calls_per_episode
        tester = MultiSeedRunner(task, length, NUM_TEST_SEEDS, splits=["test"])
        searchers = [MultiSeedRunner(task, length, count, splits=["valid"]) for count in (1, 4)]
        for seed in options.seeds:
            found = [
                lopt.run(plan.trainer, plan.meta, steps=plan.steps, seed=seed, progress=False).meta
            ]
            found += [random_search(plan.meta, x, num_runs // x.num_seeds, seed) for x in searchers]
            ours, *theirs, start = (
                np.asarray(tester.run(meta, jr.key(2**20)).final["test"]["loss"])
                for meta in [*found, plan.meta]
            )
            best = min(theirs, key=np.mean)
            error = np.std(ours - best, ddof=1) / np.sqrt(NUM_TEST_SEEDS)
            print(
                f"{name}, seed {seed}, {num_runs} runs: "
                f"from {start.mean():.4f} to {ours.mean():.4f}; "
                f"random search {theirs[0].mean():.4f} and {theirs[1].mean():.4f}; "
                f"difference {np.mean(ours - best):+.4f} ± {error:.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
