"""Turns a recipe's tables into objects, by the signatures of their constructors.

A table with a `type` is a call: the type names a class or function, and the other keys are its
arguments. There is no schema, so a user's class works as a built-in one does. A table with a `ref`
stands for an entry of `[define]`, which is built once and shared. Whatever goes wrong, even in the
user's code, becomes one error that names the file and the key.

`RecipeBuilder` walks the tables. The functions after it read signatures, and find what a `type`
names: in lopt, in optax, or in a user's file or module.
"""

import copy
import importlib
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

import lopt
from lopt._internal.checks import UserError, suggest
from lopt._internal.memory import host_memory
from lopt.datasets.dataset import Dataset
from lopt.recipes import array_settings
from lopt.recipes.conversion import ArgumentConverter, WrongTypeError
from lopt.recipes.reading import (
    USER_CODE_NAME,
    Recipe,
    RecipeKey,
    file_stamp,
    read_code,
    replace_at,
    value_at,
)
from lopt.recipes.user_code import UserCode
from lopt.tasks.task import AbstractTaskFamily


class _ErrorWithKey(UserError):
    """An error that already names its key."""


class RecipeBuilder:
    """Builds the parts of one recipe. Its `table` is the recipe with every path made absolute.

    Builders of the points of one sweep share a dictionary `built`, and through it their data sets
    and tasks, so that a file is read once and not once for each run.
    """

    def __init__(self, recipe: Recipe, built: dict[Any, Any] | None = None):
        self.recipe = recipe
        self._built = {} if built is None else built
        self._code = recipe.code or read_code([recipe])
        # Once anything but `[meta]` has drawn a random key, nothing more is added to `built`.
        self._depends_on_seed = False
        self._converter = ArgumentConverter(self._path, self._callable)
        self._defined: dict[str, Any] = {}
        self._pending: list[str] = []  # The definitions being built, to detect a cycle.
        self._references: dict[RecipeKey, RecipeKey] = {}  # From each `ref` to its definition.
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
            return self._converter.convert(self._evaluate(value, key), annotation, key)

    def construct(
        self,
        constructor: Callable[..., Any],
        table: Any,
        key: RecipeKey,
        *,
        defaults: Mapping[str, Any] = {},
        fixed: Mapping[str, Any] = {},
    ) -> Any:
        """Calls `constructor` with the entries of `table`, which lies at `key` in the recipe.

        `defaults` are arguments that the table may replace, and `fixed` are those that it may not.
        A constructor that takes a random `key` is given one, unless the table has that entry.
        """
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
                _check_weights_fit(lambda: _call(constructor, parameters, arguments), table)
            if key[:1] in (("trainer",), ("fit",)):
                arguments = array_settings.for_module(constructor, parameters, arguments)
            result = _call(constructor, parameters, arguments)
            if key[:2] == ("trainer", "outer_optimizer"):
                return array_settings.for_outer_optimizer(result, constructor, arguments)
            return result

    def build_definitions(self) -> None:
        """Builds what `[define]` holds, so that a fault shows even in a part that is not used."""
        for name in self._definitions:
            self._follow_reference({"ref": name}, ("define", name))

    @contextmanager
    def blame(self, key: RecipeKey, table: Mapping[str, Any] = {}) -> Iterator[None]:
        """Turns any error into one that names `key`, or the entry of `table` that it is about."""
        try:
            yield
        except _ErrorWithKey:
            raise
        except WrongTypeError as error:
            raise self._error(error.key, str(error)) from error
        except RecursionError as error:
            raise self._error(key[:3], "It is nested too deeply.") from error
        except Exception as error:
            # A message about one argument begins with its name in backticks.
            argument = re.match(r"`(\w+)", str(error))
            if argument and argument[1] in table:
                key = (*key, argument[1])
            raise self._error(key, _describe_error(error)) from error

    def _evaluate(self, value: Any, key: RecipeKey) -> Any:
        """`value`, with each call and each reference in it replaced by its object."""
        if isinstance(value, list):
            return [self._evaluate(item, (*key, i)) for i, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        if "ref" in value:
            return self._follow_reference(value, key)
        if "type" not in value:
            return {name: self._evaluate(item, (*key, name)) for name, item in value.items()}
        return self._call_or_reuse(value, key)

    def _call_or_reuse(self, table: dict[str, Any], key: RecipeKey) -> Any:
        """Builds a table with a `type`, or reuses the data set or tasks that it built before."""
        text = repr(table)
        definitions = repr(self._definitions) if "'ref'" in text else ""
        cache_key = key, text, definitions
        if cache_key in self._built:
            result, with_absolute_paths = self._built[cache_key]
            replace_at(self.table, key, copy.deepcopy(with_absolute_paths))
            return result
        type_key = (*key, "type")
        constructor = self._callable(type_key, self.build(table["type"], type_key, str))
        arguments = {name: value for name, value in table.items() if name != "type"}
        result = self.construct(constructor, arguments, key)
        if isinstance(result, Dataset | AbstractTaskFamily) and not self._depends_on_seed:
            self._built[cache_key] = result, value_at(self.table, key)
        return result

    def _follow_reference(self, table: dict[str, Any], key: RecipeKey) -> Any:
        """The definition that a `{ ref = NAME }` table stands for, built on first use."""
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
        """Refuses a key that the constructor does not take, or the lack of one that it needs."""
        what = getattr(constructor, "__name__", "It")
        named = {n: p for n, p in parameters.items() if p.kind is not Parameter.VAR_KEYWORD}
        allowed = [name for name in named if name not in fixed]
        takes_any_keyword = len(named) < len(parameters)
        for name in table:
            if name in fixed or (name not in allowed and not takes_any_keyword):
                raise self._error((*key, name), f"{what} has no such key. {suggest(name, allowed)}")
        for name, parameter in named.items():
            if parameter.default is Parameter.empty and name not in {*table, *supplied}:
                raise self._error(key, f"{what} needs `{name}`.")

    def _random_key(self, key: RecipeKey) -> jax.Array:
        """A random key that depends on the seed and on the place in the recipe alone.

        `[meta]` gets `jr.key(seed)` itself, so that its weights are easy to make in Python.
        """
        if key == ("meta",):
            offset = 0
        else:
            self._depends_on_seed = True
            offset = zlib.crc32(repr(key).encode())
        return jr.key((self.seed + offset) % 2**31)

    def _path(self, key: RecipeKey, text: str) -> Path:
        """Makes a path absolute, in `table` too, so that the saved recipe runs from anywhere."""
        path = self.recipe.locate(self._origin(key), text)
        if path in self.recipe.stamps and file_stamp(path) != self.recipe.stamps[path]:
            raise ValueError(f"{path} has been written to since the sweep started.")
        replace_at(self.table, self._origin(key), str(path))
        return path

    def _callable(self, key: RecipeKey, name: str) -> Callable[..., Any]:
        """The class or function of a name. Its file is made absolute, as in `_path`."""
        with self.blame(key):
            source, _, attribute = name.rpartition(":")
            if source.endswith(".py"):
                name = f"{self.recipe.locate(self._origin(key), source)}:{attribute}"
                replace_at(self.table, self._origin(key), name)
            return _find_callable(name, self._code)

    def _origin(self, key: RecipeKey) -> RecipeKey:
        """Where the value at `key` is written, which is under `[define]` if a `ref` led to it."""
        for end in range(len(key), 0, -1):
            if key[:end] in self._references:
                return self._origin(self._references[key[:end]] + key[end:])
        return key

    def _error(self, key: RecipeKey, message: str) -> UserError:
        return _ErrorWithKey(*self.recipe.error(self._origin(key), message).args)


def _parameters(constructor: Callable[..., Any]) -> dict[str, Parameter]:
    """A constructor's parameters by name, with string annotations resolved to types."""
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
    """Calls `constructor` with `arguments`, by position where its signature demands that."""
    positional, keywords = [], dict(arguments)
    takes_star_args = Parameter.VAR_POSITIONAL in (p.kind for p in parameters.values())
    for name, parameter in parameters.items():
        if parameter.kind is Parameter.VAR_POSITIONAL:
            positional += keywords.pop(name)
        elif parameter.kind is Parameter.POSITIONAL_ONLY or (
            takes_star_args and parameter.kind is Parameter.POSITIONAL_OR_KEYWORD
        ):
            positional.append(keywords.pop(name, parameter.default))
    return constructor(*positional, **keywords)


def _check_weights_fit(make: Callable[[], Any], table: dict[str, Any]) -> None:
    """Refuses weights that cannot fit in memory, before any are drawn."""
    # Tracing the constructor takes time, so it is skipped if every number in the table is small.
    if not any(type(value) in (int, float) and value >= 1000 for value in table.values()):
        return
    try:
        leaves = jax.tree.leaves(eqx.filter_eval_shape(make))
    except Exception:  # It cannot be traced, or the real call is about to raise this again.
        return
    needed = sum(x.size * x.dtype.itemsize for x in leaves if isinstance(x, jax.ShapeDtypeStruct))
    if needed > host_memory():
        raise ValueError(
            f"Its weights would take {needed / 1e9:,.0f} GB, and this machine has "
            f"{host_memory() / 1e9:.0f} GB. Make it smaller."
        )


def _describe_error(error: Exception) -> str:
    """The error's message, with the line of the user's own code that it came from, if any."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not _is_library(x.filename)]
    message = str(error).strip()
    if not isinstance(error, ValueError | OSError) or not message:
        message = f"{type(error).__name__}: {message}"
    if not frames:
        return message
    return f"{message} (at {frames[-1].filename}, line {frames[-1].lineno})"


def _is_library(file: str) -> bool:
    """Whether a file is lopt's, Python's, or of a package that is installed anywhere."""
    path, folders = Path(file), (Path(__file__).parents[1], sysconfig.get_path("stdlib"))
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or file.startswith("<") or any(map(path.is_relative_to, folders))


def _find_callable(name: str, code: UserCode) -> Callable[..., Any]:
    """Resolves `PES`, `datasets.load`, `optax.adam`, `file.py:Name` or `package.module:Name`."""
    if ":" not in name:
        return _find_built_in(name.removeprefix("lopt."))
    match = USER_CODE_NAME.fullmatch(name)
    if not match:
        raise ValueError(f"{name!r} is neither 'file.py:Name' nor 'package.module:Name'.")
    source, attribute = match["source"], match["attribute"]
    found: Any = code.run(Path(source)) if source.endswith(".py") else _import(source)
    for part in attribute.split("."):
        if not hasattr(found, part):
            hint = suggest(part, _public_callables(found))
            raise ValueError(f"{source} has no {attribute!r}. {hint}")
        found = getattr(found, part)
    if not callable(found):
        raise ValueError(f"{name} is neither a class nor a function.")
    return found


# The functions at lopt's top level that a recipe may name as a `type`.
_FUNCTIONS = "default_outer_optimizer", "load", "load_published", "pretrained"


def _find_built_in(name: str) -> Callable[..., Any]:
    """The class or function of a name with no colon, which must be lopt's or optax's."""
    owners: dict[str, Any] = {export: lopt for export in dir(lopt) if _is_concrete_class(export)}
    owners |= dict.fromkeys(_FUNCTIONS, lopt)
    owners |= dict.fromkeys(lopt.tasks.__all__, lopt.tasks)
    if name not in owners:
        modules = {part: getattr(lopt, part) for part in ["datasets", "features", "kfac", "tasks"]}
        for prefix, module in (modules | {"optax": optax, "optax.contrib": optax.contrib}).items():
            owners |= {f"{prefix}.{export}": module for export in _public_callables(module)}
    if name in owners:
        return getattr(owners[name], name.rpartition(".")[2])
    namesakes = [export for export in owners if export.rpartition(".")[2].lower() == name.lower()]
    hint = f"Did you mean {namesakes[0]!r}?" if namesakes else suggest(name, owners)
    if not hint.startswith("Did"):
        hint = suggest(name, [export for export in owners if "." not in export])
    raise ValueError(f"There is no type {name!r}. {hint} A class of your own is 'file.py:Name'.")


def _is_concrete_class(name: str) -> bool:
    return name[0].isupper() and not name.startswith("Abstract")


def _public_callables(owner: object) -> list[str]:
    names = [name for name in dir(owner) if not name.startswith("_")]
    return [name for name in names if callable(getattr(owner, name, None))]


def _import(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ValueError(
            f"There is no module {module!r}. Install it, or name its file, as in 'file.py:Name'."
        ) from None
