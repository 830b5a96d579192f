"""What is kept for one matrix: its momentum, a few numbers of `Progress`, and its second moments.

Each side keeps its eigenvalues, and a rotated one its basis too. Where that would not fit in three
copies of the matrix, it is block-diagonal: a side of n entries in blocks of b takes n b numbers.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lopt._internal.paths import align_columns
from lopt._pretrained.array_library import Array
from lopt.features.tensor_layout import TensorLayout

MAX_SIDE = 8192
# Tensors of one shape are joined in a stack, which takes fewer operations to update. Beyond this
# many parameters, the copies would cost a CPU more time and memory than that saves: with no limit,
# an update of twelve matrices of 512 by 256 takes 1.5 times as long. An accelerator pays more for
# each operation, and less for each copy.
LARGEST_STACK, LARGEST_STACK_ON_ACCELERATOR = 2**18, 2**25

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


Moments = Array | tuple[Side, Side]
"""The mean squares of a stack's entries, or if it is rotated its two sides."""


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
        """How many numbers its progress and its second moments take."""
        sides = self.rows + self.columns + sum(map(_basis_size, self[:2], self.blocks))
        return PROGRESS_SIZE + (sides if self.is_rotated else self.rows * self.columns)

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


def choose_layout(reading: TensorLayout, max_side: int) -> Layout:
    """The largest blocks that fit. The shorter side chooses first, or of equal ones the inputs.

    An embedding's rows are looked up apart, so they are never rotated.
    """
    shape, letters, is_table = reading.shape, reading.letters, reading.is_table
    sizes, blocks = reading.stack_shape[1:], [1, 1]
    rows, columns = sizes
    room = rows * columns * (_COPIES if rows * columns <= _LARGE else _COPIES_IF_LARGE)
    room -= PROGRESS_SIZE + rows + columns
    for axis in sorted((0, 1), key=lambda axis: (sizes[axis], axis != reading.rows_are_outputs)):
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


def summarise(tensors: Sequence[tuple[str, TensorLayout, Layout, int]]) -> str:
    """A table of how tensors are read and why, from their names and the sizes of their states."""
    lines, parameters, kept = [("Leaf", "Shape", "Axes", "Read as", "State", "Why")], 0, 0
    for name, reading, layout, size in tensors:
        read_as = layout.describe(reading.stack_shape[0])
        reason = reading.reason + ", a guess" * reading.may_mix_layers
        lines.append((name, str(reading.shape), reading.letters, read_as, f"{size:,}", reason))
        parameters, kept = parameters + math.prod(reading.shape), kept + size
    return (
        f"{align_columns(lines)}\n{parameters:,} parameters. The state has {kept:,} numbers, "
        f"{kept / max(parameters, 1):.2f} for each, in {4 * kept / 1e6:,.1f} MB."
    )


def _basis_size(size: int, block: int) -> int:
    return 0 if block == 1 else size * block
