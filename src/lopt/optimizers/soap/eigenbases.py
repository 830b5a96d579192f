"""Tracks the eigenvectors of a matrix gradient's covariances, on its left and on its right.

For a gradient G of m rows and n columns, the covariances are those of KL-Shampoo (Lin et al. 2025,
arXiv 2509.03378), in which each is whitened by the other:

    L ← mean of G R⁻¹ Gᵀ / n,    R ← mean of Gᵀ L⁻¹ G / m.

Each is kept *in its own basis* Q, as Qᵀ L Q. It is then nearly diagonal, so its diagonal serves as
its eigenvalues, and float32 holds the small ones as accurately as the large. Adam's moments are
kept in the same bases. `refresh` takes one step of the QR algorithm, and carries all of them over.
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

# Added to the eigenvalues, over their mean, before they are inverted.
_DAMPING = 1e-3
_FIRST_REFRESHES = 4


class Side(NamedTuple):
    """An orthogonal basis for the rows or the columns, and the covariance in that basis.

    A side that is not rotated has no `basis`, and only the diagonal of its covariance.
    """

    basis: Float[Array, "size size"] | None
    covariance: Float[Array, "size size"] | Float[Array, " size"]

    def eigenvalues(self) -> tuple[Scalar, Float[Array, " size"]]:
        """The eigenvalues' mean, and each over that mean. Before any gradient those are ones."""
        values = self.covariance if self.basis is None else jnp.diagonal(self.covariance)
        values = jnp.where(jnp.any(values > 0), values + 1e-30, 1)
        mean = jnp.mean(values)
        return mean, values / mean


class Moments(NamedTuple):
    """The running means of a gradient and of its squares, and the bases that they are kept in.

    A matrix of which neither side is rotated, such as a vector, has no `sides`. One that has
    them may do without `squares`.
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
    """Takes `keep` of the squares and the covariances, and `add` of the `rotated` gradient's.

    Off their diagonals, its covariances count `stands_for` times. Zero saves two products of
    matrices, and a later gradient can make up for it. The eigenvalues miss no gradient.
    """
    if moments.squares is not None:
        moments = moments._replace(squares=keep * moments.squares + add * jnp.square(rotated))
    if moments.sides is None:
        return moments

    def update(side: Side, other: Side, axis: int) -> Side:
        """`axis` is that of the other side, which is summed over."""
        weights = 1 / ((other.eigenvalues()[1] + _DAMPING) * rotated.shape[axis])
        weights = jnp.expand_dims(weights, 1 - axis)

        def whole() -> Array:
            return jnp.tensordot(rotated * weights, rotated, (axis, axis))

        def diagonal() -> Array:
            return jnp.sum(jnp.square(rotated) * weights, axis)

        if side.basis is None:
            latest = diagonal()
        elif stands_for is None:
            latest = whole()
        else:
            latest = jax.lax.cond(
                stands_for > 0,
                lambda steps: _scale_off_diagonal(whole(), steps),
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
    """With T = Q_oldᵀ Q_new, the mean is carried over by T, and the squares by T's squares."""
    assert moments.sides is not None
    (left, left_turn), (right, right_turn) = (_turn(side, shift) for side in moments.sides)
    turns, squares = (left_turn, right_turn), moments.squares
    if squares is not None:
        squares = _change_bases(squares, *jax.tree.map(jnp.square, turns))
    return Moments(_change_bases(moments.mean, *turns), squares, (left, right))


def _turn(side: Side, shift: Scalar) -> tuple[Side, Array | None]:
    """The side after Q ← qr((L + shift) Q), with the largest eigenvalues first, and its T."""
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
    turn = side.basis.T @ basis
    turned = turn.T @ side.covariance @ turn
    # Rounding, or a gradient that stood for several, can leave an eigenvalue below zero.
    return Side(basis, jnp.where(identity == 1, jnp.abs(turned), turned)), turn


@jax.custom_jvp
def orthonormalise(matrix: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """The Q of a QR decomposition. The derivative is written out, since `unbatched` has none."""
    return backend.unbatched(lambda matrix: jnp.linalg.qr(matrix).Q)(matrix)


@orthonormalise.defjvp
def _orthonormalise_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Qᵀ dA R⁻¹ is Qᵀ dQ, which is antisymmetric, plus dR R⁻¹, which is upper triangular."""

    def factorise(matrix: Array) -> tuple[Array, Array]:
        q, r = jnp.linalg.qr(matrix)
        return q, jax.scipy.linalg.solve_triangular(r, jnp.eye(len(r), dtype=r.dtype))

    q, r_inverse = backend.unbatched(factorise)(*primals)
    lower = jnp.tril(q.T @ tangents[0] @ r_inverse, -1)
    return q, q @ (lower - lower.T)


def _scale_off_diagonal(matrix: Array, factor: Int[Array, ""]) -> Array:
    return jnp.where(jnp.eye(len(matrix), dtype=bool), matrix, factor.astype(matrix.dtype) * matrix)


def _change_bases(matrix: Matrix, left: Array | None, right: Array | None) -> Matrix:
    matrix = matrix if left is None else left.T @ matrix
    return matrix if right is None else matrix @ right


def _bases(moments: Moments) -> tuple[Array | None, Array | None]:
    return (moments.sides[0].basis, moments.sides[1].basis) if moments.sides else (None, None)
