"""One side of a Kronecker block: a stack of symmetric matrices, or of their diagonals."""

import jax.numpy as jnp
import jax.scipy.linalg
from jaxtyping import Array, Float

# Either (stack, n, n) or (stack, n).
Factor = Float[Array, "stack ..."]


def gram(rows: Float[Array, "stack rows n"], max_size: int) -> Factor:
    """Σ x xᵀ over the rows, or only its diagonal if it is larger than `max_size`."""
    if rows.shape[-1] > max_size or rows.shape[-1] == 1:
        return jnp.sum(rows**2, axis=1)
    return jnp.einsum("sri,srj->sij", rows, rows)


def diagonal(factor: Factor) -> Float[Array, "stack n"]:
    return factor if factor.ndim == 2 else jnp.diagonal(factor, axis1=1, axis2=2)


def damped_inverse(
    factor: Factor, scale: Float[Array, " stack"], shift: Float[Array, " stack"]
) -> Factor:
    """The inverse of `scale * factor + shift * I`."""
    if factor.ndim == 2:
        return 1 / (scale[:, None] * factor + shift[:, None])
    # Rounding leaves a singular factor with negative eigenvalues of about this size, and Cholesky
    # fails unless the shift outweighs them.
    shift = jnp.maximum(shift, 4 * jnp.finfo(factor.dtype).eps * scale * diagonal(factor).sum(1))
    identity = jnp.broadcast_to(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor.shape)
    root = jax.lax.linalg.cholesky(
        scale[:, None, None] * factor + shift[:, None, None] * identity, symmetrize_input=False
    )
    return jax.scipy.linalg.cho_solve((root, True), identity)


def sandwich(
    left: Factor, matrix: Float[Array, "stack m n"], right: Factor
) -> Float[Array, "stack m n"]:
    """The product of the three."""
    matrix = left[:, :, None] * matrix if left.ndim == 2 else left @ matrix
    return matrix * right[:, None, :] if right.ndim == 2 else matrix @ right
