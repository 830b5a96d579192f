"""Reads a recipe as plain data, without importing JAX or running the user's code.

`read_recipe` finds a bundled recipe or a file, parses its TOML and applies the overrides. The
`Recipe` remembers which keys were overridden, since a path given there is relative to the working
directory, and an error there is not the file's. `announce_code` lists the user's code that a recipe
names, so that it can be shown before any of it runs.
"""

import copy
import math
import re
import sys
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from lopt._internal.checks import UserError, suggest
from lopt._internal.text import decode_text
from lopt.recipes.user_code import UserCode
from lopt.storage.run_files import RECIPE

RecipeKey = tuple[str | int, ...]
"""A place in a recipe: the names and list indices that lead to a value."""


SECTIONS = (
    "description",
    "steps",
    "seed",
    "define",
    "meta",
    "trainer",
    "fit",
    "evaluation",
    "validation",
    "checkpoints",
    "callbacks",
)
MAX_RUNS = 10_000
"""The largest number of runs that a sweep may have."""

_MAX_BYTES = 2**24
# The time to parse a dotted key grows as the square of its length.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){200}""")


USER_CODE_NAME = re.compile(r"(?P<source>.*\.py|\w[\w.-]*):(?P<attribute>[\w.]+)", re.DOTALL)
"""`file.py:Name` or `package.module:Name`. Nothing else in a recipe makes lopt run code."""


@dataclass(frozen=True)
class Recipe:
    """A recipe's data, after `overrides`. The keys that those set are listed in `overridden`.

    It holds the working directory, so that it means the same in any process. In a sweep it also
    holds the user's `code`, and the `stamps` of the files that it names, as they were at the start.
    """

    name: str
    file: Path
    text: str
    table: dict[str, Any]
    overrides: tuple[str, ...] = ()
    overridden: tuple[RecipeKey, ...] = ()
    working_directory: Path = field(default_factory=Path.cwd)
    code: UserCode | None = None
    stamps: Mapping[Path, tuple[int, int]] = field(default_factory=dict)

    def error(self, key: RecipeKey, message: str) -> UserError:
        """An error that names the file and the key."""
        source = " (as overridden)" if self._is_overridden(key) else ""
        place = f"{_show_key(key)}{source}: " if key else ""
        return UserError(f"{self.file}: {place}{message}")

    def locate(self, key: RecipeKey, path: str) -> Path:
        """A path is relative to where it was written: the recipe, or the working directory."""
        folder = self.working_directory / ("" if self._is_overridden(key) else self.file.parent)
        return (folder / Path(path).expanduser()).resolve()

    def with_overrides(self, overrides: Iterable[str]) -> "Recipe":
        """A copy with each `KEY=VALUE` applied."""
        try:
            overrides = tuple(overrides)
            table = copy.deepcopy(self.table)
        except RecursionError as error:
            raise self.error((), "It is nested too deeply.") from error
        keys = [key for override in overrides for key in _apply_override(table, override)]
        overrides = self.overrides + overrides
        overridden = (*self.overridden, *keys)
        recipe = replace(self, table=table, overrides=overrides, overridden=overridden)
        for name in table:
            if name not in SECTIONS:
                raise recipe.error((name,), f"A recipe has no such key. {suggest(name, SECTIONS)}")
        return recipe

    def _is_overridden(self, key: RecipeKey) -> bool:
        return any(key[: len(prefix)] == prefix for prefix in self.overridden)


def read_recipe(
    name_or_file: str | Path,
    overrides: Sequence[str] | Mapping[str, Any] = (),
    *,
    steps: int | None = None,
    seed: int | None = None,
) -> Recipe:
    """Reads a bundled recipe or a file, and applies overrides: `KEY=VALUE`, or values by key."""
    file = _find_recipe(name_or_file)
    text = _read_text(file)
    table = _parse(file, text)
    given = {"steps": steps, "seed": seed}
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={_as_toml(key, value)}" for key, value in overrides.items()]
    overrides = [*overrides, *(f"{name}={x}" for name, x in given.items() if x is not None)]
    return Recipe(file.stem, file, text, table).with_overrides(overrides)


