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


def as_meant(recipe: Recipe, resumed: Path | None = None) -> Recipe:
    """`recipe` with the defaults of the run that it is to resume, or else of the run it lies in."""
    folder = resumed or (recipe.file.parent if recipe.file.name == RECIPE else None)
    record = None
    # A record that is missing or damaged is reported by whatever needs it.
    with suppress(OSError, UserError):
        record = folder and read_record(folder / RECORD, *RUN_FORMAT, {"name": str, "recipe": str})
    if not record or record["version"] > 1:
        return recipe
    if resumed is not None and (resumed / RECIPE).is_file():
        recipe = as_it_was_bundled(recipe, record["name"], (resumed / RECIPE).read_text("utf-8"))
    return with_defaults_of_version_1(recipe)


def as_it_was_bundled(recipe: Recipe, name: str, stored: str) -> Recipe:
    """The `stored` recipe in place of a bundled one of its `name`, which may since have changed."""
    if recipe.file != bundled_recipes().get(name):
        return recipe
    table = _with_bundled_code(tomllib.loads(stored), recipe.file.parent)
    return Recipe(name, recipe.file, stored, table).with_overrides(recipe.overrides)


def with_defaults_of_version_1(recipe: Recipe) -> Recipe:
    return dataclasses.replace(recipe, table=with_earlier_defaults(recipe.table))


def _with_bundled_code(node: Any, bundled: Path) -> Any:
    """Points at today's bundled Python files, if those of the earlier installation are gone."""
    if isinstance(node, list):
        return [_with_bundled_code(item, bundled) for item in node]
    if isinstance(node, dict):
        return {key: _with_bundled_code(item, bundled) for key, item in node.items()}
    if isinstance(node, str) and (code := USER_CODE_NAME.fullmatch(node)):
        file = PurePath(code["source"]).name
        if not Path(code["source"]).exists() and (bundled / file).is_file():
            return f"{file}:{code['attribute']}"
    return node
