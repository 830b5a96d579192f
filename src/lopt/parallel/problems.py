"""Spreads independent problems over the devices, and runs each device's share in blocks.

The mesh has one axis. Problems are cut along it and everything else is copied to each device, so
the devices exchange nothing but one sum. Within a device, the problems of a *block* are vectorised
and the blocks run in turn; `backend.problems_at_once` chooses their size.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Key, PRNGKeyArray, PyTree

from lopt.parallel import backend
from lopt.parallel.rewriting import adapt_to_cpu

DEVICE_AXIS = "lopt_devices"
_BLOCK_AXIS = "lopt_block"


def make_mesh(devices: Sequence[Any]) -> Mesh:
    """A mesh with one axis, along which problems are spread."""
    return Mesh(np.array(devices), (DEVICE_AXIS,))


def use_mesh(mesh: Mesh) -> AbstractContextManager[Any]:
    """Makes `map_problems` spread its work over `mesh`. Enter it inside a jitted function."""
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def replicated(mesh: Mesh) -> NamedSharding:
    """A whole copy on every device."""
    return NamedSharding(mesh, PartitionSpec())


def sharded_by_problem(mesh: Mesh, num_problems: int) -> NamedSharding:
    """The leading axis cut among the devices, if they divide it; otherwise a copy on each."""
    if mesh.size == 1 or num_problems % mesh.size:
        return replicated(mesh)
    return NamedSharding(mesh, PartitionSpec(DEVICE_AXIS))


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
    placed = {identity: place(array, replicated(mesh)) for identity, array in arrays.items()}
    return jax.tree.map(lambda leaf: placed.get(id(leaf), leaf), tree)


def split_on_every_device(key: PRNGKeyArray, count: int) -> Key[Array, " count"]:
    """A key for each problem. Left to itself, XLA shares out this work and exchanges the parts."""
    keys = jax.random.split(key, count)
    return lax.with_sharding_constraint(keys, PartitionSpec()) if _count_devices() > 1 else keys


def any_in_block(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Whether `flag` holds for any problem that is vectorised with this one.

    Under `vmap`, a `cond` on a problem's own flag would run both branches on every step. This flag
    is the same for the whole block, so a `cond` on it runs only one. Call it within `map_problems`.
    """
    return lax.pmax(flag.astype(jnp.int32), _BLOCK_AXIS) > 0


def map_problems(
    prepare: Callable[[PyTree], Callable[[PyTree], tuple[PyTree, PyTree]]],
    shared: PyTree,
    problems: PyTree,
    *,
    vectorise: bool = True,
    most_at_once: int | None = None,
) -> tuple[PyTree, PyTree]:
    """Computes `summand, result = prepare(shared)(problem)` for every problem.

    **Arguments:**

    - `prepare`: Called on each device, with that device's copy of `shared`.
    - `shared`: Everything that the problems have in common.
    - `problems`: Arrays with the problems on their leading axis.
    - `vectorise`: False if the problems are larger than their arrays suggest.
    - `most_at_once`: How many of them an accelerator has the memory for, if not for all.

    **Returns:**

    The sum of the summands, which is all that the devices exchange, and the stacked results.
    """
    count, devices = len(jax.tree.leaves(problems)[0]), _count_devices()
    arrays, rest = eqx.partition(shared, eqx.is_array)

    def on_device(arrays: PyTree, problems: PyTree, is_real: Array) -> tuple[PyTree, PyTree]:
        run, unravels = prepare(eqx.combine(arrays, rest)), []

        # As one vector, the summands take few kernels, and one exchange for the devices to wait at.
        def run_and_pack(problem: PyTree) -> tuple[Array, PyTree]:
            summand, result = run(problem)
            vector, unravel = ravel_pytree(summand)
            unravels.append(unravel)
            return vector, result

        vectors, results = adapt_to_cpu(_map_blocks)(
            run_and_pack, problems, vectorise, most_at_once
        )
        total = jnp.sum(vectors, axis=0, where=is_real[:, None])
        total = lax.psum(total, DEVICE_AXIS) if devices > 1 and total.size else total
        return unravels[0](total), results

    if devices == 1:
        return on_device(arrays, problems, jnp.ones(count, bool))

    # Devices that do not divide the problems fill up with copies, which count for nothing.
    indices = np.arange(-(-count // devices) * devices)
    if len(indices) > count:
        problems = jax.tree.map(lambda x: x[indices % count], problems)
    whole, cut = PartitionSpec(), PartitionSpec(DEVICE_AXIS)
    # With `check_vma`, a user's `scan` over a constant carry would raise.
    totals, results = jax.shard_map(
        on_device, in_specs=(whole, cut, cut), out_specs=(whole, cut), check_vma=False
    )(arrays, problems, jnp.asarray(indices < count))
    return totals, jax.tree.map(lambda x: x[:count], results)


def _count_devices() -> int:
    """How many devices `use_mesh` has given to the problems."""
    return jax.sharding.get_abstract_mesh().shape.get(DEVICE_AXIS, 1)


def _map_blocks(
    run: Callable[[PyTree], PyTree], problems: PyTree, vectorise: bool, most: int | None
) -> PyTree:
    """Applies `run` to each of one device's problems, a block at a time."""
    leaves = jax.tree.leaves(problems)
    count = len(leaves[0])
    size = backend.problems_at_once(
        count, sum(x.size * x.dtype.itemsize for x in leaves) // count if vectorise else None, most
    )
    if size == 1:
        # An axis that no array has: `any_in_block` finds its name, and nothing is vectorised.
        def alone(problem: PyTree) -> PyTree:
            return jax.vmap(lambda: run(problem), (), None, _BLOCK_AXIS, axis_size=1)()

        return lax.map(alone, problems)
    blocks = jax.tree.map(lambda x: x.reshape(count // size, size, *x.shape[1:]), problems)
    outputs = lax.map(jax.vmap(run, axis_name=_BLOCK_AXIS), blocks)
    return jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), outputs)
