"""Describes a pytree as plain data, and writes and reads the bytes of its leaves.

A pytree is described by its stored leaves (`list_leaves`) and by its settings (`list_settings`). A
manifest keeps both, so that a file and a template can be compared and their first difference put in
words. The bytes are those of `eqx.tree_serialise_leaves`, but they are read here, so that each
array is checked before it is allocated and nothing is ever unpickled.
"""

import dataclasses
import enum
import functools
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import PyTree

from lopt._internal.checks import DamagedFile, UserError
from lopt._internal.trees import is_key


class StoredLeaf(NamedTuple):
    """One stored array. A Python number is stored as an array too, and a key as its key data.

    `generator` is a typed key's dtype, such as `key<rbg>`: the same data gives other numbers with
    another generator. Files of version 1 do not record it.
    """

    path: str
    shape: tuple[int, ...]
    dtype: str
    generator: str | None = None

    def fits(self, other: "StoredLeaf") -> bool:
        """Whether the two are the same leaf. Generators count only if both are recorded."""
        if (self.path, self.shape, self.dtype) != (other.path, other.shape, other.dtype):
            return False
        return self.generator is None or other.generator in (None, self.generator)

    def __str__(self) -> str:
        key = f", the data of a {self.generator}" if self.generator else ""
        return f"`{self.path or '.'}` ({self.dtype}{list(self.shape)}{key})"


def is_array(leaf: object) -> bool:
    """Whether `leaf` is an array, or stands for one."""
    return isinstance(leaf, jax.ShapeDtypeStruct) or eqx.is_array(leaf)


def _is_stored(leaf: object) -> bool:
    """Whether Equinox writes this leaf."""
    return is_array(leaf) or eqx.is_array_like(leaf)


def list_leaves(tree: PyTree) -> tuple[StoredLeaf, ...]:
    """The stored leaves, in the order of the file."""

    def describe(path: tuple[Any, ...], leaf: Any) -> StoredLeaf:
        array = jax.eval_shape(jr.key_data, leaf) if is_key(leaf) else leaf
        array = array if is_array(array) else np.asarray(array)
        generator = str(leaf.dtype) if is_key(leaf) else None
        return StoredLeaf(
            jax.tree_util.keystr(path), tuple(array.shape), array.dtype.name, generator
        )

    leaves = jax.tree.leaves_with_path(tree)
    return tuple(describe(path, leaf) for path, leaf in leaves if _is_stored(leaf))


def list_settings(tree: PyTree) -> dict[str, str]:
    """All that is not an array, by path: classes, static fields, Python numbers and functions."""
    return dict(_walk_settings("", tree))


def leaf_difference(saved: Sequence[StoredLeaf], given: Sequence[StoredLeaf]) -> str | None:
    """The first difference between a file's leaves and a template's, in words."""
    saved_paths = {leaf.path for leaf in saved}
    given_paths = {leaf.path for leaf in given}
    common_paths = saved_paths & given_paths
    for in_file, in_template in zip_longest(saved, given):
        if in_file and in_template and {in_file.path, in_template.path} <= common_paths:
            if not in_file.fits(in_template):
                is_reordered = in_file.path != in_template.path
                order = "the leaves are in another order: " if is_reordered else ""
                return f"{order}the file has {in_file} where the template has {in_template}"
        elif in_file and (not in_template or in_file.path not in given_paths):
            return f"the file has the leaf {in_file}, and the template does not"
        else:
            return f"the template has the leaf {in_template}, and the file does not"
    return None


def setting_difference(saved: Mapping[str, str], given: Mapping[str, str]) -> str | None:
    """The first difference between a file's settings and a template's, in words.

    A field that only one of them has is no difference: classes gain fields between releases.
    """
    # The outermost first: a `width` says more than the size of a layer that follows from it.
    for path in sorted({**saved, **given}, key=lambda path: path.count(".")):
        in_file, in_template = saved.get(path), given.get(path)
        is_in_both = in_file is not None and in_template is not None
        is_item = path.endswith("]")  # A missing item of a list or a dictionary does count.
        if in_file != in_template and (is_in_both or is_item):
            name = f"the setting `{path}`" if path else "the class"
            in_file, in_template = in_file or "absent", in_template or "absent"
            return f"{name} is {in_file} in the file, and {in_template} in the template"
    return None


