"""Tracks the eigenvectors of a matrix gradient's covariances, on its left and on its right.

For a gradient G of m rows and n columns, the covariances are those of KL-Shampoo (Lin et al. 2025,
arXiv 2509.03378), in which each is whitened by the other:

    L ← mean of G R⁻¹ Gᵀ / n,    R ← mean of Gᵀ L⁻¹ G / m.

Each is kept *in its own basis* Q, as Qᵀ L Q. It is then nearly diagonal, so its diagonal serves as
its eigenvalues, and float32 holds the small ones as accurately as the large. Adam's moments are
kept in the same bases. `refresh_if_due` takes one step of the QR algorithm, and moves the
covariances and the moments into the new bases.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jaxtyping import Array, Bool, Float, Int

from lopt.parallel import backend
from lopt.parallel.occasional_work import replace_if_due

Matrix = Float[Array, "rows columns"]
Scalar = Float[Array, ""]

# Added to each eigenvalue before it is inverted, as a fraction of the eigenvalues' mean.
_DAMPING = 1e-3
# The bases are refreshed at each of this many first steps, whatever the period.
_FIRST_REFRESHES = 4


class Side(NamedTuple):
    """An orthogonal basis for the rows or the columns, and the covariance in that basis.

    A side that is not rotated has no `basis`, and only the diagonal of its covariance.
    """

    basis: Float[Array, "size size"] | None
    covariance: Float[Array, "size size"] | Float[Array, " size"]

    def eigenvalues(self) -> tuple[Scalar, Float[Array, " size"]]:
        """The mean of the eigenvalues, and the eigenvalues divided by it.

        Before any gradient, all the eigenvalues are taken to be 1.
        """
        values = self.covariance if self.basis is None else jnp.diagonal(self.covariance)
        values = jnp.where(jnp.any(values > 0), values + 1e-30, 1)
        mean = jnp.mean(values)
        return mean, values / mean


class Moments(NamedTuple):
    """The running means of a gradient and of its squares, and the bases that they are kept in.

    A matrix of which neither side is rotated, such as a vector, has no `sides`. One that has
    `sides` may have `None` for `squares`, if its optimizer does not need them.
    """

    mean: Matrix
    squares: Matrix | None
    sides: tuple[Side, Side] | None


def init_moments(shape: tuple[int, int], is_rotated: tuple[bool, bool]) -> Moments:
    """The moments before any gradient, with identities for bases."""

    def init_side(size: int, is_rotated: bool) -> Side:
        if is_rotated:
            return Side(jnp.eye(size, dtype=jnp.float32), jnp.zeros((size, size), jnp.float32))
        return Side(None, jnp.zeros(size, jnp.float32))

    left, right = map(init_side, shape, is_rotated)
    sides = (left, right) if any(is_rotated) and min(shape) > 1 else None
    return Moments(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32), sides)


def rotate(moments: Moments, matrix: Matrix) -> Matrix:
    """A matrix in the bases of the moments."""
    return _change_bases(matrix, *_bases(moments))


def rotate_back(moments: Moments, matrix: Matrix) -> Matrix:
    """Undoes `rotate`."""
    return _change_bases(matrix, *jax.tree.map(jnp.transpose, _bases(moments)))


def update_second_moments(
    moments: Moments,
    rotated: Matrix,
    keep: Scalar,
    add: Scalar,
    stands_for: Int[Array, ""] | None = None,
) -> Moments:
    """Updates the squares and the covariances: each becomes `keep` * itself + `add` * the latest.

    `rotated` is the gradient in the bases of `moments`.

    `stands_for` is the number of steps that this gradient represents: the off-diagonal entries of
    its covariances are multiplied by it. With zero they are not computed, which saves two matrix
    products, and a later gradient can make up for that with a larger number. The diagonals, which
    serve as the eigenvalues, count every gradient once.
    """
    if moments.squares is not None:
        moments = moments._replace(squares=keep * moments.squares + add * jnp.square(rotated))
    if moments.sides is None:
        return moments

    def update(side: Side, other: Side, axis: int) -> Side:
        """Updates one side's covariance. `axis` is the other side's, and is summed over."""
        _, relative_eigenvalues = other.eigenvalues()
        weights = 1 / ((relative_eigenvalues + _DAMPING) * rotated.shape[axis])
        weights = jnp.expand_dims(weights, 1 - axis)

        def full_covariance() -> Array:
            return jnp.tensordot(rotated * weights, rotated, (axis, axis))

        def diagonal() -> Array:
            return jnp.sum(jnp.square(rotated) * weights, axis)

        if side.basis is None:
            latest = diagonal()
        elif stands_for is None:
            latest = full_covariance()
        else:
            latest = jax.lax.cond(
                stands_for > 0,
                lambda steps: _scale_off_diagonal(full_covariance(), steps),
                lambda _: jnp.diag(diagonal()),
                stands_for,
            )
        return Side(side.basis, keep * side.covariance + add * latest)

    left, right = moments.sides
    return moments._replace(sides=(update(left, right, 1), update(right, left, 0)))


def refresh_if_due(moments: Moments, step: Int[Array, ""], period: int | Int[Array, ""]) -> Moments:
    """Turns the bases towards the eigenvectors, in the first few steps and then every `period`."""
    if moments.sides is None:
        return moments
    is_due: Bool[Array, ""] = (step < _FIRST_REFRESHES) | ((step + 1) % period == 0)
    # Early covariances are of low rank. Without a shift, rounding would choose the other vectors.
    shift = 0.1 / jnp.square(step.astype(jnp.float32) + 1) + 1e-7
    return replace_if_due(is_due, lambda: _refresh(moments, shift), moments)


def _refresh(moments: Moments, shift: Scalar) -> Moments:
    """Refreshes both bases, and moves the moments into the new ones.

    The mean is rotated by T = Q_oldᵀ Q_new. The squares are variances, so they are mixed by the
    squares of T's entries.
    """
    assert moments.sides is not None
    left, left_rotation = _refresh_side(moments.sides[0], shift)
    right, right_rotation = _refresh_side(moments.sides[1], shift)
    rotations = left_rotation, right_rotation
    squares = moments.squares
    if squares is not None:
        squares = _change_bases(squares, *jax.tree.map(jnp.square, rotations))
    return Moments(_change_bases(moments.mean, *rotations), squares, (left, right))


def _refresh_side(side: Side, shift: Scalar) -> tuple[Side, Array | None]:
    """One step of the QR algorithm, Q ← qr((L + shift) Q), with the largest eigenvalues first.

    Returns the new side and the rotation Q_oldᵀ Q_new, which is `None` for a side with no basis.
    """
    if side.basis is None:
        return side, None
    # A covariance that is all but zero has no direction, and the division's derivative overflows.
    is_empty = jnp.trace(side.covariance) < 1e-12
    covariance = jnp.where(is_empty, jax.lax.stop_gradient(side.covariance), side.covariance)
    values = jnp.diagonal(covariance)
    identity = jnp.eye(len(values), dtype=values.dtype)
    shifted = covariance / (jnp.mean(values) + 1e-30) + shift * identity
    # Close eigenvalues keep their order, or rounding would swap them and change the result.
    order = jnp.argsort(-jnp.round(4 * jnp.log(jnp.diagonal(shifted))))
    product = side.basis @ shifted[:, order]
    basis = orthonormalise(product)
    rotation = side.basis.T @ basis
    rotated = rotation.T @ side.covariance @ rotation
    # Rounding, or a gradient that stood for several, can leave an eigenvalue below zero.
    return Side(basis, jnp.where(identity == 1, jnp.abs(rotated), rotated)), rotation


@jax.custom_jvp
def orthonormalise(matrix: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """The Q of a QR decomposition.

    Its derivative is written out below, since reverse mode cannot go through `backend.unbatched`.
    """
    return backend.unbatched(lambda matrix: jnp.linalg.qr(matrix).Q)(matrix)


@orthonormalise.defjvp
def _orthonormalise_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The derivative of Q, for A = Q R.

    Qᵀ dA R⁻¹ is Qᵀ dQ, which is antisymmetric, plus dR R⁻¹, which is upper triangular. So the part
    of it below the diagonal determines dQ.
    """

    def factorise(matrix: Array) -> tuple[Array, Array]:
        q, r = jnp.linalg.qr(matrix)
        return q, jax.scipy.linalg.solve_triangular(r, jnp.eye(len(r), dtype=r.dtype))

    q, r_inverse = backend.unbatched(factorise)(*primals)
    lower = jnp.tril(q.T @ tangents[0] @ r_inverse, -1)
    return q, q @ (lower - lower.T)


def _scale_off_diagonal(matrix: Array, factor: Int[Array, ""]) -> Array:
    return jnp.where(jnp.eye(len(matrix), dtype=bool), matrix, factor.astype(matrix.dtype) * matrix)


def _change_bases(matrix: Matrix, left: Array | None, right: Array | None) -> Matrix:
    """Computes leftᵀ @ matrix @ right, where `None` stands for the identity."""
    matrix = matrix if left is None else left.T @ matrix
    return matrix if right is None else matrix @ right


def _bases(moments: Moments) -> tuple[Array | None, Array | None]:
    return (moments.sides[0].basis, moments.sides[1].basis) if moments.sides else (None, None)
