"""Tracks the eigenvectors and the eigenvalues of a matrix gradient's covariances, block by block.

The covariances are those of KL-Shampoo (Lin et al. 2025, arXiv 2509.03378), in which each side's is
whitened by the other's. They are not kept. Every gradient updates the eigenvalues, and now and then
the latest gradient and the momentum turn the eigenvectors. That does nearly as well as a running
covariance, and in the same memory it rotates blocks twice as long, which does better.

Every array has a first axis over a stack of matrices.
"""

from lopt._pretrained.array_library import Array, Backend
from lopt._pretrained.moments import Progress, Side

Sides = tuple[Side, Side]

# Added to the relative eigenvalues by which the other side is whitened.
_DAMPING = 1e-3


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


def relative_to_mean(values: Array) -> tuple[Array, Array]:
    """The mean of each row, and the row over it. A row of zeros counts as ones."""
    values = values + 1e-12  # Their mean is of order one, since they are in the gradient's units.
    mean = values.mean(1)[:, None]
    return mean, values / mean


def update_eigenvalues(
    backend: Backend, sides: Sides, rotated: Array, keep: Array, add: Array
) -> Sides:
    """Takes `keep` of each eigenvalue, and `add` of what the `rotated` gradient shows it to be."""
    (left, right), squares = sides, rotated**2
    of_rows = backend.einsum("smn,sn->sm", squares, _weights(backend, right))
    of_columns = backend.einsum("smn,sm->sn", squares, _weights(backend, left))
    keep, add = keep[:, None], add[:, None]
    return (
        Side(left.basis, backend.add_product(keep * left.values, add, of_rows)),
        Side(right.basis, backend.add_product(keep * right.values, add, of_columns)),
    )


def refresh(
    backend: Backend, sides: Sides, rotated: Array, mean: Array, share: Array, past: Progress
) -> tuple[Array, Sides]:
    """Turns the bases, and carries the momentum along.

    Each covariance is taken to be diagonal in its basis, but for a `share` that is the `rotated`
    gradient's. While the gradients are mostly noise, the momentum has half of that share, since it
    has the higher rank if batches are small. Otherwise it would only repeat the gradient.
    """
    xp, (left, right) = backend.xp, sides
    of_rows, of_columns = _weights(backend, left)[:, :, None], _weights(backend, right)[:, None, :]

    def scaled(x: Array, part: Array) -> Array:
        """The matrices, at the size that gives their whitened entries this mean square."""
        size = (x**2 * of_rows * of_columns).sum((1, 2))
        return x * xp.sqrt((part + 1e-12) / (size + 1e-12))[:, None, None]

    of_mean = xp.clip(0.5 - 5 * abs(past.repetition), 0, None)
    pair = [scaled(rotated, 1 - of_mean), scaled(mean, of_mean)]
    # Early covariances are of low rank. Without a shift, rounding would choose the other vectors.
    shift = 0.1 / (past.num_used + (past.num_used == 0)) ** 2 + 1e-7
    share, shift = share[:, None, None, None], shift[:, None, None, None]
    left, left_turn = _turn(backend, left, [x * of_columns**0.5 for x in pair], share, shift)
    pair = [(x * of_rows**0.5).swapaxes(1, 2) for x in pair]
    right, right_turn = _turn(backend, right, pair, share, shift)
    return change_bases(backend, mean, left_turn, right_turn), (left, right)


def _weights(backend: Backend, side: Side) -> Array:
    """The weights of a mean over this side that whitens it."""
    return backend.xp.divide(1 / side.values.shape[1], relative_to_mean(side.values)[1] + _DAMPING)


def _turn(
    backend: Backend, side: Side, samples: list[Array], share: Array, shift: Array
) -> tuple[Side, Array | None]:
    """The side after one step of the QR algorithm, and the old basis transposed times the new."""
    if side.basis is None:
        return side, None
    xp, (count, blocks, block, _) = backend.xp, side.basis.shape
    on_diagonal = backend.identity(block)
    values = relative_to_mean(side.values)[1].reshape(count, blocks, block, 1)
    columns = xp.concatenate(samples, 2).reshape(count, blocks, block, -1)
    covariance = share * backend.einsum("skin,skjn->skij", columns, columns)
    covariance += on_diagonal * (1 - share) * values

    shifted = covariance + on_diagonal * shift
    # The largest come first. Close ones keep their order, or rounding would swap them.
    order = xp.argsort(-xp.round(4 * xp.log(xp.linalg.diagonal(shifted))), stable=True)
    shifted = backend.take_along_axis(shifted, order[:, :, None, :], 3)
    basis = backend.orthonormalise(backend.einsum("skij,skjl->skil", side.basis, shifted))
    turn = backend.einsum("skji,skjl->skil", side.basis, basis)
    # Rounding can leave an eigenvalue below zero.
    values = abs((turn * backend.einsum("skij,skjl->skil", covariance, turn)).sum(2))
    values = relative_to_mean(values.reshape(count, -1))[1]
    return Side(basis, values * side.values.mean(1)[:, None]), turn