def _walk_settings(path: str, node: Any) -> Iterator[tuple[str, str]]:
    """The path and the text of each setting. A container with no array or module is one setting."""
    if is_array(node):
        return
    if isinstance(node, eqx.Module):
        yield path, type(node).__name__
        for field in dataclasses.fields(node):
            if not field.name.startswith("__"):
                yield from _walk_settings(f"{path}.{field.name}", getattr(node, field.name, None))
        return
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    is_container = len(children) != 1 or children[0][1] is not node
    contents = jax.tree.leaves(node, is_leaf=_is_array_or_module) if is_container else []
    if any(map(_is_array_or_module, contents)):
        for key, child in children:
            yield from _walk_settings(path + jax.tree_util.keystr(key), child)
    else:
        yield path, _stable_repr(node)


def _is_array_or_module(node: object) -> bool:
    return is_array(node) or isinstance(node, eqx.Module)


def _stable_repr(value: Any) -> str:
    """Like `repr`, but the same in every process: no addresses, and no private module names."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return repr(int(value))
    if value is None or isinstance(value, int | float | complex | str | bytes | enum.Enum):
        return repr(value)
    if isinstance(value, np.dtype | PurePath):
        return str(value)
    if isinstance(value, functools.partial):
        parts = [value.func, *value.args, value.keywords]
        return "partial(" + ", ".join(map(_stable_repr, parts)) + ")"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return type(value).__name__ + _stable_repr(fields)
    if isinstance(value, Mapping):
        items = [f"{_stable_repr(key)}: {_stable_repr(item)}" for key, item in value.items()]
        return "{" + ", ".join(sorted(items)) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(_stable_repr, value))) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_stable_repr, value)) + "]"
    return str(getattr(value, "__name__", type(value).__name__))


def encode_leaves(tree: PyTree) -> bytes:
    """The leaves as NumPy's `.npy` records, one after another."""
    file = io.BytesIO()
    plain = jax.tree.map(lambda leaf: jr.key_data(leaf) if is_key(leaf) else leaf, tree)
    eqx.tree_serialise_leaves(file, plain)
    return file.getvalue()


def decode_leaves(path: Path, data: bytes, like: PyTree, *, on_host: bool = False) -> PyTree:
    """`like` with its arrays replaced by those in `data`, which came from `path`.

    With `on_host`, JAX's arrays come back as NumPy's.
    """
    file = io.BytesIO(data)
    expected = iter(list_leaves(like))

    def replace(old: Any) -> Any:
        if not _is_stored(old):
            return old
        leaf = next(expected)
        array = read_array(path, file, leaf)
        if is_key(old):
            return jr.wrap_key_data(jax.device_put(array), impl=jr.key_impl(old))
        if isinstance(old, np.generic):
            return array[()]
        if is_array(old):
            return array if on_host or isinstance(old, np.ndarray) else jax.device_put(array)
        if not np.array_equal(array, old, equal_nan=True):
            raise UserError(
                f"{path} does not fit the template: the setting `{leaf.path}` is {array} in the "
                f"file, and {old} in the template."
            )
        return old

    tree = jax.tree.map(replace, like)
    if file.tell() < len(data):
        raise UserError(f"{path} does not fit the template: it has more leaves.")
    return tree


def read_unlabelled(data: bytes) -> list[np.ndarray] | None:
    """The arrays of a file that has no manifest; `None` if it is damaged, which `load` reports."""
    file = io.BytesIO(data)
    arrays = []
    try:
        while file.tell() < len(data):
            arrays.append(np.lib.format.read_array(file, allow_pickle=False))
    except (ValueError, MemoryError):
        return None
    return arrays


def read_array(path: Path, file: io.BytesIO, leaf: StoredLeaf) -> np.ndarray:
    """The next array in `file`, which must be as `leaf` describes it."""
    try:
        np.lib.format.read_magic(file)
        shape, fortran_order, stored = np.lib.format.read_array_header_1_0(file)
    # NumPy passes on whatever Python's parser makes of a damaged header.
    except Exception as error:
        raise DamagedFile(
            f"{path} is truncated or damaged, or has too few leaves: {leaf} is not there."
        ) from error
    dtype = jnp.dtype(leaf.dtype)
    # NumPy writes the dtypes that it does not know, such as bfloat16, as raw bytes.
    is_raw = stored.kind == dtype.kind == "V" and stored.itemsize == dtype.itemsize
    if shape != leaf.shape or not (stored == dtype or is_raw):
        raise UserError(
            f"{path} does not fit the template: the file has {stored}{list(shape)} where the "
            f"template has {leaf}."
        )
    array = np.empty(math.prod(shape), dtype)
    if file.readinto(array.view(np.uint8).data) < array.nbytes:
        raise DamagedFile(f"{path} is truncated: it ends within {leaf}.")
    return array.reshape(shape, order="F" if fortran_order else "C")