def read_grid(recipe: Recipe, grid: Sequence[str] | Mapping[str, Any]) -> dict[str, list[str]]:
    """A sweep's values by key, as TOML text. They come as `KEY=V1,V2`, or as lists by key."""
    found: dict[str, list[str]] = {}
    pairs: Any = grid.items() if isinstance(grid, Mapping) else map(_split_values, grid)
    for name, values in pairs:
        parts = _key_parts(name)
        key = ".".join(parts)
        if isinstance(values, range) or getattr(values, "ndim", 0):
            values = np.asarray(values[: MAX_RUNS + 1]).tolist()
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple | range) or not values:
            raise UserError(f"The grid must have a list of values for {key}, got {values!r}.")
        if len(values) * math.prod(map(len, found.values())) > MAX_RUNS:
            raise UserError(f"The sweep has too many runs: the limit is {MAX_RUNS:,}.")
        if key == "seed":
            raise UserError("The seed is not a key of the grid. Give --seeds (`seeds=`) a count.")
        # The search for repeats is quadratic, so it stops after 1000 values.
        if key in found or any(x in values[:index] for index, x in enumerate(values[:1000])):
            raise UserError(f"The grid has {key}, or one of its values, twice.")
        found[key] = [_as_toml(key, value) for value in values]
        recipe.with_overrides([f"{key}={found[key][0]}"])  # Raises if the key cannot be set.
        # Any other unknown key is refused when it is built, but this would only define a new name.
        if parts[0] == "define" and len(parts) > 1:
            definitions = list(recipe.table.get("define", ()))
            if parts[1] not in [*definitions, "*"]:
                hint = suggest(parts[1], definitions)
                raise recipe.error(("define",), f"It has no {parts[1]!r} to sweep. {hint}")
    return found


def _split_values(text: str) -> tuple[str, list[Any]]:
    """The key and the values of `KEY=V1,V2`. A comma within brackets or quotes does not split."""
    name, equals, rest = text.partition("=")
    # Pieces are joined up until they parse as one value.
    values, pending = [], []
    for piece in rest.split(","):
        pending.append(piece)
        with suppress(ValueError, RecursionError):
            values.append(_parse_value(",".join(pending).strip()))
            pending = []
    if values and values[-1] == "":  # A trailing comma.
        values.pop()
    if not equals or pending or not values or "" in values:
        raise UserError(f"--grid {text}: Write it as KEY=V1,V2, such as meta.width=8,16.")
    return name, values


def _key_parts(name: str) -> list[str]:
    """The parts of a dotted key, in which `a[0]` stands for `a.0`."""
    return [part.strip() for part in re.sub(r"\[([^][]*)\]", r".\1", name).split(".")]


def bundled_recipes() -> dict[str, Path]:
    """Each bundled recipe's file, by name."""
    here = Path(__file__).resolve().parent
    # A wheel has them inside the package. An editable install leaves them in the checkout.
    folder = here / "bundled" if (here / "bundled").is_dir() else here.parents[2] / "recipes"
    return {file.stem: file for file in sorted(folder.glob("*.toml"), key=lambda file: file.stem)}


def _find_recipe(name_or_file: str | Path) -> Path:
    """The file that a name or a path stands for. A bundled recipe's name wins over a file's."""
    bundled = bundled_recipes()
    if name_or_file in bundled:
        return bundled[str(name_or_file)]
    file = Path(name_or_file)
    try:
        if file.is_file():
            return file
        if (file / RECIPE).is_file():
            raise UserError(f"{file} is a folder. Give the recipe in it, {file / RECIPE}.")
        if file.is_dir():
            raise UserError(f"{file} is a folder. Give a recipe's name, or a TOML file.")
        nearby = [str(other) for other in file.parent.glob("*.toml")]
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from error
    raise UserError(f"There is no recipe {str(file)!r}. {suggest(str(file), [*bundled, *nearby])}")


