"""Compares the default outer optimizer with Adam at its best rate, on every kind of `meta`.

    python -m tests.benchmarks.outer_steps --folder DIR [--problems NAME ...] [--seeds 0 1 2]

Adam's gradients are clipped, and its rate decays to zero along a cosine. Its rates are half a
decade apart. The search walks from a first guess until the mean loss over the seeds is worse on
both sides. Each run is scored on fresh problems, and is kept in the folder, so that a second call
goes on from the first. A problem that diverges there scores twice the loss of the first `meta`.

The share is the part of its steps that the default needs to come within 1% of Adam's final loss.
"""

import argparse
import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax

import lopt
from lopt.parallel.problems import use_mesh
from lopt.parallel.rewriting import adapt_to_cpu
from lopt.recipes.reading import bundled_recipes, read_recipe
from lopt.recipes.sections import build_plan
from tests.benchmarks.kinds_of_meta import KINDS
from tests.benchmarks.meta_objective import scorer

# The default's constants were chosen on these, with other seeds.
CHOSEN_ON = [
    *("quickstart", "learnable-adam", "rosenbrock", "lorenz", "influence-balancing-endless"),
    *("plain-rate", "log-schedule", "backprop", "controller-gains", "adafactor-mlp"),
    *("first-weights", "adam-controller", "example-weights"),
]
# These make shipped weights, or do not meta-train.
_LEFT_OUT = "pretrain", "kfac-autoencoder"
RECIPES = [name for name in bundled_recipes() if not name.startswith(_LEFT_OUT)]
NUM_SCORES = 10


class Problem:
    """A recipe or another kind of `meta`, whose estimators are compiled once for all its runs."""

    def __init__(self, name, overrides=()):
        self.name, self.overrides = name, overrides
        self.trainer, first, self.steps = self.build(0)
        is_network = sum(x.size for x in jax.tree.leaves(eqx.filter(first, eqx.is_array))) > 100
        self.first_guess = -4 if is_network else -2
        count = 256 if name in {*KINDS, "rosenbrock"} - {"backprop"} else 16
        self.score = scorer(self.trainer, count, 2 * scorer(self.trainer, count)(first))

    def build(self, seed):
        if self.name in KINDS:
            estimator, meta, steps = KINDS[self.name](seed)
            return lopt.Trainer(estimator), meta, steps
        plan = build_plan(read_recipe(self.name, self.overrides, seed=seed))
        return plan.trainer, plan.meta, plan.steps

    def run(self, outer_optimizer, seed, num_scores=1):
        """The score of `meta` at even intervals, the last of them at the run's end."""
        learner, estimators = lopt.Learner(outer_optimizer), self.trainer.estimators
        state, key = learner.init(self.build(seed)[1]), jr.key(seed)
        problems = [each.init(state.meta, jr.fold_in(key, i)) for i, each in enumerate(estimators)]
        scores = []
        for step in range(1, self.steps + 1):
            estimates, problems = _estimate(self.trainer, state.meta, problems, state.step, key)
            state = jax.block_until_ready(learner.update(state, estimates))
            if step * num_scores // self.steps > len(scores):
                scores.append(self.score(state.meta))
        return scores


@eqx.filter_jit
@adapt_to_cpu
def _estimate(trainer, meta, problems, step, key):
    with use_mesh(trainer.mesh):
        pairs = zip(trainer.estimators, problems, strict=True)
        found = [each.estimate(meta, state, step, key) for each, state in pairs]
    return [estimate for estimate, _ in found], [state for _, state in found]


def adam(rate, steps):
    schedule = optax.cosine_decay_schedule(rate, steps)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))


def remembered(file, run):
    if not file.exists():
        file.write_text(json.dumps(run()))
    return json.loads(file.read_text())


def tune_adam(problem, seeds, folder):
    """Adam's best rate, and its final loss on each seed. Rate number n is 10^(n/2)."""

    def losses(number):
        optimizer = adam(10 ** (number / 2), problem.steps)
        return [
            remembered(
                folder / f"{problem.name} adam{number} {seed}.json",
                lambda seed=seed: problem.run(optimizer, seed),
            )[-1]
            for seed in seeds
        ]

    best = problem.first_guess
    while True:
        # Of rates that all diverge, the lowest is taken.
        found = min((best - 1, best, best + 1), key=lambda number: np.mean(losses(number)))
        if found == best:
            return 10 ** (best / 2), losses(best)
        best = found


def compare(problem, seeds, folder):
    rate, theirs = tune_adam(problem, seeds, folder)
    optimizer = lopt.default_outer_optimizer()
    curves = [
        remembered(
            folder / f"{problem.name} default {seed}.json",
            lambda seed=seed: problem.run(optimizer, seed, NUM_SCORES),
        )
        for seed in seeds
    ]
    ours, target = np.mean(curves, axis=0), np.mean(theirs)
    is_reached = ours <= 1.01 * target
    share = (1 + is_reached.argmax()) / NUM_SCORES if is_reached.any() else jnp.inf
    print(
        f"{problem.name + '*' * (problem.name in CHOSEN_ON):30}{rate:8.1g}{target:11.4g}"
        f"{ours[-1]:11.4g}{ours[-1] / target:8.3f}{share:7.2f}  "
        + " ".join(f"{curve[-1]:.4g}" for curve in curves),
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = [*RECIPES, *KINDS]
    parser.add_argument("--problems", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--folder", type=Path, required=True)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    print("Problem (*: chosen on), Adam's rate and loss, the default's loss, ratio, share, seeds")
    for name in options.problems:
        compare(Problem(name), options.seeds, options.folder)
        jax.clear_caches()


if __name__ == "__main__":
    main()
