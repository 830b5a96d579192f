"""Reads a recipe's TOML. Nothing here imports JAX or runs the user's code."""

import codecs
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lopt.checks import suggest
from lopt.errors import UserError
from lopt.recipes.catalogue import bundled_recipes
from lopt.recipes.keys import Key, apply_override, show_key

SECTIONS = (
    *("description", "steps", "seed", "define", "meta", "trainer", "fit"),
    *("evaluation", "validation", "checkpoints", "callbacks"),
)
_MAX_BYTES = 2**24


@dataclass(frozen=True)
class Recipe:
    """A recipe's data, with the keys that the command line set listed in `overridden`."""

    name: str
    file: Path
    text: str
    table: dict[str, Any]
    overridden: tuple[Key, ...] = ()

    def error(self, key: Key, message: str) -> UserError:
        """An error that names the file and the key."""
        source = " (from the command line)" if self._is_overridden(key) else ""
        place = f"{show_key(key)}{source}: " if key else ""
        return UserError(f"{self.file}: {place}{message}")

    def locate(self, key: Key, path: str) -> Path:
        """A path is relative to where it was written: the recipe, or the working directory."""
        folder = Path.cwd() if self._is_overridden(key) else self.file.parent
        return (folder / Path(path).expanduser()).resolve()

    def _is_overridden(self, key: Key) -> bool:
        return any(key[: len(prefix)] == prefix for prefix in self.overridden)


def read_recipe(
    name_or_file: str | Path,
    overrides: Sequence[str] = (),
    *,
    steps: int | None = None,
    seed: int | None = None,
) -> Recipe:
    """Reads a bundled recipe or a file, and applies `KEY=VALUE` overrides to it."""
    file = find_recipe(name_or_file)
    text = _read_text(file)
    table = _parse(file, text)
    given = {"steps": steps, "seed": seed}
    overrides = [*overrides, *(f"{name}={x}" for name, x in given.items() if x is not None)]
    overridden = tuple(key for override in overrides for key in apply_override(table, override))
    recipe = Recipe(file.stem, file, text, table, overridden)
    for name in table:
        if name not in SECTIONS:
            raise recipe.error((name,), f"A recipe has no such key. {suggest(name, SECTIONS)}")
    return recipe


def find_recipe(name_or_file: str | Path) -> Path:
    """The file that a name or a path stands for. A bundled recipe's name wins over a file's."""
    bundled = bundled_recipes()
    if name_or_file in bundled:
        return bundled[str(name_or_file)]
    file = Path(name_or_file)
    try:
        if file.is_file():
            return file
        if file.is_dir():
            raise UserError(f"{file} is a folder. Give a recipe's name, or a TOML file.")
        nearby = [str(other) for other in file.parent.glob("*.toml")]
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from error
    raise UserError(f"There is no recipe {str(file)!r}. {suggest(str(file), [*bundled, *nearby])}")


def _read_text(file: Path) -> str:
    if file.stat().st_size > _MAX_BYTES:
        raise UserError(f"{file} is over {_MAX_BYTES // 2**20} MiB, too large for a recipe.")
    data = file.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UserError(f"{file}: line {line} is not UTF-8 text. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(file: Path, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except ValueError as error:
        backslash = "Unescaped" in str(error) or "hex value" in str(error)
        hint = " Write a path with forward slashes, or in 'single quotes'." if backslash else ""
        raise UserError(f"{file} is not valid TOML: {error}.{hint}") from error
    except RecursionError as error:
        raise UserError(f"{file} is nested too deeply to be a recipe.") from error
