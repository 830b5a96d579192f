"""What is kept for one matrix, and how that is packed into arrays of the parameter's own shape.

Beside its momentum, a matrix has a *record*: a few numbers of `Progress`, and then its second
moments. The record is padded to a whole number of `copies` of the matrix, so that the state can be
sharded, offloaded and restored wherever the parameter can. Before the first step it is all zeros,
so a basis is kept as its difference from the identity.

Each side keeps its eigenvalues, and a rotated one its basis too. Where that would not fit in three
copies, it is block-diagonal: a side of n entries in blocks of b takes n b numbers.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lopt.optimizers.auto_soap.arrays import Array, Backend

MAX_SIDE = 8192
# Tensors of one shape are joined in a stack, which takes fewer operations to update. Beyond this
# many parameters, the copies would cost more time and memory than that saves.
LARGEST_STACK = 2**18

# The longer side is rotated only if it is at most this long, or at most twice the shorter.
_MAX_LONG_SIDE = 800
_COPIES, _COPIES_IF_LARGE, _LARGE = 3, 1, 2**22
_SMALLEST_BLOCK, _LARGEST_STEM = 4, 1024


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
    """The rows' or the columns' basis, as `(count, blocks, b, b)`, and their variances in it.

    A side that is not rotated has no `basis`.
    """

    basis: Array | None
    values: Array


class Layout(NamedTuple):
    """A matrix's shape and kind, and the size of the blocks of each side's basis, or 1 for none.

    A table is an embedding, and a kernel is that of a convolution over two axes or more. Any
    layer's weights `may_be_head`, even a single row, but for a small kernel that has a window. That
    is a network's first.
    """

    rows: int
    columns: int
    is_table: bool
    is_kernel: bool
    may_be_head: bool
    blocks: tuple[int, int]

    @property
    def is_rotated(self) -> bool:
        """If not, it keeps a mean square for each entry, as Adam does."""
        return max(self.blocks) > 1

    @property
    def record_size(self) -> int:
        """The length of the record, without its padding."""
        sides = self.rows + self.columns + sum(map(_basis_size, self[:2], self.blocks))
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
        longest = min(size, max_side, room // size)
        fitting = (x for x in range(longest, min(size, _SMALLEST_BLOCK) - 1, -1) if size % x == 0)
        blocks[axis] = next(fitting, 1)
        room -= _basis_size(size, blocks[axis])
    is_kernel = len(letters.replace("s", "")) > 3
    is_stem = is_kernel and list(shape).count(1) < 2 and max(sizes) < rows * columns < _LARGEST_STEM
    is_stacked_vector = min(sizes) == 1 and "s" in letters
    may_be_head = "c" in letters and not (is_table or is_stem or is_stacked_vector)
    return Layout(rows, columns, is_table, is_kernel, may_be_head, (blocks[0], blocks[1]))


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

    def take_basis(size: int, block: int) -> Array | None:
        return None if block == 1 else take(size // block, block, block) + identity(backend, block)

    if not layout.is_rotated:
        return take(layout.rows, layout.columns)
    rows, columns = take(layout.rows), take(layout.columns)
    left, right = map(take_basis, layout[:2], layout.blocks)
    return Side(left, rows), Side(right, columns)


def write_records(
    backend: Backend, layout: Layout, progress: Progress, moments: Array | tuple[Side, Side]
) -> Array:
    """Undoes `read_progress` and `read_moments`. The result has no padding."""
    parts = [moments]
    if layout.is_rotated:
        parts = [side.values for side in moments]
        bases = (side.basis for side in moments if side.basis is not None)
        parts += [x - identity(backend, x.shape[-1]) for x in bases]
    parts = [backend.xp.stack(progress, 1), *parts]
    return backend.xp.concatenate([x.reshape(len(x), -1) for x in parts], 1)


def identity(backend: Backend, size: int) -> Array:
    """The identity matrix. It is computed, since a constant would be compiled in whole."""
    indices = backend.array(range(size))
    return backend.xp.clip(1 - abs(indices[:, None] - indices[None, :]), 0, None)


def _basis_size(size: int, block: int) -> int:
    return 0 if block == 1 else size * block
