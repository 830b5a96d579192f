"""Separates what a loop must carry from what stays the same throughout."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jax.core import Tracer
from jaxtyping import Array, PyTree


@dataclass(frozen=True)
class Slot:
    """The place of one carried array. A typed key is carried as its key data."""

    shape: tuple[int, ...]
    dtype: Any
    key_impl: Any


@dataclass(frozen=True)
class Layout:
    """Converts between a pytree and the list of plain arrays that vary in it.

    The other leaves (functions, settings, a data set that was passed along) are kept here, so they
    reach no loop's carry and no checkpoint. They may be tracers: use a layout only within the
    trace that made it.
    """

    structure: Any
    leaves: tuple[Any, ...]

    @staticmethod
    def of(first: PyTree, second: PyTree, shared: Collection[int]) -> "Layout":
        """Finds the layout from a traced value and what one step made of it.

        `shared` holds the `id` of each array that outlives that trace.
        """
        before, structure = jax.tree.flatten_with_path(first)
        after = jax.tree.leaves(second)
        if len(before) != len(after):
            raise ValueError(
                "A step must keep the structure of its state, but it turned\n"
                f"{eqx.tree_pformat(first)}\ninto\n{eqx.tree_pformat(second)}"
            )
        leaves = [
            old if _is_fixed(old, new, shared) else _slot(jax.tree_util.keystr(path), old, new)
            for (path, old), new in zip(before, after, strict=True)
        ]
        return Layout(structure, tuple(leaves))

    def pack(self, tree: PyTree) -> list[Array]:
        """The arrays that vary."""
        return [
            jnp.asarray(leaf, slot.dtype) if slot.key_impl is None else jr.key_data(leaf)
            for slot, leaf in zip(self.leaves, jax.tree.leaves(tree), strict=True)
            if isinstance(slot, Slot)
        ]

    def unpack(self, arrays: Sequence[Array]) -> PyTree:
        """The pytree that `arrays` were packed from."""
        remaining = iter(arrays)

        def fill(slot: Slot) -> Array:
            array = next(remaining)
            return array if slot.key_impl is None else jr.wrap_key_data(array, impl=slot.key_impl)

        return self.structure.unflatten(fill(x) if isinstance(x, Slot) else x for x in self.leaves)

    def zeros(self, *batch: int) -> list[Array]:
        """Packed arrays of zeros, with `batch` as their leading axes."""
        return [jnp.zeros(batch + x.shape, x.dtype) for x in self.leaves if isinstance(x, Slot)]


def array_ids(tree: PyTree) -> set[int]:
    """The identities of a pytree's arrays."""
    return {id(leaf) for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf)}


def _is_fixed(old: Any, new: Any, shared: Collection[int]) -> bool:
    if eqx.is_array(old):
        return old is new and (id(old) in shared or not isinstance(old, Tracer))
    if eqx.is_array_like(old):
        return not eqx.is_array(new) and old == new
    return True


def _slot(path: str, old: Any, new: Any) -> Slot:
    if eqx.is_array(new) and jnp.issubdtype(new.dtype, jax.dtypes.prng_key):
        data = jr.key_data(new)
        return Slot(data.shape, data.dtype, jr.key_impl(new))
    old, new = jnp.asarray(old), jnp.asarray(new)
    if old.shape != new.shape or (old.dtype != new.dtype and not old.weak_type):
        raise ValueError(
            f"A step must keep the shapes and dtypes of its state, but `state{path}` went from "
            f"{old.dtype}{list(old.shape)} to {new.dtype}{list(new.shape)}."
        )
    return Slot(new.shape, new.dtype, None)
