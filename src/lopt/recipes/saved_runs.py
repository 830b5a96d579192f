"""Finds the optimizers and the tasks that `lopt evaluate` was given. Nothing here imports JAX."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lopt._internal.checks import UserError
from lopt._pretrained.shipped import resolve_weights
from lopt.recipes.reading import Recipe, bundled_recipes, read_recipe
from lopt.recipes.stored_recipes import with_original_defaults
from lopt.storage.run_files import OPTIMIZER, RECIPE, short_names, suggest_inner_run

_DEFAULT_BASELINES = ["sgd", "adam", "adamw", "muon"]


def find_optimizers(sources: Sequence[Path]) -> dict[str, Path]:
    """The file that each source stands for, under a name that distinguishes it from the others."""
    found = {}
    for source in sources:
        file = resolve_weights(source)
        if file != source:  # The name of pretrained weights.
            found[str(source)] = file
    files = [_optimizer_file(source) for source in sources if str(source) not in found]
    named_by = [file.parent if file.name == OPTIMIZER else file for file in files]
    for name, file in zip(short_names(named_by), files, strict=True):
        # A bare "best.eqx" would not say which run it is from.
        is_bare = name == file.name and recipe_of(file) is not None
        found[f"{file.resolve().parent.name}/{name}" if is_bare else name] = file
    return found


def find_tasks(
    given: str | None, files: Sequence[Path], overrides: Sequence[str], settings: Mapping[str, Any]
) -> Recipe:
    """The recipe whose tasks to use, with the flags' `settings` put in its `[evaluation]`."""
    if given is None:
        source = next(filter(None, map(recipe_of, files)), None)
        if source is None:
            raise UserError(
                "There is no run to take the tasks from: one that `lopt.run` made has no recipe. "
                "Name them with --tasks: a TOML file, a run's folder, or a bundled recipe such as "
                "quickstart."
            )
    elif given not in bundled_recipes() and (Path(given) / RECIPE).is_file():
        source = Path(given) / RECIPE
    else:
        source = given
    recipe = with_original_defaults(read_recipe(source, overrides))
    evaluation = recipe.table.get("evaluation", {})
    evaluation = {} if isinstance(evaluation, bool) else evaluation
    if not isinstance(evaluation, dict):
        return recipe  # Building it reports this.
    # A recipe may list only a few baselines, so that its run ends quickly. `lopt evaluate` adds the
    # default ones, unless the user has overridden the list.
    listed = evaluation.get("baselines", [])
    if ("evaluation", "baselines") not in recipe.overridden and isinstance(listed, list):
        others = [name for name in listed if name not in _DEFAULT_BASELINES]
        evaluation = evaluation | {"baselines": _DEFAULT_BASELINES + others}
    table = recipe.table | {"evaluation": evaluation | dict(settings)}
    keys_set = [("evaluation", name) for name in settings]
    return dataclasses.replace(recipe, table=table, overridden=(*recipe.overridden, *keys_set))


def recipe_of(file: Path) -> Path | None:
    """The recipe of the run that a saved optimizer lies in, if it lies in one."""
    return file.parent / RECIPE if (file.parent / RECIPE).is_file() else None


def _optimizer_file(source: Path) -> Path:
    """The weights that a run's folder, a saved optimizer or its manifest stands for."""
    if source.is_dir():
        if not (source / OPTIMIZER).is_file():
            raise UserError(f"{source} has no {OPTIMIZER}.{suggest_inner_run(source, OPTIMIZER)}")
        return source / OPTIMIZER
    if source.suffix == ".toml" or (not source.exists() and str(source) in bundled_recipes()):
        raise UserError(f"{source} is a recipe, not an optimizer. For its tasks: --tasks {source}")
    if not source.exists():
        raise UserError(f"{source} does not exist. Give a run's folder or a saved optimizer.")
    return source.with_suffix(".eqx") if source.suffix == ".json" else source
