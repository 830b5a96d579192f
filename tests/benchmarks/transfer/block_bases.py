"""KL-Shampoo's eigenbases within a budget of memory, by making them block-diagonal.

A side of n entries in blocks of b keeps 2 n b numbers. The shorter side has first call on the
budget, and the longer takes the largest blocks that the rest allows. A side whose blocks would be
tiny is not rotated. The `Side`s here have a first axis over their blocks.
"""

import jax
import jax.numpy as jnp

from lopt.optimizers.soap.eigenbases import Side, _turn

# With the momentum, a matrix keeps at most 4 numbers for each entry, and a large one 1.8.
_BUDGET, _LARGE_BUDGET, _LARGE = 3.0, 0.8, 2**20
_SMALLEST_BLOCK = 4


def init_sides(reading):
    """Identities for the rows and the columns. Of two equal sides, the inputs' comes first."""
    _, *sizes = reading.stack_shape
    entries = sizes[0] * sizes[1]
    budget = entries * (_BUDGET if entries <= _LARGE else _LARGE_BUDGET)
    sides = [Side(None, jnp.zeros(size)) for size in sizes]
    for axis in sorted((0, 1), key=lambda x: (sizes[x], x != reading.rows_are_outputs)):
        size = sizes[axis]
        blocks = [size, *(x for x in range(_SMALLEST_BLOCK, size) if size % x == 0)]
        blocks = [block for block in blocks if 2 * block * size <= budget]
        if blocks and not (axis == 0 and reading.is_table):
            block = max(blocks)
            shape = size // block, block, block
            sides[axis] = Side(jnp.broadcast_to(jnp.eye(block), shape), jnp.zeros(shape))
            budget -= 2 * block * size
    return tuple(sides)


def eigenvalues(side):
    """The eigenvalues' mean, and each over that mean."""
    if side.basis is not None:
        side = Side(None, jnp.diagonal(side.covariance, axis1=1, axis2=2).ravel())
    return side.eigenvalues()


def change_bases(matrix, left, right, *, back=False):
    """The matrix in these bases, or with `back` out of them. A basis may be `None`."""
    rows, columns = shape = matrix.shape
    basis = "kji" if back else "kij"
    if left is not None:
        blocks = matrix.reshape(len(left), -1, columns)
        matrix = jnp.einsum(f"{basis},kin->kjn", left, blocks).reshape(shape)
    if right is not None:
        blocks = matrix.reshape(rows, len(right), -1)
        matrix = jnp.einsum(f"mki,{basis}->mkj", blocks, right).reshape(shape)
    return matrix


def update_covariances(sides, rotated, keep, add):
    """Takes `keep` of each covariance, and `add` of the gradient's, whitened by the other side."""

    def update(side, other, grad):
        whitened = grad / ((eigenvalues(other)[1] + 1e-3) * grad.shape[1])[None]
        if side.basis is None:
            latest = jnp.sum(whitened * grad, 1)
        else:
            shape = len(side.basis), -1, grad.shape[1]
            latest = jnp.einsum("kin,kjn->kij", whitened.reshape(shape), grad.reshape(shape))
        return Side(side.basis, keep * side.covariance + add * latest)

    left, right = sides
    return update(left, right, rotated), update(right, left, rotated.T)


def refresh(mean, sides, step):
    """One step of the QR algorithm on every block, and the momentum in the new bases."""
    shift = 0.1 / (step + 1) ** 2 + 1e-7
    (left, left_turn), (right, right_turn) = (
        (side, None) if side.basis is None else jax.vmap(lambda x: _turn(x, shift))(side)
        for side in sides
    )
    return change_bases(mean, left_turn, right_turn), (left, right)