def _read_text(file: Path) -> str:
    if file.stat().st_size > _MAX_BYTES:
        raise UserError(f"{file} is over {_MAX_BYTES // 2**20} MiB, too large for a recipe.")
    text = decode_text(file.read_bytes(), ["utf_8", "utf_16"])
    if text is None:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.")
    return text


def _parse(file: Path, text: str) -> dict[str, Any]:
    if _LONG_KEY.search(text):
        raise UserError(f"{file} is nested too deeply to be a recipe.")
    try:
        return tomllib.loads(text)
    except ValueError as error:
        hint = " Write a path with forward slashes, or in 'single quotes'." if "\\" in text else ""
        raise UserError(f"{file} is not valid TOML: {error}.{hint}") from error
    except RecursionError as error:
        raise UserError(f"{file} is nested too deeply to be a recipe.") from error


def _show_key(key: RecipeKey) -> str:
    """A key as `--set` takes it, such as `trainer.estimators.0.window`."""
    return ".".join(map(str, key))


def value_at(table: Any, key: RecipeKey) -> Any:
    """The value at a key that exists."""
    for part in key:
        table = table[part]
    return table


def replace_at(table: Any, key: RecipeKey, value: Any) -> None:
    """Replaces the value at a key that exists."""
    value_at(table, key[:-1])[key[-1]] = value


def _apply_override(table: dict[str, Any], override: str) -> list[RecipeKey]:
    """Changes `table` as `KEY=VALUE` says, and returns the keys that were set.

    A `*` in the key stands for every entry of a list or table. The value is TOML, or else text.
    """
    name, equals, text = override.partition("=")
    parts = _key_parts(name)
    try:
        if not equals or not all(parts):
            raise ValueError("Write it as KEY=VALUE, such as meta.width=8.")
        return list(_set_matching(table, (), parts, _parse_value(text.strip())))
    except ValueError as error:
        raise UserError(f"Cannot set {override}: {error}") from error
    except RecursionError as error:
        raise UserError(f"Cannot set {override[:40]}...: It is nested too deeply.") from error


def _as_toml(key: str, value: Any) -> str:
    """A Python value as it would be typed after `--set KEY=`."""
    value = value.tolist() if hasattr(value, "tolist") else value  # One of NumPy's or JAX's.
    if isinstance(value, Mapping):
        pairs = (f"{_as_toml(key, str(name))} = {_as_toml(key, x)}" for name, x in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_as_toml(key, item) for item in value) + "]"
    if not isinstance(value, int | float | str | Path):
        raise UserError(
            f"{key} is given a {type(value).__name__}, which a recipe cannot hold. "
            'Describe an object by a dictionary with a "type", or pass it to `lopt.run`.'
        )
    plain = str(value) if isinstance(value, Path) else value
    return tomli_w.dumps({"value": plain}).removeprefix("value = ").strip()


def _parse_value(text: str) -> Any:
    """The value of an override: TOML if it is that, and otherwise text, which needs no quotes."""
    try:
        parsed = tomllib.loads(f"value = {text}")
    except tomllib.TOMLDecodeError as error:
        if text.startswith(("[", "{", '"', "'")):
            raise ValueError("The value is not valid TOML. Text inside it needs quotes.") from error
        return text
    return parsed["value"] if len(parsed) == 1 else text


def _set_matching(node: Any, key: RecipeKey, parts: list[str], value: Any) -> Iterator[RecipeKey]:
    """Sets `value` at `parts` below `node`, which lies at `key`, and yields each key set."""
    for entry in _matching_entries(node, key, parts[0]):
        if len(parts) == 1:
            node[entry] = copy.deepcopy(value)
            yield (*key, entry)
        else:
            child = node.setdefault(entry, {}) if isinstance(node, dict) else node[entry]
            yield from _set_matching(child, (*key, entry), parts[1:], value)


