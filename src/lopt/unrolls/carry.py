"""Separates what a loop must carry from what stays the same throughout.

A user's state may hold functions, settings, typed keys or a whole data set, but `lax.scan` carries
only arrays, and each one that it carries is copied for every particle and saved in every
checkpoint. A `CarryLayout` traces the step to find the leaves that can change, and packs those
alone into a list of plain arrays.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, PyTree

from lopt._internal.trees import is_key


@dataclass(frozen=True)
class _CarriedArray:
    """The shape and dtype of one carried array. A typed key is carried as its key data."""

    shape: tuple[int, ...]
    dtype: Any
    key_impl: Any


@dataclass(frozen=True)
class CarryLayout:
    """Converts between a pytree and the list of plain arrays that vary in it.

    The other leaves (functions, settings, a data set that was passed along) are kept here, so they
    reach no loop's carry and no checkpoint. They may be tracers: use a layout only within the
    trace that made it.

    **Attributes:**

    - `structure`, `leaves`: The pytree as it starts, with `None` for the leaves that vary.
    - `slots`: The shape and dtype of each leaf that varies, by its index, in the order of packing.
    """

    structure: Any
    leaves: tuple[Any, ...]
    slots: dict[int, _CarriedArray]

    @staticmethod
    def of(
        first: PyTree, shared: Collection[int], step: Callable[[PyTree], PyTree] = lambda x: x
    ) -> "CarryLayout":
        """Finds the leaves of `first` that any number of calls of `step` could change.

        One step is not enough to tell: a leaf that is handed another's value looks constant for as
        long as that one does. So `step` is traced again, with unknown values in the leaves that
        were seen to vary, until no more do. Leaves found in a later round are packed later.

        Call this while tracing. `shared` holds the `id` of each array that outlives that trace.
        """
        paths_and_leaves, structure = jax.tree.flatten_with_path(first)
        names = [f"state{jax.tree_util.keystr(path)}" for path, _ in paths_and_leaves]
        leaves = tuple(leaf for _, leaf in paths_and_leaves)
        slots: dict[int, _CarriedArray] = {}
        while True:
            is_first_round = not slots
            given = [
                _unknown_value(slots[index]) if index in slots else _copy_if_mutable(leaf, shared)
                for index, leaf in enumerate(leaves)
            ]
            after, new_structure = jax.tree.flatten(step(structure.unflatten(given)))
            if not _same_structure(structure, new_structure):
                raise ValueError(
                    "A step must keep the structure of its state, static fields included, but it "
                    f"turned\n{eqx.tree_pformat(first)}\ninto\n"
                    f"{eqx.tree_pformat(new_structure.unflatten(after))}\n"
                    "Hold whatever changes in an array."
                )
            varying = dict(slots)
            for index, (name, old, new) in enumerate(zip(names, leaves, after, strict=True)):
                if index in slots or not _is_fixed(name, old, given[index], new, shared):
                    varying[index] = _find_slot(name, old, new, slots.get(index), is_first_round)
            # Another round can only find that a constant varies, or that a weak dtype must widen.
            undecided = (
                jax.typeof(leaf).weak_type if index in varying else eqx.is_array_like(leaf)
                for index, leaf in enumerate(leaves)
            )
            if varying == slots or not any(undecided):
                kept = (None if index in varying else leaf for index, leaf in enumerate(leaves))
                return CarryLayout(structure, tuple(kept), varying)
            slots = varying

    def pack(self, tree: PyTree) -> list[Array]:
        """The leaves of `tree` that vary, as plain arrays of the dtypes that are carried."""
        leaves = jax.tree.leaves(tree)
        return [
            jr.key_data(leaves[index]) if slot.key_impl else jnp.asarray(leaves[index], slot.dtype)
            for index, slot in self.slots.items()
        ]

    def unpack(self, arrays: Sequence[Array]) -> PyTree:
        """The pytree that `arrays` were packed from."""
        leaves = list(self.leaves)
        for (index, slot), array in zip(self.slots.items(), arrays, strict=True):
            leaves[index] = _as_leaf(slot, array)
        return self.structure.unflatten(leaves)

    def zeros(self, *batch: int) -> list[Array]:
        """Packed arrays of zeros, with `batch` as their leading axes."""
        return [jnp.zeros(batch + slot.shape, slot.dtype) for slot in self.slots.values()]


def array_ids(tree: PyTree) -> set[int]:
    """The identities of a pytree's arrays."""
    return {id(leaf) for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf)}


def _as_leaf(slot: _CarriedArray, array: Array) -> Array:
    """The leaf that a packed array stands for: itself, or the typed key whose data it is."""
    return jr.wrap_key_data(array, impl=slot.key_impl) if slot.key_impl else array


def _unknown_value(slot: _CarriedArray) -> Array:
    """A new tracer of the slot's shape and dtype, which cannot be mistaken for any other leaf."""
    return _as_leaf(slot, jax.lax.optimization_barrier(jnp.zeros(slot.shape, slot.dtype)))


