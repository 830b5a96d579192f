"""Divides K-FAC's factors and inverses among devices, by their rows.

JAX shards only an axis that the devices divide, and a layer's bias gives its input factor an odd
number of rows. So the matrices are kept padded. A step works on them without the padding, gathers
what it needs, and pads its results again.
"""

from typing import Any, TypeVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PyTree

from lopt.kfac.state import KFACState
from lopt.parallel import backend

_State = TypeVar("_State")


@final
class ShardedMatrices(eqx.Module):
    """A stack of matrices with `num_rows` rows each, padded to divide evenly among devices."""

    padded: Float[Array, "stack rows columns"]
    num_rows: int = eqx.field(static=True)
    sharding: NamedSharding = eqx.field(static=True)

    def __init__(self, matrices: Array, sharding: NamedSharding):
        self.num_rows = matrices.shape[1]
        self.sharding = sharding
        padding = (0, 0), (0, -self.num_rows % sharding.num_devices), (0, 0)
        self.padded = jax.lax.with_sharding_constraint(jnp.pad(matrices, padding), sharding)


def shard_state(state: _State, mesh: Mesh) -> _State:
    """Divides the factors and their inverses, which are most of K-FAC's state, among devices.

    `update` takes the result in place of the state, under `jit`, and returns one like it.

    ```python
    mesh = jax.sharding.Mesh(jax.devices(), "batch")
    state = lopt.kfac.shard_state(kfac.init(model, predict=predict, batch=batch), mesh)
    ```

    **Arguments:**

    - `state`: The state of a `KFAC` or a `KFACController`, or any pytree that holds one.
    - `mesh`: The devices, along all its axes. Those must be automatic, as a `Mesh`'s are.

    **Returns:**

    The state, of which each device holds an equal share.
    """
    if not mesh.are_all_axes_auto:
        raise ValueError("`mesh` must have automatic axes. Make it with `jax.sharding.Mesh`.")
    if not any(map(_is_kfac_state, jax.tree.leaves(state, _is_kfac_state))):
        raise ValueError(f"`state` holds no state of K-FAC: it is a {type(state).__name__}.")
    by_rows = NamedSharding(mesh, PartitionSpec(None, mesh.axis_names))

    def shard_matrices(array: Array) -> Any:
        return ShardedMatrices(array, by_rows) if array.ndim == 3 else array

    def shard(node: Any) -> Any:
        if not _is_kfac_state(node):
            return node
        average, inverses = jax.tree.map(shard_matrices, (node.average, node.inverses))
        return KFACState(node.calls, average, inverses, node.velocity, node.stats)

    return eqx.filter_jit(jax.tree.map)(shard, unpadded(state), is_leaf=_is_kfac_state)


def unpadded(state: PyTree) -> PyTree:
    """The state with a plain array in place of each `ShardedMatrices`, as a step needs it."""

    def unpad(node: Any) -> Any:
        if not _is_sharded(node):
            return node
        return _replicate_on_cpu(node.padded, node.sharding)[:, : node.num_rows]

    return jax.tree.map(unpad, state, is_leaf=_is_sharded)


def sharded_like(state: PyTree, like: PyTree) -> PyTree:
    """Pads and shards the matrices of a new `state` wherever the old one, `like`, had them so."""

    def shard(old: Any, new: Any) -> Any:
        if not _is_sharded(old):
            return new
        return ShardedMatrices(_replicate_on_cpu(new, old.sharding), old.sharding)

    return jax.tree.map(shard, like, state, is_leaf=_is_sharded)


def _replicate_on_cpu(array: Array, sharding: NamedSharding) -> Array:
    """On CPU devices, gives each the whole array. On others it does nothing.

    CPU devices can deadlock if one exchange is under way in a `cond` and another outside it. They
    share their memory anyway, so they gather everything before the step.
    """
    whole = sharding.update(spec=PartitionSpec())
    return jax.lax.with_sharding_constraint(array, whole) if backend.on_cpu() else array


def _is_sharded(node: Any) -> bool:
    return isinstance(node, ShardedMatrices)


def _is_kfac_state(node: Any) -> bool:
    return isinstance(node, KFACState)
