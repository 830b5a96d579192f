"""Approximations to one layer's block of the curvature.

One side of a Kronecker block: a stack of symmetric matrices, or of their diagonals.
"""

import abc
import functools
import itertools
from typing import ClassVar, Literal, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from lopt._internal.checks import check_count
from lopt.parallel import backend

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


def gram_factor(rows: Float[Array, "stack rows n"], max_size: int) -> Factor:
    """Σ x xᵀ over the rows, or only its diagonal if it is larger than `max_size`."""
    size = rows.shape[-1]
    if size > max_size or size == 1:
        return jnp.sum(rows**2, axis=1)
    pairs = [(rows[..., start:], rows[..., start:stop]) for start, stop in _strips(size)]
    return Symmetric(
        tuple(jnp.einsum("sri,srj->sij", *pair, precision=PRECISION) for pair in pairs)
    )


def factor_diagonal(factor: Factor) -> Float[Array, "stack n"]:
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
    shift = jnp.maximum(
        shift, 4 * jnp.finfo(shift.dtype).eps * scale * factor_diagonal(factor).sum(1)
    )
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


@final
class Tokens(eqx.Module):
    """An embedding's inputs: one-hot rows of length `size`, given by the index of each one.

    An index of `size` stands for a row of zeros. `num_rows`, if given, is how many rows count in
    the mean; the others are padding, and have that index.
    """

    indices: Int[Array, "stack rows"]
    size: int = eqx.field(static=True)
    dtype: jnp.dtype = eqx.field(static=True)
    num_rows: Float[Array, " stack"] | None = None

    def frequencies(self) -> Float[Array, "stack size"]:
        """The share of the rows that have each index: the diagonal of their covariance."""

        def count(indices: Array) -> Array:
            return jnp.zeros(self.size, self.dtype).at[indices].add(1, mode="drop")

        num_rows = self.indices.shape[1] if self.num_rows is None else self.num_rows[:, None]
        return jax.vmap(count)(self.indices) / num_rows


class AbstractBlock(eqx.Module):
    """Estimates and inverts one layer's curvature.

    A weight comes as a matrix of shape `(stack, out, in)`, with any bias as a last column. Other
    leaves keep their shapes. The model is run backwards once or more per batch, and `reads` says
    which signal the block gets from each pass. The 1/B is already in it.

    - `"rows"`: The cotangents g/√B on the layer's outputs, `(stack, rows, out)`. Only for weights.
    - `"squares"`: The mean over the examples of their squared gradients.
    - `"gradient"`: The sum of the examples' gradients, over √B. Every leaf has this.
    """

    reads: eqx.AbstractClassVar[Literal["rows", "squares", "gradient"]]

    def input_statistics(self, inputs: Float[Array, "stack rows in"] | Tokens) -> PyTree:
        """What to keep of the layer's inputs. Called once a batch, if the block reads rows.

        Rows of padding come as zeros, and the others are scaled so that the mean of a aᵀ over all
        the rows is that over those alone. A complex row comes as two real ones.
        """
        return None

    @abc.abstractmethod
    def pass_statistics(self, signal: Float[Array, "..."]) -> PyTree:
        """What to keep of one pass. It is summed over a batch's passes."""

    @abc.abstractmethod
    def invert(self, inputs: PyTree, passes: PyTree, damping: Float[Array, ""]) -> PyTree:
        """Makes what `precondition` needs from the moving averages of both statistics."""

    @abc.abstractmethod
    def precondition(
        self, inverse: PyTree, gradient: Float[Array, "*shape"]
    ) -> Float[Array, "*shape"]:
        """Multiplies the gradient by the inverse of the damped block."""


@final
class Kronecker(AbstractBlock):
    """G ⊗ A, where A = (1/R) Σ a aᵀ over the inputs and G = (1/B) Σ g gᵀ over the cotangents.

    The damping is split between the factors by their mean eigenvalues (Martens and Grosse 2015).

    **Arguments:**

    - `max_factor_size`: A factor with more rows than this keeps only its diagonal.
    """

    max_factor_size: int = eqx.field(static=True, default=4096)
    reads: ClassVar[Literal["rows"]] = "rows"

    def __check_init__(self) -> None:
        check_count("max_factor_size", self.max_factor_size)

    def input_statistics(self, inputs: Float[Array, "stack rows in"] | Tokens) -> Factor:
        if isinstance(inputs, Tokens):
            return inputs.frequencies()
        return jax.tree.map(
            lambda x: x / inputs.shape[1], gram_factor(inputs, self.max_factor_size)
        )

    def pass_statistics(self, signal: Float[Array, "stack rows out"]) -> Factor:
        return gram_factor(signal, self.max_factor_size)

    def invert(
        self, inputs: Factor, passes: Factor, damping: Float[Array, ""]
    ) -> tuple[Array, Array]:
        a_diagonal, g_diagonal = factor_diagonal(inputs), factor_diagonal(passes)
        a, g = a_diagonal.mean(1), g_diagonal.mean(1)
        one, zero = jnp.ones_like(a), jnp.zeros_like(a)
        # A factor that is one number can move into the other, which makes the inverse exact.
        if a_diagonal.shape[1] == 1:
            return one[:, None], damped_inverse(passes, a, damping + zero)
        if g_diagonal.shape[1] == 1:
            return damped_inverse(inputs, g, damping + zero), one[:, None]
        # If either factor is zero then so is the block, and only the damping is left.
        nonzero = jnp.minimum(a, g) > jnp.finfo(a.dtype).tiny
        balance = jnp.sqrt(jnp.where(nonzero, a, 1)) / jnp.sqrt(jnp.where(nonzero, g, 1))
        scale, root = jnp.where(nonzero, one, zero), jnp.sqrt(damping)
        return (
            damped_inverse(inputs, scale, root * balance),
            damped_inverse(passes, scale, root / balance),
        )

    def precondition(self, inverse: tuple[Array, Array], gradient: Array) -> Array:
        return sandwich(inverse[1], gradient, inverse[0])


class _AbstractDiagonalBlock(AbstractBlock):
    def invert(self, inputs: None, passes: Array, damping: Float[Array, ""]) -> Array:
        return 1 / (passes + damping)

    def precondition(self, inverse: Array, gradient: Array) -> Array:
        return inverse * gradient


@final
class Diagonal(_AbstractDiagonalBlock):
    """The block's diagonal: the mean over the examples of their squared gradients."""

    reads: ClassVar[Literal["squares"]] = "squares"

    def pass_statistics(self, signal: Array) -> Array:
        return signal


@final
class Generic(_AbstractDiagonalBlock):
    """The same diagonal, estimated as (Σₙ gradₙ)²/B. That is noisier, but suits any leaf."""

    reads: ClassVar[Literal["gradient"]] = "gradient"

    def pass_statistics(self, signal: Array) -> Array:
        return signal**2
