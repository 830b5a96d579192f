"""Tracks the eigenvectors of a matrix gradient's covariances, block by block.

The covariances are those of KL-Shampoo (Lin et al. 2025, arXiv 2509.03378), in which each side's is
whitened by the other's. Each is kept in its own basis, where it is nearly diagonal, so its diagonal
serves as its eigenvalues. Every array has a first axis over a stack of matrices.
"""

from typing import Any

from lopt.optimizers.auto_soap.arrays import Array, Backend
from lopt.optimizers.auto_soap.layout import Side, identity

Sides = tuple[Side, Side]


def change_bases(
    backend: Backend, matrices: Array, left: Array | None, right: Array | None, back: bool = False
) -> Array:
    """The matrices in these bases, or with `back` out of them."""
    count, rows, columns = shape = matrices.shape
    basis = "skji" if back else "skij"
    if left is not None:
        blocks = matrices.reshape(count, left.shape[1], -1, columns)
        matrices = backend.einsum(f"{basis},skin->skjn", left, blocks).reshape(shape)
    if right is not None:
        blocks = matrices.reshape(count, rows, right.shape[1], -1)
        matrices = backend.einsum(f"smki,{basis}->smkj", blocks, right).reshape(shape)
    return matrices


def eigenvalues(backend: Backend, side: Side) -> tuple[Array, Array]:
    """The eigenvalues' mean, and each over that mean. Before any gradient those are ones."""
    values = backend.xp.linalg.diagonal(side.covariance).reshape(len(side.covariance), -1)
    return relative_to_mean(backend, values)


def relative_to_mean(backend: Backend, values: Array) -> tuple[Array, Array]:
    """The mean of each row, and the row over it. A row of zeros counts as ones."""
    mean = values.mean(1)[:, None]
    values, mean = (backend.xp.where(mean > 1e-20, x, 1) for x in (values, mean))
    return mean, values / mean


def update_covariances(
    backend: Backend, sides: Sides, rotated: Array, keep: Array, add: Array, stands_for: Any
) -> Sides:
    """Takes `keep` of each covariance, and `add` of the `rotated` gradient's.

    Unless `stands_for` is `None`, the gradient counts so many times off the diagonals. Zero saves
    two products of matrices, and a later gradient makes up for it.
    """
    count, rows, columns = rotated.shape
    keep, squares = keep[:, None, None, None], rotated**2

    def update(side: Side, other: Side, is_left: bool) -> Side:
        values = eigenvalues(backend, other)[1]
        weights = add[:, None] / ((values + 1e-3) * values.shape[1])
        _, blocks, block, _ = side.covariance.shape

        def whole(factor: Any) -> Array:
            weighted = rotated * (factor * weights)[(slice(None), None) if is_left else (..., None)]
            shape = (count, blocks, block, columns) if is_left else (count, rows, blocks, block)
            letters = "skin,skjn->skij" if is_left else "smki,smkj->skij"
            return backend.einsum(letters, weighted.reshape(shape), rotated.reshape(shape))

        if side.basis is not None and stands_for is None:
            return Side(side.basis, keep * side.covariance + whole(1))
        latest = backend.einsum("smn,sn->sm" if is_left else "smn,sm->sn", squares, weights)
        latest = latest.reshape(count, blocks, block, 1)
        if side.basis is not None:
            on_diagonal = identity(backend, block)
            diagonal = backend.xp.where(on_diagonal, latest, 0)
            latest = backend.replace_if(
                stands_for > 0,
                lambda: backend.xp.where(on_diagonal, diagonal, whole(stands_for)),
                diagonal,
            )
        return Side(side.basis, keep * side.covariance + latest)

    return update(sides[0], sides[1], True), update(sides[1], sides[0], False)


def refresh(backend: Backend, mean: Array, sides: Sides, num_used: Array) -> tuple[Array, Sides]:
    """Takes one step of the QR algorithm on every block, and carries the momentum along."""
    # Early covariances are of low rank. Without a shift, rounding would choose the other vectors.
    shift = (0.1 / (num_used + (num_used == 0)) ** 2 + 1e-7)[:, None, None, None]
    (left, left_turn), (right, right_turn) = (_turn(backend, side, shift) for side in sides)
    return change_bases(backend, mean, left_turn, right_turn), (left, right)


def _turn(backend: Backend, side: Side, shift: Array) -> tuple[Side, Array | None]:
    """The side after Q ← qr((L + shift) Q), with the largest eigenvalues first, and Q_oldᵀ Q."""
    if side.basis is None:
        return side, None
    xp, on_diagonal = backend.xp, identity(backend, side.basis.shape[-1])
    level = eigenvalues(backend, side)[0][:, :, None, None]
    shifted = side.covariance / level + xp.where(on_diagonal, shift, 0)
    # Close eigenvalues keep their order, or rounding would swap them and change the result.
    order = xp.argsort(-xp.round(4 * xp.log(xp.linalg.diagonal(shifted))), stable=True)
    shifted = backend.take_along_axis(shifted, order[:, :, None, :], 3)
    basis = backend.orthonormalise(backend.einsum("skij,skjl->skil", side.basis, shifted))
    turn = backend.einsum("skji,skjl->skil", side.basis, basis)
    turned = backend.einsum("skij,skjl->skil", side.covariance, turn)
    turned = backend.einsum("skji,skjl->skil", turn, turned)
    # Rounding, or a gradient that stood for several, can leave an eigenvalue below zero.
    return Side(basis, xp.where(on_diagonal, abs(turned), turned)), turn
