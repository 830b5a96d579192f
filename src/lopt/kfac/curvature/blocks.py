"""The approximations to one layer's block of the curvature, and the linear algebra behind them.

K-FAC treats the curvature as block-diagonal, with one block for each layer. `AbstractBlock` says
how a block is estimated, inverted and applied. `Kronecker` is the block of a weight matrix,
`Diagonal` that of a scale or a shift, and `Generic` the fallback that suits any leaf.

A *factor* is one side of a Kronecker block: a stack of symmetric matrices, or of their diagonals
alone if the matrices would be too large. The leading `stack` axis counts the independent matrices
in one leaf, such as a convolution's groups or the layers of a scan. The functions at the end of the
file make factors and invert them.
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

from lopt._internal.checks import check_choice, check_count
from lopt.parallel import backend

# By default an accelerator rounds a product's operands to TF32 or bfloat16. That error outweighs
# the damping, and leaves a factor indefinite. Each of K-FAC's own products asks for this, since
# `jax.default_matmul_precision` would also reach the derivatives of the user's model.
PRECISION = lax.Precision.HIGHEST
_matmul = functools.partial(jnp.matmul, precision=PRECISION)

SHARINGS = ("expand", "reduce")


@final
class Tokens(eqx.Module):
    """The inputs of an embedding, which are one-hot rows, stored as the index of each row's one.

    A block's `input_statistics` receives this in place of an array if its layer is an embedding.

    **Arguments:**

    - `indices`: The token in each row, of shape `(stack, rows)`. An index of `size` stands for a
        row of zeros.
    - `size`: The length of a row, which is the size of the vocabulary.
    - `dtype`: The floating-point type in which to compute statistics.
    - `num_rows`: For each matrix of the stack, how many rows count in a mean. The others are
        padding, and have the index `size`. With `None`, every row counts.
    """

    indices: Int[Array, "stack rows"]
    size: int = eqx.field(static=True)
    dtype: jnp.dtype = eqx.field(static=True)
    num_rows: Float[Array, " stack"] | None = None

    def frequencies(self) -> Float[Array, "stack size"]:
        """Computes the mean of a aᵀ over the rows a, which is diagonal because they are one-hot.

        **Returns:**

        That diagonal, of shape `(stack, size)`: the share of the rows that hold each token.
        """

        def count(indices: Array) -> Array:
            return jnp.zeros(self.size, self.dtype).at[indices].add(1, mode="drop")

        num_rows = self.indices.shape[1] if self.num_rows is None else self.num_rows[:, None]
        return jax.vmap(count)(self.indices) / num_rows


class AbstractBlock(eqx.Module):
    """Estimates and inverts one layer's curvature. Pass an instance as `KFAC(blocks=...)`.

    For each batch, K-FAC runs the model backwards once or more, and asks the block what to keep of
    the layer's inputs and of each backward pass. It keeps moving averages of both statistics, has
    the block `invert` them every few steps, and has it `precondition` every gradient. The
    statistics and the inverse may be any pytrees of arrays whose shapes do not depend on the batch.

    A weight comes as a matrix of shape `(stack, out, in)`, with any bias as a last column. Other
    leaves keep their shapes. The class variable `reads` says which signal the block gets from each
    pass. Each signal already allows for the loss being a mean over B examples.

    - `"rows"`: The cotangents g/√B on the layer's outputs, `(stack, rows, out)`. Only for weights.
    - `"squares"`: The mean over the examples of their squared gradients.
    - `"gradient"`: The sum of the examples' gradients, divided by √B. Every leaf has this signal.

    This block divides the gradient by the square root of the curvature's diagonal:

    ```python
    class RootDiagonal(lopt.kfac.AbstractBlock):
        reads = "squares"

        def pass_statistics(self, signal):
            return signal

        def invert(self, inputs, passes, damping):
            return (passes + damping) ** -0.5

        def precondition(self, inverse, gradient):
            return inverse * gradient


    kfac = lopt.KFAC(rate=0.01, momentum=0.9, damping=1e-4, blocks={"scale": RootDiagonal()})
    ```

    `KFAC`'s `sharing` and `max_factor_size` do not reach a block that is passed as an instance, and
    `lopt.load` needs `like` for a `KFAC` that holds one. Of the blocks that read `"rows"`, only
    `Kronecker` fits a tied embedding.
    """

    reads: eqx.AbstractClassVar[Literal["rows", "squares", "gradient"]]

    def input_statistics(self, inputs: Float[Array, "stack rows in"] | Tokens) -> PyTree:
        """Summarises the layer's inputs. It is called once a batch, if the block reads `"rows"`.

        **Arguments:**

        - `inputs`: The rows a, of shape `(stack, rows, in)`, or `Tokens` for an embedding. Rows of
            padding come as zeros, and the others are scaled so that the mean of a aᵀ over all the
            rows equals the mean over those alone. A complex row comes as two real ones.

        **Returns:**

        The statistics to average over batches and devices. By default, `None`.
        """
        return None

    @abc.abstractmethod
    def pass_statistics(self, signal: Float[Array, "..."]) -> PyTree:
        """Summarises one backward pass.

        **Arguments:**

        - `signal`: The array that `reads` asks for.

        **Returns:**

        The statistics to sum over a batch's passes, and then to average over batches and devices.
        """

    @abc.abstractmethod
    def invert(self, inputs: PyTree, passes: PyTree, damping: Float[Array, ""]) -> PyTree:
        """Inverts the damped block. If the result is not finite, K-FAC keeps the previous one.

        **Arguments:**

        - `inputs`: The moving average of `input_statistics`, or `None` if the block reads no rows.
        - `passes`: The moving average of `pass_statistics`.
        - `damping`: The multiple of the identity to add to the block. It includes K-FAC's `l2`.

        **Returns:**

        The inverse, in whatever form `precondition` needs.
        """

    @abc.abstractmethod
    def precondition(
        self, inverse: PyTree, gradient: Float[Array, "*shape"]
    ) -> Float[Array, "*shape"]:
        """Multiplies a gradient by the inverse of the damped block.

        **Arguments:**

        - `inverse`: What `invert` last returned. Until it has first succeeded, that is all zeros.
        - `gradient`: The layer's gradient: `(stack, out, in)` for a weight, or else the leaf's
            shape.

        **Returns:**

        The product, shaped like `gradient`.
        """


@final
class Symmetric(eqx.Module):
    """A stack of symmetric matrices, stored as strips of columns that run from the diagonal down.

    Most of the upper triangle of a large matrix is thus never computed, averaged, stored or sent.
    That saves up to three eighths of a factor's memory, though on a CPU only 4% of a step's time.
    """

    strips: tuple[Float[Array, "..."], ...]

    @staticmethod
    def of(matrices: Float[Array, "stack n n"]) -> "Symmetric":
        """The strips of whole matrices."""
        bounds = _strip_bounds(matrices.shape[-1])
        return Symmetric(tuple(matrices[:, start:, start:stop] for start, stop in bounds))

    def dense(self) -> Float[Array, "stack n n"]:
        """The whole matrices, with the upper triangle filled in from the lower."""
        matrix = self.strips[-1]
        for strip in reversed(self.strips[:-1]):
            above = strip[:, strip.shape[2] :].mT
            matrix = jnp.concatenate([strip, jnp.concatenate([above, matrix], 1)], 2)
        return matrix


_Factor = Symmetric | Float[Array, "stack _"]
_Inverse = Float[Array, "stack ..."]  # (stack, n, n), or (stack, n) if it is diagonal


@final
class Kronecker(AbstractBlock):
    """G ⊗ A, where A = (1/R) Σ a aᵀ over the inputs and G = (1/B) Σ g gᵀ over the cotangents.

    B is the number of examples, and R the number of rows over all the uses of the weight. Adding
    the damping λ to the product would destroy its structure, so it is split between the factors
    (Martens and Grosse 2015). With π² the ratio of A's mean eigenvalue to G's, a gradient ∇W
    becomes (G + (√λ/π) I)⁻¹ ∇W (A + π√λ I)⁻¹.

    A weight that is shared over positions or patches has several rows for each example, and there
    are two ways to treat them (Eschenhagen et al. 2023, arXiv 2311.00636). Each is exact for a deep
    linear network with a squared error in its own setting.

    ```python
    blocks = {"embedding": lopt.kfac.Kronecker(max_factor_size=256)}
    kfac = lopt.KFAC(rate=0.03, momentum=0.9, damping=0.03, blocks=blocks)
    ```

    **Arguments:**

    - `max_factor_size`: A factor with more rows than this keeps only its diagonal.
    - `sharing`: `"expand"` counts every row, and suits a loss with a term for each position.
        `"reduce"` first takes each example's mean of a and sum of g. It suits a model that pools
        its positions before the loss, and its factors cost less.
    """

    max_factor_size: int = eqx.field(static=True, default=4096)
    sharing: str = eqx.field(static=True, default="expand", kw_only=True)
    reads: ClassVar[Literal["rows"]] = "rows"

    def __check_init__(self) -> None:
        check_count("max_factor_size", self.max_factor_size)
        check_choice("sharing", self.sharing, SHARINGS)

    def input_statistics(self, inputs: Float[Array, "stack rows in"] | Tokens) -> _Factor:
        if isinstance(inputs, Tokens):
            return inputs.frequencies()
        total = gram_factor(inputs, self.max_factor_size)
        return jax.tree.map(lambda x: x / inputs.shape[1], total)

    def pass_statistics(self, signal: Float[Array, "stack rows out"]) -> _Factor:
        return gram_factor(signal, self.max_factor_size)

    def invert(
        self, inputs: _Factor, passes: _Factor, damping: Float[Array, ""]
    ) -> tuple[Array, Array]:
        a_diagonal, g_diagonal = factor_diagonal(inputs), factor_diagonal(passes)
        a_mean, g_mean = a_diagonal.mean(1), g_diagonal.mean(1)
        one, zero = jnp.ones_like(a_mean), jnp.zeros_like(a_mean)
        # A factor that is one number can move into the other, which makes the inverse exact.
        if a_diagonal.shape[1] == 1:
            return one[:, None], damped_inverse(passes, a_mean, damping + zero)
        if g_diagonal.shape[1] == 1:
            return damped_inverse(inputs, g_mean, damping + zero), one[:, None]
        # If either factor is zero then so is the block, and only the damping is left.
        nonzero = jnp.minimum(a_mean, g_mean) > jnp.finfo(a_mean.dtype).tiny
        pi = jnp.sqrt(jnp.where(nonzero, a_mean, 1)) / jnp.sqrt(jnp.where(nonzero, g_mean, 1))
        scale = jnp.where(nonzero, one, zero)
        root = jnp.sqrt(damping)
        a_inverse = damped_inverse(inputs, scale, root * pi)
        g_inverse = damped_inverse(passes, scale, root / pi)
        return a_inverse, g_inverse

    def precondition(self, inverse: tuple[Array, Array], gradient: Array) -> Array:
        right, left = inverse
        product = left[:, :, None] * gradient if left.ndim == 2 else _matmul(left, gradient)
        return product * right[:, None, :] if right.ndim == 2 else _matmul(product, right)


class _AbstractDiagonalBlock(AbstractBlock):
    """A block whose pass statistics are its diagonal, however they were estimated."""

    def invert(self, inputs: None, passes: Array, damping: Float[Array, ""]) -> Array:
        return 1 / (passes + damping)

    def precondition(self, inverse: Array, gradient: Array) -> Array:
        return inverse * gradient


@final
class Diagonal(_AbstractDiagonalBlock):
    """The block's diagonal: the mean over the examples of their squared gradients.

    It is the default for a scale or a shift. It needs each example's own gradient, so the batch
    must be an axis of its own wherever the leaf is used. It takes no arguments.
    """

    reads: ClassVar[Literal["squares"]] = "squares"

    def pass_statistics(self, signal: Array) -> Array:
        return signal


@final
class Generic(_AbstractDiagonalBlock):
    """The block's diagonal, estimated from the whole batch's gradient as (Σₙ gradₙ)²/B.

    The examples' cotangents are independent and have mean zero, so the cross terms vanish on
    average. The estimate is noisier than that of `Diagonal`, but it needs to know nothing of how
    the leaf is used, which makes it the fallback for every leaf. It takes no arguments.
    """

    reads: ClassVar[Literal["gradient"]] = "gradient"

    def pass_statistics(self, signal: Array) -> Array:
        return signal**2


def gram_factor(rows: Float[Array, "stack rows n"], max_size: int) -> _Factor:
    """Σ x xᵀ over the rows x, or only its diagonal if a row is longer than `max_size`."""
    size = rows.shape[-1]
    if size > max_size or size == 1:
        return jnp.sum(rows**2, axis=1)
    pairs = [(rows[..., start:], rows[..., start:stop]) for start, stop in _strip_bounds(size)]
    strips = [jnp.einsum("sri,srj->sij", *pair, precision=PRECISION) for pair in pairs]
    return Symmetric(tuple(strips))


def factor_diagonal(factor: _Factor) -> Float[Array, "stack n"]:
    """Each matrix's diagonal, from either form of a factor."""
    if not isinstance(factor, Symmetric):
        return factor
    return jnp.concatenate([jnp.diagonal(strip, 0, 1, 2) for strip in factor.strips], 1)


