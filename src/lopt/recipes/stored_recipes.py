"""Reads the recipe of a run or a sweep that an earlier release began, as that release meant it."""

import dataclasses
import tomllib
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from lopt._internal.checks import UserError
from lopt._internal.records import read_record
from lopt.recipes.reading import USER_CODE_NAME, Recipe, bundled_recipes
from lopt.storage.earlier.recipe_defaults import with_earlier_defaults
from lopt.storage.run_files import RECIPE, RECORD, RUN_FORMAT


def with_original_defaults(recipe: Recipe, resumed: Path | None = None) -> Recipe:
    """`recipe`, with the defaults of the release that began its run written into it.

    That run is the one in the folder `resumed`, or else the one whose folder holds the recipe's
    file. Only a run of format version 1 had other defaults, so any other recipe is returned as it
    is.
    """
    folder = resumed
    if folder is None and recipe.file.name == RECIPE:
        folder = recipe.file.parent
    record = None
    # A record that is missing or damaged is reported by whatever needs it.
    with suppress(OSError, UserError):
        record = folder and read_record(folder / RECORD, *RUN_FORMAT, {"name": str, "recipe": str})
    if not record or record["version"] > 1:
        return recipe
    if resumed is not None and (resumed / RECIPE).is_file():
        stored = (resumed / RECIPE).read_text("utf-8")
        recipe = restore_bundled_recipe(recipe, record["name"], stored)
    return with_defaults_of_version_1(recipe)


def restore_bundled_recipe(recipe: Recipe, name: str, stored: str) -> Recipe:
    """Replaces the bundled recipe `name` with the text that a run `stored`, and keeps any other.

    A bundled recipe may have changed since the run began. The overrides of `recipe` are kept.
    """
    if recipe.file != bundled_recipes().get(name):
        return recipe
    table = _with_bundled_code(tomllib.loads(stored), recipe.file.parent)
    return Recipe(name, recipe.file, stored, table).with_overrides(recipe.overrides)


def with_defaults_of_version_1(recipe: Recipe) -> Recipe:
    return dataclasses.replace(recipe, table=with_earlier_defaults(recipe.table))


def _with_bundled_code(node: Any, bundled: Path) -> Any:
    """Replaces each Python file that no longer exists with the bundled one of the same name."""
    if isinstance(node, list):
        return [_with_bundled_code(item, bundled) for item in node]
    if isinstance(node, dict):
        return {key: _with_bundled_code(item, bundled) for key, item in node.items()}
    if isinstance(node, str) and (code := USER_CODE_NAME.fullmatch(node)):
        file = PurePath(code["source"]).name
        if not Path(code["source"]).exists() and (bundled / file).is_file():
            return f"{file}:{code['attribute']}"
    return node