def _copy_if_mutable(leaf: Any, shared: Collection[int]) -> Any:
    """Copies a NumPy array, since a step may change it in place and only a copy can show that."""
    return leaf.copy() if isinstance(leaf, np.ndarray) and id(leaf) not in shared else leaf


def _is_fixed(name: str, old: Any, given: Any, new: Any, shared: Collection[int]) -> bool:
    """Whether a leaf can stay out of the carry.

    It started as `old`, was handed to a step as `given`, and came back as `new`. A tracer that is
    not in `shared` is carried even if it came back as it was, because it differs from one episode
    to the next. A change to what is neither an array nor a number is refused.
    """
    if eqx.is_array(old):
        was_copied = given is not old
        if was_copied and isinstance(new, np.ndarray):
            return _same_value(old, new)
        is_same_in_every_episode = id(old) in shared or not isinstance(old, Tracer)
        return new is old and is_same_in_every_episode
    if eqx.is_array_like(old):
        return not eqx.is_array(new) and old == new
    if not _same_value(old, new):
        raise ValueError(
            f"A step changed `{name}` from {old!r} to {new!r}, but only arrays and numbers can "
            "change in a compiled loop. Keep a number there, and choose by it with `lax.switch`."
        )
    return True


def _find_slot(
    name: str, old: Any, new: Any, known: _CarriedArray | None, is_first_round: bool
) -> _CarriedArray:
    """The shape and dtype that hold `old`, `new`, and what an earlier round found (`known`)."""
    if not eqx.is_array_like(new) or is_key(old) != is_key(new):
        raise ValueError(f"A step must keep the kinds of its leaves, but `{name}` became {new!r}.")
    if is_key(new):
        data = jr.key_data(new)
        return _CarriedArray(data.shape, data.dtype, jr.key_impl(new))
    before, after = jax.typeof(old), jax.typeof(new)
    earlier_dtypes = [] if known is None else [known.dtype]
    with jax.numpy_dtype_promotion("standard"):
        widest = jnp.result_type(old, new, *earlier_dtypes)
    # A Python number has no dtype of its own, and takes that of what is put in its place. Once it
    # is carried it has one, and may widen other leaves, which are rounded back to theirs.
    dtype = widest if before.weak_type else before.dtype
    fits = before.weak_type or before.dtype == after.dtype
    if not fits and not is_first_round:
        keeps_kind = after.weak_type or _dtype_kind(before.dtype) == _dtype_kind(after.dtype)
        fits = keeps_kind and _dtype_kind(widest) == _dtype_kind(dtype)
    if before.shape != after.shape or not fits:
        raise ValueError(
            f"A step must keep the shapes and dtypes of its state, but `{name}` went from "
            f"{before.dtype}{list(before.shape)} to {after.dtype}{list(after.shape)}."
        )
    return _CarriedArray(after.shape, dtype, None)


def _dtype_kind(dtype: Any) -> list[bool]:
    """Whether a dtype is an integer, a float or complex. `dtype.kind` misreads bfloat16."""
    return [jnp.issubdtype(dtype, x) for x in (jnp.integer, jnp.floating, jnp.complexfloating)]


def _same_structure(old: Any, new: Any) -> bool:
    """Like `==` on two treedefs, but a list may stand for a tuple, and a closure be made anew."""
    if old == new:
        return True
    if old.node_data() is None or new.node_data() is None:
        return False
    old_type, old_static = old.node_data()
    new_type, new_static = new.node_data()
    return (
        (old_type is not new_type or _same_value(old_static, new_static))
        and len(old.children()) == len(new.children())
        and all(map(_same_structure, old.children(), new.children()))
    )


def _same_value(old: Any, new: Any) -> bool:
    """Whether two things that cannot be carried would act alike."""
    if old is new:
        return True
    if type(old) is not type(new) or isinstance(old, jax.Array):
        return False
    if isinstance(old, np.ndarray):
        return np.array_equal(old, new, equal_nan=old.dtype.kind in "fc")
    if isinstance(old, tuple | list):
        return len(old) == len(new) and all(map(_same_value, old, new))
    compares_by_identity = type(old).__eq__ is object.__eq__
    if isinstance(old, FunctionType | functools.partial) or compares_by_identity:
        return _same_value(_defining_parts(old), _defining_parts(new))
    return bool(old == new)


def _defining_parts(value: Any) -> tuple[Any, ...]:
    """What decides the behaviour of an object that compares by its identity."""
    if isinstance(value, FunctionType):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, value.__defaults__, [x for x in captured if x is not value]
    if isinstance(value, functools.partial):
        return value.func, value.args, list(value.keywords.items())
    return tuple(vars(value).items()) if hasattr(value, "__dict__") else (repr(value),)
