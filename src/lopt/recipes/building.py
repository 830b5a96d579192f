"""Finds the class or function that a recipe names.

Turns a recipe's tables into objects, by the signatures of their constructors.
"""

import copy
import functools
import importlib
import importlib.util
import inspect
import re
import sys
import sysconfig
import traceback
import typing
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Any

import equinox as eqx
import jax
import jax.random as jr
import optax
import psutil

import lopt
from lopt._internal.checks import UserError, suggest
from lopt.recipes.conversion import ArgumentConverter, MisfitError
from lopt.recipes.reading import OWN_NAME, Recipe, RecipeKey, put


class _PlacedError(UserError):
    """An error that already names its key."""


class RecipeBuilder:
    """Builds the parts of one recipe. Its `table` is the recipe with every path made absolute."""

    def __init__(self, recipe: Recipe):
        self.recipe = recipe
        self._fitting = ArgumentConverter(self._path, self._callable)
        self._defined: dict[str, Any] = {}
        self._pending: list[str] = []
        self._references: dict[RecipeKey, RecipeKey] = {}
        with self.blame(()):
            self.table = copy.deepcopy(recipe.table)
        self._definitions = recipe.table.get("define", {})
        if not isinstance(self._definitions, dict):
            raise self._error(("define",), "It must be a table.")
        self.seed = self.build(recipe.table.get("seed", 0), ("seed",), int)
        if not 0 <= self.seed < 2**31:
            raise self._error(("seed",), f"It must be from 0 to {2**31 - 1}, got {self.seed}.")

    def build(self, value: Any, key: RecipeKey, annotation: Any = Any) -> Any:
        """The object that `value` describes, as `annotation` wants it."""
        with self.blame(key):
            return self._fitting.fit(self._evaluate(value, key), annotation, key)

    def construct(
        self,
        constructor: Callable[..., Any],
        table: Any,
        key: RecipeKey,
        *,
        defaults: Mapping[str, Any] = {},
        fixed: Mapping[str, Any] = {},
    ) -> Any:
        """Calls `constructor` with a table's entries. The table may not set what is `fixed`."""
        if not isinstance(table, dict):
            raise self._error(key, f"It must be a table, got {table!r}.")
        with self.blame(key, table):
            parameters = _parameters(constructor)
            if "key" in parameters and "key" not in table:
                fixed = {**fixed, "key": self._random_key(key)}
            self._check_keys(constructor, parameters, table, key, {**defaults, **fixed}, fixed)
            arguments = {**defaults, **fixed}
            for name, value in table.items():
                annotation = parameters[name].annotation if name in parameters else Any
                arguments[name] = self.build(value, (*key, name), annotation)
            if "key" in fixed:
                _check_size(lambda: _call(constructor, parameters, arguments), table)
            return _call(constructor, parameters, arguments)

    def build_definitions(self) -> None:
        """Builds what `[define]` holds, so that a fault shows even in a part that is not used."""
        for name in self._definitions:
            self._follow({"ref": name}, ("define", name))

    @contextmanager
    def blame(self, key: RecipeKey, table: Mapping[str, Any] = {}) -> Iterator[None]:
        """Turns any error into one that names `key`, or the entry of `table` that it is about."""
        try:
            yield
        except _PlacedError:
            raise
        except MisfitError as error:
            raise self._error(error.key, str(error)) from error
        except RecursionError as error:
            raise self._error(key[:3], "It is nested too deeply.") from error
        except Exception as error:
            named = re.match(r"`(\w+)", str(error))
            key = (*key, named[1]) if named and named[1] in table else key
            raise self._error(key, _explain(error)) from error

    def _evaluate(self, value: Any, key: RecipeKey) -> Any:
        if isinstance(value, list):
            return [self._evaluate(item, (*key, i)) for i, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        if "ref" in value:
            return self._follow(value, key)
        if "type" not in value:
            return {name: self._evaluate(item, (*key, name)) for name, item in value.items()}
        constructor = self._callable((*key, "type"), self.build(value["type"], (*key, "type"), str))
        return self.construct(constructor, {k: v for k, v in value.items() if k != "type"}, key)

    def _follow(self, table: dict[str, Any], key: RecipeKey) -> Any:
        name = table["ref"]
        if len(table) > 1:
            raise self._error(key, "A table with `ref` can have no other key.")
        if not isinstance(name, str) or name not in self._definitions:
            hint = suggest(str(name), self._definitions)
            raise self._error((*key, "ref"), f"[define] has no {name!r}. {hint}")
        if name in self._pending:
            raise self._error(key, f"{' -> '.join([*self._pending, name])} goes in a circle.")
        if name not in self._defined:
            self._pending.append(name)
            self._defined[name] = self.build(self._definitions[name], ("define", name))
            self._pending.pop()
        if key != ("define", name):
            self._references[key] = ("define", name)
        return self._defined[name]

    def _check_keys(
        self,
        constructor: Callable[..., Any],
        parameters: dict[str, Parameter],
        table: dict[str, Any],
        key: RecipeKey,
        supplied: Mapping[str, Any],
        fixed: Mapping[str, Any],
    ) -> None:
        what = getattr(constructor, "__name__", "It")
        named = {n: p for n, p in parameters.items() if p.kind is not Parameter.VAR_KEYWORD}
        allowed = [name for name in named if name not in fixed]
        for name in table:
            if name in fixed or (name not in allowed and len(named) == len(parameters)):
                raise self._error((*key, name), f"{what} has no such key. {suggest(name, allowed)}")
        for name, parameter in named.items():
            if parameter.default is Parameter.empty and name not in {*table, *supplied}:
                raise self._error(key, f"{what} needs `{name}`.")

    def _random_key(self, key: RecipeKey) -> jax.Array:
        offset = 0 if key == ("meta",) else zlib.crc32(repr(key).encode())
        return jr.key((self.seed + offset) % 2**31)

    def _path(self, key: RecipeKey, text: str) -> Path:
        path = self.recipe.locate(self._origin(key), text)
        put(self.table, self._origin(key), str(path))
        return path

    def _callable(self, key: RecipeKey, name: str) -> Callable[..., Any]:
        with self.blame(key):
            source, _, attribute = name.rpartition(":")
            if source.endswith(".py"):
                name = f"{self.recipe.locate(self._origin(key), source)}:{attribute}"
                put(self.table, self._origin(key), name)
            return find_callable(name)

    def _origin(self, key: RecipeKey) -> RecipeKey:
        """Where the value at `key` is written, which is under `[define]` if a `ref` led to it."""
        for end in range(len(key), 0, -1):
            if key[:end] in self._references:
                return self._origin(self._references[key[:end]] + key[end:])
        return key

    def _error(self, key: RecipeKey, message: str) -> UserError:
        return _PlacedError(*self.recipe.error(self._origin(key), message).args)


def _parameters(constructor: Callable[..., Any]) -> dict[str, Parameter]:
    if isinstance(constructor, type) and constructor.__init__ is not object.__init__:
        parameters = list(inspect.signature(constructor.__init__).parameters.values())[1:]
    else:
        parameters = list(inspect.signature(constructor).parameters.values())
    module = sys.modules.get(getattr(constructor, "__module__", ""))

    def resolve(parameter: Parameter) -> Parameter:
        annotation = parameter.annotation
        if isinstance(annotation, str):
            holder = type("Holder", (), {"__annotations__": {"value": annotation}})
            try:
                annotation = typing.get_type_hints(holder, vars(module))["value"]
            except Exception:  # A name that only the type checker imports.
                annotation = Any
        if parameter.kind is Parameter.VAR_POSITIONAL:
            annotation = list[annotation]
        return parameter.replace(annotation=annotation)

    return {parameter.name: resolve(parameter) for parameter in parameters}


def _call(
    constructor: Callable[..., Any], parameters: dict[str, Parameter], arguments: dict[str, Any]
) -> Any:
    positional, keywords = [], dict(arguments)
    spread = any(p.kind is Parameter.VAR_POSITIONAL for p in parameters.values())
    for name, parameter in parameters.items():
        if parameter.kind is Parameter.VAR_POSITIONAL:
            positional += keywords.pop(name)
        elif parameter.kind is Parameter.POSITIONAL_ONLY or (
            spread and parameter.kind is Parameter.POSITIONAL_OR_KEYWORD
        ):
            positional.append(keywords.pop(name, parameter.default))
    return constructor(*positional, **keywords)


def _check_size(make: Callable[[], Any], table: dict[str, Any]) -> None:
    """Refuses weights that cannot fit in memory, before any are drawn."""
    sizes = {name: x for name, x in table.items() if type(x) in (int, float) and x >= 1000}
    if not sizes:
        return
    try:
        leaves = jax.tree.leaves(eqx.filter_eval_shape(make))
    except Exception:  # It cannot be traced, or the real call is about to raise this again.
        return
    needed = sum(x.size * x.dtype.itemsize for x in leaves if isinstance(x, jax.ShapeDtypeStruct))
    if needed > (memory := psutil.virtual_memory().total):
        raise ValueError(
            f"`{max(sizes, key=sizes.__getitem__)}` is too large: the weights would take "
            f"{needed / 1e9:,.0f} GB, and this machine has {memory / 1e9:.0f} GB. Lower it."
        )


def _explain(error: Exception) -> str:
    """The error's message, with the line of the user's own code that it came from, if any."""
    ours = (str(Path(__file__).parents[1]), *sysconfig.get_paths().values(), "<")
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(ours)
    ]
    message = str(error).strip()
    if not isinstance(error, ValueError | OSError) or not message:
        message = f"{type(error).__name__}: {message}"
    return f"{message} (at {frames[-1].filename}, line {frames[-1].lineno})" if frames else message


