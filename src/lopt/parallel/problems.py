"""Spreads independent problems over the devices, and runs each device's share in blocks.

The mesh has one axis. Problems are cut along it and everything else is copied to each device, so
the devices exchange nothing but one sum. Within a device, the problems of a *block* are vectorised
and the blocks run in turn; `backend.problems_at_once` chooses their size. `map_problems` is the
entry point.
"""

import math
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
    """Gives an array a sharding, inside or outside `jit`. Every process must hold all of it."""
    if isinstance(array, Tracer):
        return lax.with_sharding_constraint(array, sharding)
    # A NumPy array has neither of the attributes that are read here.
    is_local = sharding.is_fully_addressable and getattr(array, "is_fully_addressable", True)
    if is_local or getattr(array, "sharding", None) == sharding:
        return jax.device_put(array, sharding)
    # Across processes `device_put` compares the values, and so rejects NaN.
    on_host = np.asarray(array)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: on_host[index])


def replicate(tree: PyTree, mesh: Mesh) -> PyTree:
    """Copies a pytree's arrays to every device: once, however often an array occurs in it."""
    arrays = {id(leaf): leaf for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf)}
    placed = {identity: place(array, replicated(mesh)) for identity, array in arrays.items()}
    return jax.tree.map(lambda leaf: placed.get(id(leaf), leaf), tree)


def split_on_every_device(key: PRNGKeyArray, count: int) -> Key[Array, " count"]:
    """Splits `key` into `count` keys, all of which every device computes for itself.

    Without the constraint, XLA would have each device compute some, and then exchange them.
    """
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
    max_block_size: int | None = None,
) -> tuple[PyTree, PyTree]:
    """Computes `summand, result = prepare(shared)(problem)` for every problem.

    **Arguments:**

    - `prepare`: Called on each device, with that device's copy of `shared`.
    - `shared`: Everything that the problems have in common.
    - `problems`: Arrays with the problems on their leading axis.
    - `vectorise`: False if a problem takes more memory than its arrays in `problems` suggest. A CPU
        then runs them one at a time.
    - `max_block_size`: The most problems that an accelerator has the memory for. By default, all.

    **Returns:**

    The sum of the summands, which is all that the devices exchange, and the stacked results.
    """
    num_problems = len(jax.tree.leaves(problems)[0])
    num_devices = _count_devices()
    # Only arrays can be arguments of `shard_map`.
    shared_arrays, shared_static = eqx.partition(shared, eqx.is_array)

    def on_device(shared_arrays: PyTree, problems: PyTree, is_real: Array) -> tuple[PyTree, PyTree]:
        """Runs one device's share of the problems. `is_real` is false for those that pad it."""
        run = prepare(eqx.combine(shared_arrays, shared_static))
        # A traced function can return only arrays, so `unravel` is handed out through this list.
        unravels = []

        # As one vector, the summands take few kernels to add, and one exchange between devices.
        def run_and_ravel(problem: PyTree) -> tuple[Array, PyTree]:
            summand, result = run(problem)
            vector, unravel = ravel_pytree(summand)
            unravels.append(unravel)
            return vector, result

        map_blocks = adapt_to_cpu(_map_blocks)
        vectors, results = map_blocks(run_and_ravel, problems, vectorise, max_block_size)
        total = jnp.sum(vectors, axis=0, where=is_real[:, None])
        if num_devices > 1 and total.size > 0:
            total = lax.psum(total, DEVICE_AXIS)
        unravel = unravels[0]
        return unravel(total), results

    if num_devices == 1:
        return on_device(shared_arrays, problems, jnp.ones(num_problems, bool))

    # Every device must get as many problems, so they are padded with copies that are not counted.
    num_padded = math.ceil(num_problems / num_devices) * num_devices
    indices = np.arange(num_padded)
    if num_padded > num_problems:
        problems = jax.tree.map(lambda x: x[indices % num_problems], problems)
    is_real = jnp.asarray(indices < num_problems)

    whole, split = PartitionSpec(), PartitionSpec(DEVICE_AXIS)
    # With `check_vma`, a user's `scan` over a constant carry would raise.
    on_all_devices = jax.shard_map(
        on_device, in_specs=(whole, split, split), out_specs=(whole, split), check_vma=False
    )
    totals, results = on_all_devices(shared_arrays, problems, is_real)
    return totals, jax.tree.map(lambda x: x[:num_problems], results)


def _count_devices() -> int:
    """How many devices `use_mesh` has given to the problems."""
    return jax.sharding.get_abstract_mesh().shape.get(DEVICE_AXIS, 1)


def _map_blocks(
    run: Callable[[PyTree], PyTree], problems: PyTree, vectorise: bool, max_block_size: int | None
) -> PyTree:
    """Applies `run` to each of one device's problems, a block at a time."""
    leaves = jax.tree.leaves(problems)
    num_problems = len(leaves[0])
    bytes_per_problem = None
    if vectorise:
        bytes_per_problem = sum(x.size * x.dtype.itemsize for x in leaves) // num_problems
    block_size = backend.problems_at_once(num_problems, bytes_per_problem, max_block_size)

    if block_size == 1:
        # This `vmap` maps over no array. It only defines the axis name that `any_in_block` needs.
        def run_alone(problem: PyTree) -> PyTree:
            with_block_axis = jax.vmap(
                lambda: run(problem), in_axes=(), out_axes=None, axis_name=_BLOCK_AXIS, axis_size=1
            )
            return with_block_axis()

        return lax.map(run_alone, problems)

    num_blocks = num_problems // block_size
    blocks = jax.tree.map(lambda x: x.reshape(num_blocks, block_size, *x.shape[1:]), problems)
    outputs = lax.map(jax.vmap(run, axis_name=_BLOCK_AXIS), blocks)
    return jax.tree.map(lambda x: x.reshape(num_problems, *x.shape[2:]), outputs)
