"""Converts a recipe's values to the types that a constructor's annotations ask for.

TOML has only numbers, text, lists and tables. The annotation decides whether a list is a tuple, an
array or a chain of optax transformations, and whether text is a path or a function. A value that
cannot be converted is refused here in the recipe's own words, before it can fail deep inside JAX.
"""

import collections.abc as abc
import datetime
import inspect
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import optax

from lopt._internal.checks import suggest
from lopt.optimizers.optax_bridge import FromOptax
from lopt.optimizers.optimizer import AbstractOptimizer
from lopt.recipes.reading import RecipeKey

_SCALAR_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_LISTS = (list, tuple, abc.Sequence, abc.Iterable, abc.Collection)
_TABLES = (dict, abc.Mapping)
_TOML_TYPES = (bool, int, float, str, list, dict, datetime.date, datetime.time)


class WrongTypeError(Exception):
    """The value at `key` is not of the kind that was wanted."""

    def __init__(self, key: RecipeKey, value: Any, annotation: Any):
        self.key = key
        message = f"It must be {_describe(annotation)}, got {_describe_value(value)}."
        choices = _literal_choices(annotation)
        if isinstance(value, str) and choices:
            message = f"It cannot be {value!r}. {suggest(value, choices)}"
        super().__init__(message)


class ArgumentConverter:
    """Converts values, with `to_path` and `to_function` for the text that stands for those."""

    def __init__(
        self,
        to_path: Callable[[RecipeKey, str], Path],
        to_function: Callable[[RecipeKey, str], Callable],
    ):
        self._to_path, self._to_function = to_path, to_function

    def convert(self, value: Any, annotation: Any, key: RecipeKey) -> Any:
        """`value` as the annotation wants it: `1` as `1.0`, a list as a tuple, and so on.

        A value that matches an option of a union is left alone. Otherwise each option is tried, and
        arrays last. If none works, the error is the one whose key lies deepest in the value.
        """
        options = _union_options(annotation)
        if isinstance(value, str):
            if Path in options:
                return self._to_path(key, value)
            names_code = ":" in value or value.startswith("optax.")
            if names_code and abc.Callable in map(_kind, options) and str not in options:
                return self._to_function(key, value)
        if any(_matches(value, option) for option in options):
            return value
        deepest = WrongTypeError(key, value, annotation)
        for option in sorted(options, key=_is_array):
            try:
                converted = self._convert_to_option(value, option, key)
                if converted is not None:
                    return converted
            except WrongTypeError as error:
                deepest = max(deepest, error, key=lambda fault: len(fault.key))
        raise deepest

    def _convert_to_option(self, value: Any, option: Any, key: RecipeKey) -> Any:
        """`value` as one option of a union, or `None` if it cannot become that."""
        kind, arguments = _kind(option), get_args(option)
        if kind is float and type(value) is int and abs(value) < 2**63:
            return float(value)
        if kind is int and type(value) is float and value.is_integer() and abs(value) < 2**63:
            return int(value)
        if kind in _LISTS and isinstance(value, list):
            if kind is not tuple or not arguments or arguments[-1] is ...:
                # Every item has the same type, as in `list[int]` or `tuple[int, ...]`.
                item_type = arguments[0] if arguments else Any
                arguments = (item_type,) * len(value)
            if len(arguments) == len(value):
                items = [self.convert(x, arguments[i], (*key, i)) for i, x in enumerate(value)]
                return items if kind is list else tuple(items)
        if kind in _TABLES and isinstance(value, dict):
            wanted = arguments[1] if arguments else Any
            return {name: self.convert(x, wanted, (*key, name)) for name, x in value.items()}
        if kind is optax.GradientTransformation and isinstance(value, list) and value:
            return optax.chain(*self.convert(value, list[kind], key))
        if kind is AbstractOptimizer and isinstance(value, list | optax.GradientTransformation):
            return FromOptax(self.convert(value, optax.GradientTransformation, key))
        return _as_array(value, option) if _is_array(option) else None


