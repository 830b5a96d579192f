"""How many outer steps each bundled recipe needs to reach the loss that it reaches with Adam.

    python -m tests.benchmarks.outer_steps [--recipes NAME ...] [--seeds 3]

Each recipe first runs to its end as `recipes/with-adam` has it. The target is the median of its
final losses over the seeds, plus 1%, which is the noise of a run that has converged. Today's recipe
is then scored at every thirtieth of that length, until its median is at or below the target. A
recipe that still names its outer optimizer is tried without it.
"""

import argparse
import statistics

import lopt
from lopt.recipes.reading import bundled_recipes, read_recipe
from lopt.recipes.sections import build_plan
from lopt.runs.compiled import CompiledTrainer
from tests.benchmarks.meta_objective import scorer

# The default's constants were chosen on these, with other seeds.
CHOSEN_ON = ["adam-controller", "hierarchical", "learnable-adam", "quickstart", "rosenbrock"]
RECIPES = [name for name in bundled_recipes() if not name.startswith(("pretrain", "kfac-auto"))]


def start(recipes):
    """A run at step 0 for each of the recipes, which differ only in their seeds."""
    plans = [build_plan(recipe) for recipe in recipes]
    compiled = CompiledTrainer(plans[0])
    runs = [compiled.for_plan(plan) for plan in plans]
    for run, plan in zip(runs, plans, strict=True):
        run.start(plan.meta)
    return runs


def share_of_steps(name, seeds):
    recipes = [read_recipe(name, seed=seed).with_adam() for seed in range(seeds)]
    steps, score = recipes[0].table["steps"], scorer(build_plan(recipes[0]).trainer)

    def median_at(step, runs):
        for run in runs:
            run.advance(step - run.step)
        return statistics.median(score(run.state.meta) for run in runs)

    runs = start(recipes)
    first, last = median_at(0, runs), median_at(steps, runs)
    target = 1.01 * last
    recipes = [read_recipe(name, seed=seed) for seed in range(seeds)]
    for recipe in recipes:
        recipe.table["trainer"].pop("outer_optimizer", None)
    runs, reached, curve = start(recipes), None, {}
    for part in range(1, 31):
        curve[part] = median_at(steps * part // 30, runs)
        reached = reached or (part if curve[part] <= target else None)
        if reached and part >= 10:
            break
    share = reached / 30 if reached else float("inf")
    print(
        f"{name + '*' * (name in CHOSEN_ON):28}{steps:6}{first:10.4g}{last:10.4g}"
        f"{curve[10]:10.4g}{share:7.2f}",
        flush=True,
    )
    return share


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    lopt.use_cpu_cores()
    print("Recipe (*: chosen on), steps, first loss, last loss, default's at a third, its share")
    shares = [share_of_steps(name, options.seeds) for name in options.recipes]
    print(f"The median share of the steps is {statistics.median(shares):.2f}.")


if __name__ == "__main__":
    main()