def merge_tied(
    lookup: tuple[_Factor, _Factor], head: tuple[_Factor, _Factor]
) -> tuple[_Factor, _Factor]:
    """One Kronecker product for the sum of a tied embedding's two.

    Each pair is a diagonal factor over the vocabulary, and a factor over the features. The result
    has the same partial trace as the sum on either side, so it is exact if the two agree on either
    factor up to scale, or if one of them is zero.
    """

    def weighted(weights: list[Array], factors: list[_Factor]) -> _Factor:
        def combine(*arrays: Array) -> Array:
            pairs = zip(weights, arrays, strict=True)
            first, second = (jnp.expand_dims(w, range(1, x.ndim)) * x for w, x in pairs)
            return first + second

        return jax.tree.map(combine, *factors)

    tokens = [lookup[0], head[0]]
    features = [lookup[1], head[1]]
    token_traces = [factor_diagonal(factor).sum(1) for factor in tokens]
    feature_traces = [factor_diagonal(factor).sum(1) for factor in features]
    total = token_traces[0] * feature_traces[0] + token_traces[1] * feature_traces[1]
    shares = [trace / jnp.where(total > 0, total, 1) for trace in feature_traces]
    return weighted(shares, tokens), weighted(token_traces, features)


def damped_inverse(
    factor: _Factor, scale: Float[Array, " stack"], shift: Float[Array, " stack"]
) -> _Inverse:
    """The inverse of `scale * factor + shift * I`, for each matrix of the stack.

    A shift that is too small to outweigh rounding is raised, so that the inverse stays finite.
    """
    if not isinstance(factor, Symmetric):
        return 1 / (scale[:, None] * factor + shift[:, None])
    # Rounding leaves a singular factor with negative eigenvalues of about this size, and Cholesky
    # fails unless the shift outweighs them.
    least_shift = 4 * jnp.finfo(shift.dtype).eps * scale * factor_diagonal(factor).sum(1)
    shift = jnp.maximum(shift, least_shift)
    matrix = scale[:, None, None] * factor.dense()
    matrix += shift[:, None, None] * jnp.eye(matrix.shape[1], dtype=matrix.dtype)[None]
    return _invert(matrix[0])[None] if len(matrix) == 1 else jax.vmap(_invert)(matrix)


