"""Each learned optimizer's size, and the cost of its update.

python -m tests.benchmarks.optimizers [RECIPE ...]
"""

import argparse

import equinox as eqx
import jax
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipes", nargs="*", default=RECIPES)
    options = parser.parse_args()
    lopt.use_cpu_cores()
    print(machine())
    grads = draw(SHAPES, 1, 0.01)
    adam = our_side(lopt.FromOptax(optax.adam(1e-3)), SHAPES, grads)
    for name in options.recipes:
        plan = build_plan(read_recipe(name))
        side = our_side(plan.meta, SHAPES, grads)
        seconds = interleave({"ours": side, "adam": adam})
        print(
            f"{type(plan.meta).__name__:22}{count(plan.meta):6} meta-parameters, "
            f"{count(side.carry[1]) / count(grads):5.2f} floats a parameter, "
            f"{seconds['ours'] / seconds['adam']:5.1f} x Adam's update",
            flush=True,
        )


if __name__ == "__main__":
    main()
