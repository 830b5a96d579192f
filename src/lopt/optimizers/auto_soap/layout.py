"""What is kept for one matrix, and how that is packed into arrays of the parameter's own shape.

Beside its momentum, a matrix has a *record*: a few numbers of `Progress`, and then its second
moments. The record is padded to a whole number of `copies` of the matrix, so that the state can be
sharded, offloaded and restored wherever the parameter can. Before the first step it is all zeros.

A rotated side keeps a basis and a covariance. Where those would not fit in three copies, they are
block-diagonal: a side of n entries in blocks of b takes 2 n b numbers.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lopt.optimizers.auto_soap.arrays import Array, Backend

MAX_SIDE = 8192

# The longer side is rotated only if it is at most this long, or at most twice the shorter.
_MAX_LONG_SIDE = 800
_COPIES, _COPIES_IF_LARGE, _LARGE = 3, 1, 2**22
_SMALLEST_BLOCK = 4


class Progress(NamedTuple):
    """The numbers that are kept for each matrix or vector.

    - `num_used`: How many of its gradients were neither zero nor skipped.
    - `size`: Their running root mean square. The moments are in these units.
    - `shrinkage`: The logarithm of `size` over the largest that it has been since the run's start
        was over.
    - `noise`: The running mean of how far a gradient's size is from `size`, in logarithms.
    - `first_rms`: The root mean square of its values at the first step. Until then it is zero.
    - `trained`: 1 if it was trained by then, 0 if it was new, and a half if that is in doubt.
    - `rate`: The rate of its last step.
    - `shared`, `energy`: Running means of the whitened gradient's product with the sum of the
        recent ones, and with itself.
    - `repetition`: 0.5 if the gradients are all the same, and about 0 if they are noise.
    """

    num_used: Array
    size: Array
    shrinkage: Array
    noise: Array
    first_rms: Array
    trained: Array
    rate: Array
    shared: Array
    energy: Array
    repetition: Array


PROGRESS_SIZE = len(Progress._fields)


class Side(NamedTuple):
    """The rows' or the columns' basis, and their covariance in it, as `(count, blocks, b, b)`.

    A side that is not rotated has no `basis`, and blocks of one.
    """

    basis: Array | None
    covariance: Array


class Layout(NamedTuple):
    """A matrix's shape and kind, and the size of the blocks of each side's basis, or 1 for none.

    A table is an embedding, and a kernel is that of a convolution over two axes or more.
    """

    rows: int
    columns: int
    is_table: bool
    is_kernel: bool
    blocks: tuple[int, int]

    @property
    def is_rotated(self) -> bool:
        """If not, it keeps a mean square for each entry, as Adam does."""
        return max(self.blocks) > 1

    @property
    def record_size(self) -> int:
        """The length of the record, without its padding."""
        sides = sum(map(_side_size, (self.rows, self.columns), self.blocks))
        return PROGRESS_SIZE + (sides if self.is_rotated else self.rows * self.columns)

    @property
    def copies(self) -> int:
        """How many numbers the padded record has for each of the matrix's."""
        return math.ceil(self.record_size / (self.rows * self.columns))

    def describe(self, count: int) -> str:
        """Such as "4 matrices of 8 by 16, rows rotated, columns rotated in blocks of 4"."""
        if min(self.rows, self.columns) == 1:
            return f"{count} {'vector' if count == 1 else 'vectors'} of {self.rows * self.columns}"
        one, many = ("table", "tables") if self.is_table else ("matrix", "matrices")
        sides = [
            f"{name} rotated" + f" in blocks of {block}" * (block < size)
            for name, size, block in zip(("rows", "columns"), self[:2], self.blocks, strict=True)
            if block > 1
        ]
        shape = f"{count} {one if count == 1 else many} of {self.rows} by {self.columns}"
        return ", ".join([shape, *(sides or ["not rotated"])])


def stack_shape(shape: Sequence[int], letters: str) -> tuple[int, ...]:
    """How many matrices a tensor holds, and their rows and columns, by the letters of its axes."""
    sizes = list(zip(shape, letters, strict=True))
    return tuple(math.prod(n for n, its in sizes if its == letter) for letter in "src")


def choose_layout(
    shape: Sequence[int], letters: str, is_table: bool, rows_are_outputs: bool, max_side: int
) -> Layout:
    """The largest blocks that fit. The shorter side chooses first, or of equal ones the inputs.

    An embedding's rows are looked up apart, so they are never rotated.
    """
    sizes, blocks = stack_shape(shape, letters)[1:], [1, 1]
    rows, columns = sizes
    room = rows * columns * (_COPIES if rows * columns <= _LARGE else _COPIES_IF_LARGE)
    room -= PROGRESS_SIZE + rows + columns
    for axis in sorted((0, 1), key=lambda axis: (sizes[axis], axis != rows_are_outputs)):
        size = sizes[axis]
        is_long = size > max(2 * min(sizes), _MAX_LONG_SIDE)
        if min(sizes) == 1 or is_long or (axis == 0 and is_table):
            continue
        longest = min(size, max_side, (room + size) // (2 * size))
        fitting = (x for x in range(longest, min(size, _SMALLEST_BLOCK) - 1, -1) if size % x == 0)
        blocks[axis] = next(fitting, 1)
        room -= _side_size(size, blocks[axis]) - size
    return Layout(
        rows, columns, is_table, len(letters.replace("s", "")) > 3, (blocks[0], blocks[1])
    )


def read_progress(records: Array) -> Progress:
    """The start of each record. Only that need be given."""
    return Progress(*(records[:, index] for index in range(PROGRESS_SIZE)))


def read_moments(backend: Backend, layout: Layout, records: Array) -> Array | tuple[Side, Side]:
    """The mean squares of a stack's entries, or if it is rotated its two sides."""
    count, start = len(records), PROGRESS_SIZE

    def take(*shape: int) -> Array:
        nonlocal start
        start += math.prod(shape)
        return records[:, start - math.prod(shape) : start].reshape(count, *shape)

    def take_side(size: int, block: int) -> Side:
        covariance = take(size // block, block, block)
        if block == 1:
            return Side(None, covariance)
        is_fresh = (read_progress(records).num_used == 0)[:, None, None, None]
        basis = take(size // block, block, block)
        return Side(backend.xp.where(is_fresh, identity(backend, block), basis), covariance)

    if not layout.is_rotated:
        return take(layout.rows, layout.columns)
    return take_side(layout.rows, layout.blocks[0]), take_side(layout.columns, layout.blocks[1])


def write_records(
    backend: Backend, layout: Layout, progress: Progress, moments: Array | tuple[Side, Side]
) -> Array:
    """Undoes `read_progress` and `read_moments`. The result has no padding."""
    parts = [moments]
    if layout.is_rotated:
        parts = [x for side in moments for x in (side.covariance, side.basis) if x is not None]
    parts = [backend.xp.stack(progress, 1), *parts]
    return backend.xp.concatenate([x.reshape(len(x), -1) for x in parts], 1)


def identity(backend: Backend, size: int) -> Array:
    """The mask of a diagonal. It is computed, since a constant would be compiled in whole."""
    indices = backend.array(range(size))
    return indices[:, None] == indices[None, :]


def _side_size(size: int, block: int) -> int:
    return size if block == 1 else 2 * size * block
