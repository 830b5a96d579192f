"""Puts a run's optimizer in the package: `python -m tests.ship RUN RECIPE NAME COMPUTE`."""

import hashlib
import json
import sys
from pathlib import Path

import lopt
from lopt.recipes.reading import read_recipe


def provenance(recipe):
    """What a pretraining recipe would make, by which a test knows which one made the weights."""
    table = read_recipe(recipe).table
    text = json.dumps(table | {"description": ""}, sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()
    return {
        "recipe": Path(recipe).stem,
        "recipe_sha256": digest,
        "seed": table["seed"],
        "step": table["steps"],
    }


if __name__ == "__main__":
    run, recipe, name, compute = sys.argv[1:]
    target = Path(lopt.__file__).parent / "_pretrained" / "weights" / f"{name}.eqx"
    optimizer = lopt.load(Path(run) / "optimizer.eqx")
    lopt.save(target, optimizer, notes=provenance(recipe) | {"compute": compute})
