"""Small operations on pytrees and their leaves."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, PyTree


def select(flag: Bool[Array, ""], chosen: PyTree, otherwise: PyTree) -> PyTree:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, otherwise)


def replace_if(condition: Bool[Array, ""], compute: Callable[[], PyTree], old: PyTree) -> PyTree:
    """`compute()` if `condition` holds, else `old`. Under `vmap` it runs only if some lane asks."""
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
    return eqx.error_if(value.real, jnp.abs(value.imag) > 1e-4 * (1 + jnp.abs(value.real)), message)
