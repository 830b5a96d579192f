"""Tracks the eigenvectors and the eigenvalues of a matrix gradient's covariances, block by block.

The covariances are those of KL-Shampoo (Lin et al. 2025, arXiv 2509.03378), in which each side's is
whitened by the other's. They are not kept. Every gradient updates the eigenvalues, and now and then
the latest gradient and the momentum update the eigenvectors. That does nearly as well as a running
covariance, and the memory that it saves allows blocks twice as long, which does better.

Every array has a first axis over a stack of matrices.
"""

from lopt._pretrained import constants
from lopt._pretrained.array_library import Array, Backend
from lopt._pretrained.moments import Progress, Side

Sides = tuple[Side, Side]


def change_bases(
    backend: Backend, matrices: Array, left: Array | None, right: Array | None, back: bool = False
) -> Array:
    """Rotates the matrices into these bases, or with `back` out of them. `None` is the identity."""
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
    """The mean of each row, and the row divided by its mean. A row of zeros gives ones."""
    values = values + 1e-12  # Their mean is of order one, since they are in the gradient's units.
    mean = values.mean(1)[:, None]
    return mean, values / mean


def update_eigenvalues(
    backend: Backend, sides: Sides, rotated: Array, keep: Array, add: Array
) -> Sides:
    """Updates the running means that estimate the eigenvalues.

    Each becomes `keep` times itself, plus `add` times the mean square of its row or column of the
    `rotated` gradient, once that is whitened by the other side.
    """
    left, right = sides
    squares = rotated**2
    of_rows = backend.einsum("smn,sn->sm", squares, _whitening_weights(backend, right))
    of_columns = backend.einsum("smn,sm->sn", squares, _whitening_weights(backend, left))
    keep, add = keep[:, None], add[:, None]
    return (
        Side(left.basis, backend.add_product(keep * left.values, add, of_rows)),
        Side(right.basis, backend.add_product(keep * right.values, add, of_columns)),
    )


def refresh(
    backend: Backend, sides: Sides, rotated: Array, mean: Array, share: Array, past: Progress
) -> tuple[Array, Sides]:
    """Updates the eigenvectors. Returns the momentum `mean` in the new bases, and the new sides.

    Each covariance is taken to be diagonal in its old basis, except for a `share` that comes from
    the `rotated` gradient. While the gradients are mostly noise, the momentum supplies half of that
    share, since it has the higher rank if batches are small. Otherwise it is left out, since it
    would only repeat the gradient.
    """
    xp = backend.xp
    left, right = sides
    row_weights = _whitening_weights(backend, left)[:, :, None]
    column_weights = _whitening_weights(backend, right)[:, None, :]

    def scaled(x: Array, mean_square: Array) -> Array:
        """The matrices, at the size that gives their whitened entries this mean square."""
        size = (x**2 * row_weights * column_weights).sum((1, 2))
        return x * xp.sqrt((mean_square + 1e-12) / (size + 1e-12))[:, None, None]

    reduction = constants.MOMENTUM_SAMPLE_SLOPE * abs(past.repetition)
    momentum_share = xp.clip(constants.MOMENTUM_SAMPLE_SHARE - reduction, 0, None)
    samples = [scaled(rotated, 1 - momentum_share), scaled(mean, momentum_share)]
    # Early covariances are of low rank. Without a shift, rounding would choose the other vectors.
    shift = constants.EARLY_QR_SHIFT / (past.num_used + (past.num_used == 0)) ** 2 + 1e-7
    share, shift = share[:, None, None, None], shift[:, None, None, None]
    left_samples = [x * column_weights**0.5 for x in samples]
    left, left_rotation = _qr_step(backend, left, left_samples, share, shift)
    del left_samples  # They are as large as the matrices.
    samples = [(x * row_weights**0.5).swapaxes(1, 2) for x in samples]
    right, right_rotation = _qr_step(backend, right, samples, share, shift)
    return change_bases(backend, mean, left_rotation, right_rotation), (left, right)


def _whitening_weights(backend: Backend, side: Side) -> Array:
    """Weights that turn a sum of squares over this side into the mean of the whitened squares."""
    _, relative = relative_to_mean(side.values)
    return backend.xp.divide(1 / side.values.shape[1], relative + constants.COVARIANCE_DAMPING)


def _qr_step(
    backend: Backend, side: Side, samples: list[Array], share: Array, shift: Array
) -> tuple[Side, Array | None]:
    """The side after one step of the QR algorithm, and the rotation from its old basis to the new.

    That rotation is the old basis transposed times the new, or `None` if the side has no basis.
    """
    if side.basis is None:
        return side, None
    xp = backend.xp
    count, blocks, block, _ = side.basis.shape
    on_diagonal = backend.identity(block)
    _, values = relative_to_mean(side.values)
    values = values.reshape(count, blocks, block, 1)
    columns = xp.concatenate(samples, 2).reshape(count, blocks, block, -1)
    covariance = share * backend.einsum("skin,skjn->skij", columns, columns)
    covariance += on_diagonal * (1 - share) * values

    shifted = covariance + on_diagonal * shift
    # The largest come first. Close ones keep their order, or rounding would swap them.
    log_values = xp.log(xp.linalg.diagonal(shifted))
    order = xp.argsort(-xp.round(constants.SORTING_RESOLUTION * log_values), stable=True)
    shifted = backend.take_along_axis(shifted, order[:, :, None, :], 3)
    basis = backend.orthonormalise(backend.einsum("skij,skjl->skil", side.basis, shifted))
    rotation = backend.einsum("skji,skjl->skil", side.basis, basis)
    # Rounding can leave an eigenvalue below zero.
    values = abs((rotation * backend.einsum("skij,skjl->skil", covariance, rotation)).sum(2))
    _, values = relative_to_mean(values.reshape(count, -1))
    return Side(basis, values * side.values.mean(1)[:, None]), rotation
