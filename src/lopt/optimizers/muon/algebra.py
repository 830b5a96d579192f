"""Orthogonalising and whitening a matrix, by matrix products alone."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Matrix = Float[Array, "rows columns"]
Factors = tuple[Float[Array, "..."], Float[Array, "..."]]
"""What multiplies a matrix on the left and on the right: a square array, or only its diagonal."""

# The quintic of Jordan et al. 2024, which takes singular values to about 1 in five steps.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_NUM_STEPS = 5


def rms(x: Float[Array, "..."]) -> Float[Array, ""]:
    """The root mean square. It is never zero, so it is safe to divide by."""
    return jnp.sqrt(jnp.mean(jnp.square(x)) + 1e-35)


@jax.custom_jvp
def normalise(x: Matrix) -> Matrix:
    """`x` over its RMS. At zero its derivative is taken as zero: a chain of them would overflow."""
    return x / rms(x)


@normalise.defjvp
def _normalise_jvp(primals: tuple[Matrix], tangents: tuple[Matrix]) -> tuple[Matrix, Matrix]:
    (x,), (tangent,) = primals, tangents
    unit, gain = normalise(x), jnp.where(jnp.any(x != 0), 1 / rms(x), 0)
    return unit, gain * (tangent - unit * jnp.mean(unit * tangent))


def orthogonalise(matrix: Matrix) -> Matrix:
    """Newton-Schulz steps towards the nearest matrix whose singular values are all 1."""
    rows, columns = matrix.shape
    if rows > columns:
        return orthogonalise(matrix.T).T
    matrix = matrix / (rms(matrix) * matrix.size**0.5)
    identity = jnp.eye(rows, dtype=matrix.dtype)

    def quintic(gram: Array) -> Array:
        return _A * identity + _B * gram + _C * (gram @ gram)

    if columns < 2 * rows:
        return lax.fori_loop(0, _NUM_STEPS, lambda _, x: quintic(x @ x.T) @ x, matrix)

    # The same steps, taken on the small Gram matrix, touch a long matrix twice and not ten times.
    def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        product, gram = carry
        factor = quintic(gram)
        return factor @ product, factor @ gram @ factor

    return lax.fori_loop(0, _NUM_STEPS, step, (identity, matrix @ matrix.T))[0] @ matrix


def concentration(unit: Matrix) -> Float[Array, ""]:
    """From 0 if all the singular values are equal, to 1 at rank one. `unit` has an RMS of 1."""
    unit = unit if unit.shape[0] <= unit.shape[1] else unit.T
    short, long = unit.shape
    return jnp.log(jnp.maximum(short * (rms(unit @ unit.T) / long) ** 2, 1)) / math.log(short)


def init_factors(rows: int, columns: int) -> Factors:
    """Identities. The longer side is a diagonal if need be, for a state of at most 4 matrices."""
    fit = rows**2 + columns**2 + 4 <= 3 * rows * columns

    def identity(size: int) -> Array:
        dense = fit or size == min(rows, columns)
        return jnp.eye(size, dtype=jnp.float32) if dense else jnp.ones(size, jnp.float32)

    return identity(rows), identity(columns)


def whiten(factors: Factors, matrix: Matrix) -> Matrix:
    """L X Rᵀ, for the factors L and R."""
    left, right = factors
    matrix = left @ matrix if left.ndim == 2 else left[:, None] * matrix
    return matrix @ right.T if right.ndim == 2 else matrix * right[None, :]


def update_factors(
    factors: Factors,
    white: Matrix,
    rate: Float[Array, ""],
    dense_strength: Float[Array, ""],
    diagonal_strength: Float[Array, ""],
) -> Factors:
    """Moves each factor Q towards (I + k C)⁻¹, by at most `rate` in a typical direction.

    `white` is the whitened gradient, with an RMS of 1. C is its covariance on Q's side, and k is
    the strength. At 0 a factor stays the identity. As k grows, it tends to a multiple of the
    inverse cube root of the raw gradient's covariance.
    """

    def update(factor: Array, x: Array) -> Array:
        strength = dense_strength if factor.ndim == 2 else diagonal_strength
        step = rate / (1 + strength)
        if factor.ndim == 1:
            return (factor + step) / (1 + step * (1 + strength * jnp.mean(jnp.square(x), 1)))
        pull = strength / x.shape[1] * (x @ x.T)
        # Bounding the step by the norm keeps a gradient of low rank from overshooting.
        step = step / (1 + step * (1 + len(x) * rms(pull)))
        return factor + step * (jnp.eye(len(x), dtype=x.dtype) - factor - pull @ factor)

    return update(factors[0], white), update(factors[1], white.T)