@jax.custom_jvp
def _invert(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Inverts a positive definite matrix. Its derivative takes two products, and no solve."""
    return backend.unbatched(_invert_by_cholesky)(matrix)


@_invert.defjvp
def _invert_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _invert(*primals)
    return inverse, -_matmul(_matmul(inverse, tangents[0]), inverse)


def _invert_by_cholesky(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    # LAPACK reads by columns. Without the two transposes, which change no value, that order would
    # spread to the state, and every step would copy the factors into it and the inverses out.
    root = lax.linalg.cholesky(matrix.T, symmetrize_input=False)
    size = len(matrix)

    def strip(start: int, stop: int) -> Array:
        # A trailing block of the inverse depends only on that of the root, which halves the work.
        identity = jnp.eye(size - start, stop - start, dtype=matrix.dtype)
        return jax.scipy.linalg.cho_solve((root[start:, start:], True), identity)[None]

    inverse = Symmetric(tuple(strip(start, stop) for start, stop in _strip_bounds(size)))
    return inverse.dense()[0].T


def _strip_bounds(size: int) -> list[tuple[int, int]]:
    """Where each strip of a `Symmetric` matrix starts and stops.

    There are at most four, each about 240 columns or wider. More or narrower strips would cost more
    in overhead than they save in arithmetic.
    """
    count = min(4, max(1, size // 240))
    starts = [size * i // count // 16 * 16 for i in range(count)]  # rounded down to multiples of 16
    return list(itertools.pairwise([*starts, size]))
