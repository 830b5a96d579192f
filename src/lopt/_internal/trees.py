"""Small operations on pytrees, their leaves and random keys, which many packages need.

A state keeps its key as plain data of the threefry generator, so that it can be saved, and so that
a run does not depend on JAX's default generator.
"""

from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import jax.random as jr
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Key, PRNGKeyArray, PyTree, UInt32

# What `side_key` folds in. Splitting a key or drawing from it hashes counters from 0 upward, and
# never gets as far as these.
_SIDE_KEY_COUNTERS = {"restart": 0xFFFF_FFFF, "step": 0xFFFF_FFFE, "lengths": 0xFFFF_FFFD}


def as_key(seed: UInt32[Array, "*batch 2"]) -> Key[Array, "*batch"]:
    """The key that a state keeps as plain data. It does not depend on JAX's default generator."""
    return jr.wrap_key_data(seed, impl="threefry2x32")


def as_threefry(key: PRNGKeyArray) -> PRNGKeyArray:
    """`key` as a typed key of JAX's usual generator, or one drawn from it if it is of another.

    Under `vmap`, the `rbg` generators draw every lane from the first lane's key. A problem's
    numbers would then depend on which problems share its device.
    """
    key = key if is_key(key) else jr.wrap_key_data(key)
    if jr.key_impl(key) == "threefry2x32":
        return key
    return as_key(jr.bits(key, (2,), jnp.uint32))


def side_key(key: PRNGKeyArray, purpose: Literal["restart", "step", "lengths"]) -> PRNGKeyArray:
    """A key for `purpose` that is independent of `key`, and leaves `key` usable.

    If nothing draws from it the compiler drops it, whereas a split would hash on every step.
    """
    return jr.fold_in(key, _SIDE_KEY_COUNTERS[purpose])


def leaf_paths(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> list[str]:
    """The path of each leaf, in order, as in `layers[0].weight`."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf)
    return [jax.tree_util.keystr(path).removeprefix(".") for path, _ in leaves]


def copy_containers(tree: PyTree) -> PyTree:
    """The same leaves in new containers, to hand to a call that may change the containers.

    Setting a value in an `eqx.nn.State` uses it up, and a Flax NNX module changes as it runs.
    """
    return jax.tree.map(lambda leaf: leaf, tree)


def select(flag: Bool[Array, ""], chosen: PyTree, otherwise: PyTree) -> PyTree:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, otherwise)


def replace_if(condition: Bool[Array, ""], compute: Callable[[], PyTree], old: PyTree) -> PyTree:
    """Returns `compute()` if `condition` holds, and otherwise `old`.

    Under `vmap`, a plain `cond` would always run `compute`. This runs it only if the condition
    holds for some element of the batch.
    """
    return lax.cond(
        eqxi.unvmap_any(condition), lambda: select(condition, compute(), old), lambda: old
    )


def all_finite(tree: PyTree) -> Bool[Array, ""]:
    """False if any array holds a NaN or an infinity, or is so large that its sum overflows."""
    # A sum is several times as fast as a test of every element.
    return jnp.all(jnp.array([jnp.isfinite(jnp.sum(x)) for x in jax.tree.leaves(tree)], bool))


def is_key(leaf: Any) -> bool:
    """Whether `leaf` is a typed random key, or stands for one."""
    is_array = isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
    return is_array and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def as_arrays(params: PyTree) -> PyTree:
    """Makes an array of every parameter that optax would take for one.

    A `ShapeDtypeStruct` becomes zeros, and a Python float a scalar. Inside an Equinox module a
    Python float stays as it is: there it is a setting, such as dropout's probability.
    """

    def from_shape(leaf: Any) -> Any:
        is_shape = isinstance(leaf, jax.ShapeDtypeStruct) and not is_key(leaf)
        return jnp.zeros_like(leaf) if is_shape else leaf

    def convert(node: Any) -> Any:
        if isinstance(node, float | complex):
            return jnp.asarray(node, jnp.result_type(node))
        return jax.tree.map(from_shape, node)

    return jax.tree.map(convert, params, is_leaf=lambda node: isinstance(node, eqx.Module))


def as_real(name: str, value: ArrayLike) -> Array:
    """A loss or a metric as a real array. An imaginary part beyond rounding is an error."""
    value = jnp.asarray(value)
    if not jnp.iscomplexobj(value):
        return value
    message = f"{name} is complex, but must be real. Return its real part or its absolute value."
    real = value.real
    is_complex = jnp.abs(value.imag) > 1e-4 * (1 + jnp.abs(value.real))
    return eqx.error_if(real, is_complex, message)
