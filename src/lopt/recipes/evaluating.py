"""Compares saved optimizers on a recipe's tasks: the work of `lopt evaluate`."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import tomli_w

from lopt._internal.atomic import write_atomically
from lopt._internal.cache import compilation_cache
from lopt._internal.checks import UserError
from lopt.evaluation.comparison import showing_stages
from lopt.evaluation.results import Comparison
from lopt.optimizers.optimizer import AbstractOptimizer
from lopt.recipes.building import RecipeBuilder
from lopt.recipes.reading import Recipe, announce_code, read_recipe
from lopt.recipes.saved_runs import recipe_of
from lopt.recipes.sections import META_KEYS, build_evaluation, build_meta, evaluation_keys
from lopt.recipes.stored_recipes import with_original_defaults
from lopt.reports.table import printable
from lopt.runs.folder import RunFolder
from lopt.runs.reporting import write_report
from lopt.storage.modules import load
from lopt.storage.pairs import read_pair
from lopt.storage.run_files import REPORT, TASKS


@compilation_cache()
def compare_saved(
    files: Mapping[str, Path],
    recipe: Recipe,
    devices: int | None,
    out: Path,
    show: Callable[[Comparison], None],
) -> None:
    """Runs the recipe's evaluation on the optimizers in `files`, and saves it in the folder `out`.

    `show` is given the comparison even if saving fails, so that hours of work are not lost.
    """
    if devices is not None and devices > jax.local_device_count():
        raise UserError(f"--devices is {devices}, but there are {jax.local_device_count()}.")
    templates = {file: _template_recipe(file, recipe) for file in files.values()}
    # The lock keeps a second command, begun while the folder is still empty, from writing there.
    with RunFolder(out, resume=False):
        print(f"Tasks from {printable(str(recipe.file))}", file=sys.stderr)
        metas = [(source, META_KEYS) for source in templates.values() if source is not None]
        announce_code([*metas, (recipe, evaluation_keys(recipe))])
        optimizers = {name: _load_optimizer(file, templates[file]) for name, file in files.items()}
        evaluation = build_evaluation(recipe)
        with showing_stages() as progress:
            comparison = evaluation.compare(optimizers, progress, jax.local_devices()[:devices])
        try:
            comparison.write_figures(out)
        finally:
            show(comparison)
        write_atomically(out / TASKS, _describe_tasks(recipe).encode())
        write_report([out], out / REPORT)


def _template_recipe(file: Path, tasks: Recipe) -> Recipe | None:
    """The recipe whose `[meta]` is the template for loading `file`, or `None` if it needs none.

    Only a user's own class needs one. It is the recipe of the file's run, or else `tasks`.
    """
    _, manifest = read_pair(file)
    if manifest is not None and manifest.arguments is not None:
        return None
    run_recipe_file = recipe_of(file)
    if run_recipe_file is None:
        recipe = tasks
    else:
        recipe = with_original_defaults(read_recipe(run_recipe_file))
    if "meta" not in recipe.table:
        raise UserError(
            f"{file} is not a built-in optimizer with its manifest, so it needs a template. "
            f"Describe it in a [meta] table in {recipe.file}."
        )
    return recipe


def _load_optimizer(file: Path, template: Recipe | None) -> AbstractOptimizer:
    like = None if template is None else build_meta(RecipeBuilder(template))
    optimizer = load(file, like)
    if not isinstance(optimizer, AbstractOptimizer):
        raise UserError(f"{file} holds a {type(optimizer).__name__}, which is not an optimizer.")
    return optimizer


def _describe_tasks(recipe: Recipe) -> str:
    """The text of `tasks.toml`: the sections that say what the optimizers were compared on."""
    names = ["evaluation", "define"]
    if "tasks" not in recipe.table["evaluation"]:
        names += ["trainer", "fit"]
    table = {name: recipe.table[name] for name in names if name in recipe.table}
    return f"# From {printable(str(recipe.file))}\n\n{tomli_w.dumps(table)}"
