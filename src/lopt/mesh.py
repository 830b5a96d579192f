"""The mesh of devices, and where arrays lie on it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

DEVICES = "lopt_devices"


def make_mesh(devices: Sequence[Any]) -> Mesh:
    """A mesh with one axis, along which problems are spread."""
    return Mesh(np.array(devices), (DEVICES,))


def use_mesh(mesh: Mesh) -> AbstractContextManager[Any]:
    """Makes `map_problems` spread its work over `mesh`. Enter it inside a jitted function."""
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def replicated(mesh: Mesh) -> NamedSharding:
    """A whole copy on every device."""
    return NamedSharding(mesh, PartitionSpec())


def by_problem(mesh: Mesh, num_problems: int) -> NamedSharding:
    """The leading axis cut among the devices, if they divide it; otherwise a copy on each."""
    if mesh.size == 1 or num_problems % mesh.size:
        return replicated(mesh)
    return NamedSharding(mesh, PartitionSpec(DEVICES))


def place(array: Any, sharding: jax.sharding.Sharding) -> Array:
    """Lays out an array that every process holds whole."""
    if isinstance(array, Tracer):
        return lax.with_sharding_constraint(array, sharding)
    local = sharding.is_fully_addressable and getattr(array, "is_fully_addressable", True)
    if local or getattr(array, "sharding", None) == sharding:
        return jax.device_put(array, sharding)
    # Across processes `device_put` compares the values, and so rejects NaN.
    return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)


def replicate(tree: PyTree, mesh: Mesh) -> PyTree:
    """Copies a pytree's arrays to every device: once, however often an array occurs in it."""
    arrays = {id(leaf): leaf for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf)}
    placed = {name: place(array, replicated(mesh)) for name, array in arrays.items()}
    return jax.tree.map(lambda leaf: placed.get(id(leaf), leaf), tree)
