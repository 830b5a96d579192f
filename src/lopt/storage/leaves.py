"""The bytes of a pytree's leaves: what `eqx.tree_serialise_leaves` writes, read with checks."""

import io
import math
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import PyTree

from lopt.errors import UserError
from lopt.storage.description import Leaf, is_array, is_stored, list_leaves
from lopt.storage.records import DamagedFile
from lopt.trees import is_key


def encode_leaves(tree: PyTree) -> bytes:
    """The leaves as NumPy's `.npy` records, one after another."""
    file = io.BytesIO()
    eqx.tree_serialise_leaves(
        file, jax.tree.map(lambda x: jr.key_data(x) if is_key(x) else x, tree)
    )
    return file.getvalue()


def decode_leaves(path: Path, data: bytes, like: PyTree, *, on_host: bool = False) -> PyTree:
    """`like` with its arrays replaced by those in `data`, which came from `path`.

    With `on_host`, JAX's arrays come back as NumPy's.
    """
    file, expected = io.BytesIO(data), iter(list_leaves(like))

    def replace(old: Any) -> Any:
        if not is_stored(old):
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


def read_array(path: Path, file: io.BytesIO, leaf: Leaf) -> np.ndarray:
    """The next array in `file`, which must be as `leaf` describes it."""
    try:
        np.lib.format.read_magic(file)
        shape, by_column, stored = np.lib.format.read_array_header_1_0(file)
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
    return array.reshape(shape, order="F" if by_column else "C")
