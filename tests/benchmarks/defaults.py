"""Measures how the meta-trained loss depends on `sigma`, `step_scale` and `exp_scale`.

    python -m tests.benchmarks.defaults [--recipes NAME ...] [--seeds 10]

Each setting is varied alone, while the others have the constructors' defaults.
"""

import argparse
import inspect

import jax
import numpy as np

import lopt
from lopt.recipes.reading import read_recipe
from tests.benchmarks.outer_steps import Problem

RECIPES = ["quickstart", "adafactor-mlp", "hierarchical", "coordinate-rnn"]
VALUES = {
    "sigma": [0.01, 0.03, 0.1],
    "step_scale": [0.001, 0.01, 0.1],
    "exp_scale": [0.001, 0.01],
}


def defaults(recipe):
    """The default of each setting, under every path at which the recipe can set it."""
    table = read_recipe(recipe).table
    modules = {"meta": table["meta"]}
    modules |= {f"trainer.estimators.{k}": v for k, v in table["trainer"]["estimators"].items()}
    return {
        f"{path}.{name}": parameter.default
        for path, module in modules.items()
        for name, parameter in inspect.signature(getattr(lopt, module["type"])).parameters.items()
        if name in VALUES
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[10])
    options = parser.parse_args()
    for recipe in options.recipes:
        base, losses = defaults(recipe), {}
        for name, values in VALUES.items():
            for value in values if any(path.endswith(name) for path in base) else []:
                settings = {path: value if path.endswith(name) else x for path, x in base.items()}
                if str(settings) not in losses:
                    problem, outer = Problem(recipe, settings), lopt.default_outer_optimizer()
                    runs = [problem.run(outer, seed) for seed in options.seeds]
                    losses[str(settings)] = np.mean(runs)
                    jax.clear_caches()
                print(f"{recipe:16}{name:12}{value:<7}{losses[str(settings)]:.4f}", flush=True)


if __name__ == "__main__":
    main()