def find_callable(name: str) -> Callable[..., Any]:
    """Resolves `PES`, `datasets.load`, `optax.adam`, `file.py:Name` or `package.module:Name`."""
    if ":" not in name:
        return _built_in(name.removeprefix("lopt."))
    if not (own := OWN_NAME.fullmatch(name)):
        raise ValueError(f"{name!r} is neither 'file.py:Name' nor 'package.module:Name'.")
    source, attribute = own["source"], own["attribute"]
    found: Any = _run_file(Path(source)) if source.endswith(".py") else _import(source)
    for part in attribute.split("."):
        if not hasattr(found, part):
            raise ValueError(f"{source} has no {attribute!r}. {suggest(part, _public(found))}")
        found = getattr(found, part)
    if not callable(found):
        raise ValueError(f"{name} is neither a class nor a function.")
    return found


def _built_in(name: str) -> Callable[..., Any]:
    owners: dict[str, Any] = {x: lopt for x in dir(lopt) if _is_class(x)}
    owners |= {"load": lopt, "pretrained": lopt}
    owners |= dict.fromkeys(lopt.tasks.__all__, lopt.tasks)
    if name not in owners:
        modules = {x: getattr(lopt, x) for x in ["datasets", "features", "kfac", "tasks"]}
        for prefix, module in (modules | {"optax": optax, "optax.contrib": optax.contrib}).items():
            owners |= {f"{prefix}.{x}": module for x in _public(module)}
    if name in owners:
        return getattr(owners[name], name.rpartition(".")[2])
    namesakes = [x for x in owners if x.rpartition(".")[2].lower() == name.lower()]
    hint = f"Did you mean {namesakes[0]!r}?" if namesakes else suggest(name, owners)
    if not hint.startswith("Did"):
        hint = suggest(name, [x for x in owners if "." not in x])
    raise ValueError(f"There is no type {name!r}. {hint} A class of your own is 'file.py:Name'.")


def _is_class(name: str) -> bool:
    return name[0].isupper() and not name.startswith("Abstract")


def _public(owner: object) -> list[str]:
    return [x for x in dir(owner) if not x.startswith("_") and callable(getattr(owner, x, None))]


def _import(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ValueError(
            f"There is no module {module!r}. Install it, or name its file, as in 'file.py:Name'."
        ) from None


def _run_file(file: Path) -> ModuleType:
    if not file.is_file():
        nearby = [other.name for other in file.parent.glob("*.py")]
        raise ValueError(f"{file} does not exist. {suggest(file.name, nearby) if nearby else ''}")
    return _run_once(file, file.read_bytes())


@functools.cache
def _run_once(file: Path, source: bytes) -> ModuleType:
    """Once for each version of the file, or its classes would differ from one use to the next."""
    # As for a script, its neighbours can be imported. Their classes are the ones that they import.
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    name = file.stem
    if name in sys.modules or not name.isidentifier() or _origin(name) != str(file):
        name = f"lopt_recipe_{zlib.crc32(bytes(file)):08x}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    exec(compile(source, file, "exec"), module.__dict__)
    return module


def _origin(name: str) -> str | None:
    spec = importlib.util.find_spec(name)
    return spec.origin if spec else None