def takes_scalar_array(annotation: Any) -> bool:
    """Whether an annotation allows a JAX array, and a scalar float array fits it."""
    arrays = filter(_is_array, _union_options(annotation))
    return any(isinstance(jax.device_put(0.0), option) for option in arrays)


def _union_options(annotation: Any) -> tuple[Any, ...]:
    """The types that an annotation allows, with nested unions flattened."""
    if get_origin(annotation) in (typing.Union, types.UnionType):
        return tuple(option for part in get_args(annotation) for option in _union_options(part))
    if get_origin(annotation) is typing.Annotated:
        return _union_options(get_args(annotation)[0])
    return (annotation,)


def _kind(option: Any) -> Any:
    """A type without its parameters: `list` for `list[int]`."""
    return get_origin(option) or option


def _is_array(option: Any) -> bool:
    shaped = isinstance(option, type) and issubclass(option, jaxtyping.AbstractArray)
    return shaped or option is jax.Array


def _matches(value: Any, option: Any) -> bool:
    """Whether `value` can be passed as it is for this option of a union.

    A TOML list or table never matches a container's type, since its items may need converting.
    """
    kind = _kind(option)
    if kind is Literal:
        return any(type(value) is type(word) and value == word for word in get_args(option))
    if kind in _SCALAR_NAMES:
        return type(value) is kind and not (kind is int and abs(value) >= 2**63)
    if kind in _LISTS + _TABLES:
        return not isinstance(value, _TOML_TYPES) and isinstance(value, kind)
    if kind in (Any, inspect.Parameter.empty) or not isinstance(kind, type):
        return True
    try:
        return isinstance(value, kind)
    except TypeError:  # A protocol, which cannot be checked.
        return not isinstance(value, _TOML_TYPES)


def _as_array(value: Any, option: Any) -> jax.Array | None:
    """`value` as an array of the first dtype that `option` accepts, or `None`."""
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    dtypes = {"b": [bool], "i": [jnp.float32, jnp.int32], "f": [jnp.float32]}
    if array.dtype.kind == "i" and (array != array.astype(np.int32)).any():
        dtypes["i"].remove(jnp.int32)  # The cast would wrap round.
    arrays = (jnp.asarray(array.astype(dtype)) for dtype in dtypes.get(array.dtype.kind, []))
    return next((array for array in arrays if isinstance(array, option)), None)


def _literal_choices(annotation: Any) -> list[str]:
    literals = [option for option in _union_options(annotation) if _kind(option) is Literal]
    return [word for literal in literals for word in get_args(literal) if isinstance(word, str)]


def _describe(annotation: Any) -> str:
    """What an annotation asks for, in the words of someone who writes TOML."""
    options = _union_options(annotation)
    if float in options:
        options = [x for x in options if _kind(x) in (float, str, Literal, *_LISTS, *_TABLES)]
    return " or ".join(dict.fromkeys(_describe_one(x) for x in options if x is not type(None)))


def _describe_one(option: Any) -> str:
    kind = _kind(option)
    if kind is Literal:
        return " or ".join(map(repr, get_args(option)))
    if kind is tuple and get_args(option) and ... not in get_args(option):
        return f"a list of {len(get_args(option))}"
    if _is_array(option):
        return f"numbers that fit {option.__name__}"
    names = _SCALAR_NAMES | dict.fromkeys(_LISTS, "a list") | dict.fromkeys(_TABLES, "a table")
    names |= {Path: "a path", abc.Callable: "a function, such as 'file.py:name'"}
    return names.get(kind) or f"a table whose `type` makes {_with_article(kind)}"


def _describe_value(value: Any) -> str:
    if isinstance(value, dict):
        return "a table with no `type`"
    if isinstance(value, list):
        return f"a list of {len(value)}"
    if isinstance(value, _TOML_TYPES):
        return repr(value) if isinstance(value, str) else str(value).lower()
    return _with_article(type(value))


def _with_article(kind: Any) -> str:
    name = getattr(kind, "__name__", str(kind))
    return f"an {name}" if name[0] in "AEIOU" else f"a {name}"
