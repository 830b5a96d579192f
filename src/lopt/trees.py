"""Operations on pytrees that the estimators and the optimizers share."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree


def select(flag: Bool[Array, ""], chosen: PyTree, otherwise: PyTree) -> PyTree:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, otherwise)
