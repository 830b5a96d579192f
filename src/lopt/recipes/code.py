"""Finds the Python code that a recipe names, without running any."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from lopt.recipes.keys import Key
from lopt.recipes.reading import Recipe

OWN_NAME = re.compile(r"(?P<source>.*\.py|\w[\w.-]*):(?P<attribute>[\w.]+)", re.DOTALL)
"""`file.py:Name` or `package.module:Name`. Nothing else in a recipe makes lopt run code."""


def named_code(recipe: Recipe, keys: Iterable[Key]) -> list[str]:
    """The files and modules that building the recipe's values at `keys` runs, each listed once."""
    definitions, followed = recipe.table.get("define"), set()

    def visit(key: Key, node: Any) -> Iterator[str]:
        if isinstance(node, str) and (name := OWN_NAME.fullmatch(node)):
            yield from _describe(recipe, key, name["source"])
        ref = node.get("ref") if isinstance(node, dict) else None
        if isinstance(ref, str) and isinstance(definitions, dict) and ref not in followed:
            followed.add(ref)
            yield from visit(("define", ref), definitions.get(ref))
        if isinstance(node, dict | list):
            for part, child in node.items() if isinstance(node, dict) else enumerate(node):
                yield from visit((*key, part), child)

    found = []
    for key in keys:
        node: Any = recipe.table
        for part in key:
            node = node.get(part) if isinstance(node, dict) else node[part]
        try:
            found += visit(key, node)
        except RecursionError as error:
            raise recipe.error(key, "It is nested too deeply.") from error
    return list(dict.fromkeys(found))


def _describe(recipe: Recipe, key: Key, source: str) -> list[str]:
    """Leaves out a file that cannot be found, which cannot run either. Building reports it."""
    if not source.endswith(".py"):
        return [f"the module {source}"]
    try:
        file = recipe.locate(key, source)
        return [str(file)] if file.is_file() else []
    except (OSError, ValueError, RuntimeError):
        return []
