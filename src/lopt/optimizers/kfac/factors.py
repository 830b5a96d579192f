"""One side of a Kronecker block: a stack of symmetric matrices, or of their diagonals."""

import functools
import itertools
from typing import final

import equinox as eqx
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax
from jaxtyping import Array, Float

from lopt import backend

# By default an accelerator rounds a product's operands to TF32 or bfloat16. That error outweighs
# the damping, and leaves a factor indefinite. Each of K-FAC's own products asks for this, since
# `jax.default_matmul_precision` would also reach the derivatives of the user's model.
PRECISION = lax.Precision.HIGHEST
_matmul = functools.partial(jnp.matmul, precision=PRECISION)


@final
class Symmetric(eqx.Module):
    """Symmetric matrices, as strips of columns that run from the diagonal down.

    Most of the upper triangle is thus never computed, averaged, stored or sent.
    """

    strips: tuple[Float[Array, "..."], ...]

    def dense(self) -> Float[Array, "stack n n"]:
        """The whole matrices."""
        matrix = self.strips[-1]
        for strip in reversed(self.strips[:-1]):
            above = strip[:, strip.shape[2] :].mT
            matrix = jnp.concatenate([strip, jnp.concatenate([above, matrix], 1)], 2)
        return matrix


Factor = Symmetric | Float[Array, "stack _"]
Inverse = Float[Array, "stack ..."]  # (stack, n, n), or (stack, n) if it is diagonal


def gram(rows: Float[Array, "stack rows n"], max_size: int) -> Factor:
    """Σ x xᵀ over the rows, or only its diagonal if it is larger than `max_size`."""
    size = rows.shape[-1]
    if size > max_size or size == 1:
        return jnp.sum(rows**2, axis=1)
    pairs = [(rows[..., start:], rows[..., start:stop]) for start, stop in _strips(size)]
    return Symmetric(
        tuple(jnp.einsum("sri,srj->sij", *pair, precision=PRECISION) for pair in pairs)
    )


def diagonal(factor: Factor) -> Float[Array, "stack n"]:
    if not isinstance(factor, Symmetric):
        return factor
    return jnp.concatenate([jnp.diagonal(strip, 0, 1, 2) for strip in factor.strips], 1)


def damped_inverse(
    factor: Factor, scale: Float[Array, " stack"], shift: Float[Array, " stack"]
) -> Inverse:
    """The inverse of `scale * factor + shift * I`."""
    if not isinstance(factor, Symmetric):
        return 1 / (scale[:, None] * factor + shift[:, None])
    # Rounding leaves a singular factor with negative eigenvalues of about this size, and Cholesky
    # fails unless the shift outweighs them.
    shift = jnp.maximum(shift, 4 * jnp.finfo(shift.dtype).eps * scale * diagonal(factor).sum(1))
    matrix = scale[:, None, None] * factor.dense()
    matrix += shift[:, None, None] * jnp.eye(matrix.shape[1], dtype=matrix.dtype)[None]
    return _invert(matrix[0])[None] if len(matrix) == 1 else jax.vmap(_invert)(matrix)


@jax.custom_jvp
def _invert(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    return backend.unbatched(_invert_by_cholesky)(matrix)


@_invert.defjvp
def _invert_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _invert(*primals)
    return inverse, -_matmul(_matmul(inverse, tangents[0]), inverse)


def _invert_by_cholesky(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    # LAPACK reads by columns. Without the two transposes, which change no value, that order would
    # spread to the state, and every step would copy the factors into it and the inverses out.
    root, size = lax.linalg.cholesky(matrix.T, symmetrize_input=False), len(matrix)

    def strip(start: int, stop: int) -> Array:
        # A trailing block of the inverse depends only on that of the root, which halves the work.
        identity = jnp.eye(size - start, stop - start, dtype=matrix.dtype)
        return jax.scipy.linalg.cho_solve((root[start:, start:], True), identity)[None]

    return Symmetric(tuple(strip(*ends) for ends in _strips(size))).dense()[0].T


def sandwich(
    left: Inverse, matrix: Float[Array, "stack m n"], right: Inverse
) -> Float[Array, "stack m n"]:
    """The product of the three."""
    matrix = left[:, :, None] * matrix if left.ndim == 2 else _matmul(left, matrix)
    return matrix * right[:, None, :] if right.ndim == 2 else _matmul(matrix, right)


def _strips(size: int) -> list[tuple[int, int]]:
    """Where each strip starts and stops. More or narrower ones would lose more than they save."""
    count = min(4, max(1, size // 240))
    return list(itertools.pairwise([*(size * i // count // 16 * 16 for i in range(count)), size]))
