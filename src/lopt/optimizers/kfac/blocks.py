"""Approximations to one layer's block of the curvature."""

import abc
from typing import ClassVar, Literal, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from lopt.checks import check_count
from lopt.optimizers.kfac.factors import Factor, damped_inverse, diagonal, gram, sandwich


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
        return jax.tree.map(lambda x: x / inputs.shape[1], gram(inputs, self.max_factor_size))

    def pass_statistics(self, signal: Float[Array, "stack rows out"]) -> Factor:
        return gram(signal, self.max_factor_size)

    def invert(
        self, inputs: Factor, passes: Factor, damping: Float[Array, ""]
    ) -> tuple[Array, Array]:
        a_diagonal, g_diagonal = diagonal(inputs), diagonal(passes)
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