def _matching_entries(node: Any, key: RecipeKey, part: str) -> list[Any]:
    """The names or indices in `node` that one part of an override's key stands for."""
    if not isinstance(node, dict | list):
        raise ValueError(f"{_show_key(key)} is {node!r}, which has no keys.")
    if isinstance(node, dict) and "ref" in node and part != "ref":
        raise ValueError(f"{_show_key(key)} is a reference. Set define.{node['ref']} instead.")
    entries = list(node if isinstance(node, dict) else range(len(node)))
    if part == "*" and entries:
        return entries
    if isinstance(node, dict):
        return [part]
    if part not in map(str, entries):
        raise ValueError(f"{_show_key(key)} is a list of {len(node)}, numbered from 0.")
    return [int(part)]


def announce_code(parts: Iterable[tuple[Recipe, Iterable[RecipeKey]]]) -> None:
    """Lists the code that building these places in these recipes runs. Call it before building."""
    sources = [source for recipe, keys in parts for source in _named_code(recipe, keys)]
    for source in dict.fromkeys(sources):
        # A file's name could hold the control characters that erase a line.
        shown = str(source) if isinstance(source, Path) else f"the module {source}"
        shown = shown if shown.isprintable() else ascii(shown)
        print(f"Running Python code from {shown}", file=sys.stderr, flush=True)


def read_code(recipes: Iterable[Recipe]) -> UserCode:
    """The Python files that these recipes name, as they are now. Nothing is run."""
    files = set()
    for recipe in recipes:
        sources = _named_code(recipe, [(name,) for name in recipe.table])
        files.update(source for source in sources if isinstance(source, Path))
    return UserCode(files)


def stamp_files(recipes: Iterable[Recipe]) -> dict[Path, tuple[int, int]]:
    """The `file_stamp` of each file that these recipes name, to tell later if it has changed."""
    # A sweep's recipes share most of their strings, and each is looked up once.
    recipe_by_string = {}
    for recipe in recipes:
        for key, text in _strings_under(recipe, [(name,) for name in recipe.table]):
            recipe_by_string[key, text] = recipe
    stamps = {}
    for (key, text), recipe in recipe_by_string.items():
        for file in _find_file(recipe, key, text):
            stamps[file] = file_stamp(file)
    return stamps


def file_stamp(file: Path) -> tuple[int, int]:
    """A file's size, and when it was last written."""
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _named_code(recipe: Recipe, keys: Iterable[RecipeKey]) -> Iterator[Path | str]:
    """The files and modules that building the recipe's values at `keys` runs."""
    for key, text in _strings_under(recipe, keys):
        if name := USER_CODE_NAME.fullmatch(text):
            source = name["source"]
            if source.endswith(".py"):
                yield from _find_file(recipe, key, source)
            else:
                yield source


def _strings_under(recipe: Recipe, keys: Iterable[RecipeKey]) -> list[tuple[RecipeKey, str]]:
    """Each string at or under `keys`, or in the definitions that those refer to, with its key."""
    definitions = recipe.table.get("define")
    followed = set()

    def visit(key: RecipeKey, node: Any) -> Iterator[tuple[RecipeKey, str]]:
        if isinstance(node, str):
            yield key, node
        ref = node.get("ref") if isinstance(node, dict) else None
        if isinstance(ref, str) and isinstance(definitions, dict) and ref not in followed:
            followed.add(ref)
            yield from visit(("define", ref), definitions.get(ref))
        if isinstance(node, dict | list):
            children = node.items() if isinstance(node, dict) else enumerate(node)
            for part, child in children:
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
    return found


def _find_file(recipe: Recipe, key: RecipeKey, source: str) -> list[Path]:
    """A list of the one file that the text at `key` names, or an empty list if there is none."""
    try:
        file = recipe.locate(key, source)
        return [file] if file.is_file() else []
    except (OSError, ValueError, RuntimeError):
        return []
