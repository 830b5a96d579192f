"""Decisions about pytrees that are taken inside a compiled step."""

from collections.abc import Callable

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree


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
