"""Which leaves of `meta` are trained."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

Mask = tuple[bool, ...]


def trainable_mask(meta: PyTree, trainable: PyTree) -> Mask:
    """One flag for each leaf of `meta`, from an Equinox filter spec. Only floats are trained."""
    try:
        chosen = eqx.filter(meta, True if trainable is None else trainable, replace=False)
    except ValueError as error:
        raise ValueError(f"`trainable` is not a filter spec that fits `meta`: {error}") from error
    mask = tuple(eqx.is_inexact_array(leaf) for leaf in jax.tree.leaves(chosen))
    if not any(mask):
        raise ValueError(
            f"`meta` ({type(meta).__name__}) has nothing to train. Meta-parameters are its "
            "floating-point arrays (not Python numbers) that `trainable` selects."
        )
    return mask


def partition(meta: PyTree, mask: Mask) -> tuple[PyTree, PyTree]:
    """The trained leaves of `meta` and the others, each with `None` in the other's places."""
    structure = jax.tree.structure(meta)
    if structure.num_leaves != len(mask):
        raise ValueError(
            f"`meta` has {structure.num_leaves} leaves, but the state was made for {len(mask)}."
        )
    return eqx.partition(meta, structure.unflatten(mask))


def ravel(weights: PyTree) -> tuple[Float[Array, " size"], Callable[[Array], PyTree]]:
    """The weights as one real vector, in float32 or wider, and the function that undoes that.

    A complex weight gives its real and its imaginary part, so each gets noise of its own. Undoing
    a gradient in the vector then gives the direction uphill, which is what optax expects.
    """
    wide = any(jnp.finfo(leaf.dtype).bits == 64 for leaf in jax.tree.leaves(weights))
    dtype = jnp.float64 if wide else jnp.float32

    def to_real(leaf: Array) -> Array:
        parts = jnp.stack([leaf.real, leaf.imag]) if jnp.iscomplexobj(leaf) else leaf
        return jnp.asarray(parts, dtype)

    def from_real(parts: Array, like: Array) -> Array:
        leaf = jax.lax.complex(parts[0], parts[1]) if jnp.iscomplexobj(like) else parts
        return leaf.astype(like.dtype)

    vector, unravel = ravel_pytree(jax.tree.map(to_real, weights))
    return vector, lambda vector: jax.tree.map(from_real, unravel(vector), weights)


def norm(tree: PyTree) -> Float[Array, ""]:
    """The Euclidean norm of all of a pytree's arrays."""
    return jnp.linalg.norm(ravel(tree)[0])
