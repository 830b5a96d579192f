"""What a pytree is made of, as plain data that can be stored and compared."""

import dataclasses
import enum
import functools
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import PurePath
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
from jaxtyping import PyTree

from lopt.trees import is_key


class Leaf(NamedTuple):
    """One stored array. A Python number is stored as an array too, and a key as its key data.

    `generator` is a typed key's dtype, such as `key<rbg>`: the same data gives other numbers with
    another generator. Files of version 1 do not record it.
    """

    path: str
    shape: tuple[int, ...]
    dtype: str
    generator: str | None = None

    def fits(self, other: "Leaf") -> bool:
        """Whether the two agree in all that is known of both."""
        generators = {self.generator, other.generator} - {None}
        return self[:3] == other[:3] and len(generators) < 2

    def __str__(self) -> str:
        key = f", the data of a {self.generator}" if self.generator else ""
        return f"`{self.path or '.'}` ({self.dtype}{list(self.shape)}{key})"


def is_array(leaf: object) -> bool:
    """Whether `leaf` is an array, or stands for one."""
    return isinstance(leaf, jax.ShapeDtypeStruct) or eqx.is_array(leaf)


def is_stored(leaf: object) -> bool:
    """Whether Equinox writes this leaf."""
    return is_array(leaf) or eqx.is_array_like(leaf)


def list_leaves(tree: PyTree) -> tuple[Leaf, ...]:
    """The stored leaves, in the order of the file."""

    def describe(path: str, leaf: Any) -> Leaf:
        array = jax.eval_shape(jr.key_data, leaf) if is_key(leaf) else leaf
        array = array if is_array(array) else np.asarray(array)
        return Leaf(
            path, tuple(array.shape), array.dtype.name, str(leaf.dtype) if is_key(leaf) else None
        )

    leaves = jax.tree.leaves_with_path(tree)
    return tuple(describe(jax.tree_util.keystr(path), x) for path, x in leaves if is_stored(x))


def list_settings(tree: PyTree) -> dict[str, str]:
    """All that is not an array, by path: classes, static fields, Python numbers and functions."""
    return dict(_settings("", tree))


def leaf_difference(saved: Sequence[Leaf], given: Sequence[Leaf]) -> str | None:
    """The first difference between a file's leaves and a template's, in words."""
    saved_paths, given_paths = {leaf.path for leaf in saved}, {leaf.path for leaf in given}
    for ours, theirs in zip_longest(saved, given):
        if ours and theirs and {ours.path, theirs.path} <= saved_paths & given_paths:
            if not ours.fits(theirs):
                order = "the leaves are in another order: " if ours.path != theirs.path else ""
                return f"{order}the file has {ours} where the template has {theirs}"
        elif ours and (not theirs or ours.path not in given_paths):
            return f"the file has the leaf {ours}, and the template does not"
        else:
            return f"the template has the leaf {theirs}, and the file does not"
    return None


def setting_difference(saved: Mapping[str, str], given: Mapping[str, str]) -> str | None:
    """The first difference between a file's settings and a template's, in words.

    A field that only one of them has is no difference: classes gain fields between releases.
    """
    # The outermost first: a `width` says more than the size of a layer that follows from it.
    for path in sorted({**saved, **given}, key=lambda path: path.count(".")):
        ours, theirs = saved.get(path), given.get(path)
        if ours != theirs and (None not in (ours, theirs) or path.endswith("]")):
            name = f"the setting `{path}`" if path else "the class"
            ours, theirs = ours or "absent", theirs or "absent"
            return f"{name} is {ours} in the file, and {theirs} in the template"
    return None


def _settings(path: str, node: Any) -> Iterator[tuple[str, str]]:
    if is_array(node):
        return
    if isinstance(node, eqx.Module):
        yield path, type(node).__name__
        for field in dataclasses.fields(node):
            if not field.name.startswith("__"):
                yield from _settings(f"{path}.{field.name}", getattr(node, field.name, None))
        return
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    is_container = len(children) != 1 or children[0][1] is not node
    if is_container and any(map(_has_parts, jax.tree.leaves(node, is_leaf=_has_parts))):
        for key, child in children:
            yield from _settings(path + jax.tree_util.keystr(key), child)
    else:
        yield path, _spell(node)


def _has_parts(node: object) -> bool:
    return is_array(node) or isinstance(node, eqx.Module)


def _spell(value: Any) -> str:
    """Like `repr`, but the same in every process: no addresses, and no private module names."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return repr(int(value))
    if value is None or isinstance(value, int | float | complex | str | bytes | enum.Enum):
        return repr(value)
    if isinstance(value, np.dtype | PurePath):
        return str(value)
    if isinstance(value, functools.partial):
        return f"partial({_spell([value.func, *value.args, value.keywords])[1:-1]})"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return type(value).__name__ + _spell(fields)
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{_spell(k)}: {_spell(v)}" for k, v in value.items())) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(_spell, value))) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_spell, value)) + "]"
    return str(getattr(value, "__name__", type(value).__name__))
