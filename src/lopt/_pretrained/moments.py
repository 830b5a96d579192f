"""What is kept for one matrix: its momentum, a few numbers of `Progress`, and its second moments.

Each side keeps its eigenvalues, and a rotated one its basis too. Where that would not fit in three
copies of the matrix, it is block-diagonal: a side of n entries in blocks of b takes n b numbers.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lopt._internal.paths import align_columns
from lopt._pretrained import constants
from lopt._pretrained.array_library import Array
from lopt.features.tensor_layout import TensorLayout


class Progress(NamedTuple):
    """The numbers that are kept for each matrix or vector.

    - `num_used`: How many of its gradients were neither zero nor skipped.
    - `size`: Their running root mean square. The moments are in these units.
    - `shrinkage`: The logarithm of `size` over the largest that it has been. The first steps of the
        run are left out.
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

    A table is an embedding, and a kernel is that of a convolution over two axes or more.
    `may_be_head` says whether it could be a network's output layer. Any layer's weights could, even
    a single row, except for a small kernel with a window, which is taken to be the first layer.
    """

    rows: int
    columns: int
    is_table: bool
    is_kernel: bool
    may_be_head: bool
    blocks: tuple[int, int]

    @property
    def sizes(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        return self.rows, self.columns

    @property
    def is_rotated(self) -> bool:
        """Whether either side has a basis. If not, it keeps each entry's mean square, like Adam."""
        return max(self.blocks) > 1

    @property
    def record_size(self) -> int:
        """How many numbers its progress and its second moments take."""
        if not self.is_rotated:
            return PROGRESS_SIZE + self.rows * self.columns
        bases = _basis_size(self.rows, self.blocks[0]) + _basis_size(self.columns, self.blocks[1])
        return PROGRESS_SIZE + self.rows + self.columns + bases

    def describe(self, count: int) -> str:
        """Such as "4 matrices of 8 by 16, rows rotated, columns rotated in blocks of 4"."""
        if min(self.rows, self.columns) == 1:
            return f"{count} {'vector' if count == 1 else 'vectors'} of {self.rows * self.columns}"
        one, many = ("table", "tables") if self.is_table else ("matrix", "matrices")
        sides = []
        for name, size, block in zip(("rows", "columns"), self.sizes, self.blocks, strict=True):
            if block > 1:
                in_blocks = f" in blocks of {block}" if block < size else ""
                sides.append(f"{name} rotated{in_blocks}")
        shape = f"{count} {one if count == 1 else many} of {self.rows} by {self.columns}"
        return ", ".join([shape, *(sides or ["not rotated"])])


def choose_layout(tensor_layout: TensorLayout, max_side: int) -> Layout:
    """Gives each side of a matrix the largest blocks that fit in the memory allowed for its state.

    The shorter side is served first, or the layer's inputs if the sides are equal. An embedding's
    rows are looked up one by one, so they are never rotated.
    """
    shape, letters, is_table = tensor_layout.shape, tensor_layout.letters, tensor_layout.is_table
    sizes = tensor_layout.stack_shape[1:]
    rows, columns = sizes
    is_huge = rows * columns > constants.HUGE_MATRIX_ENTRIES
    room = rows * columns * (constants.HUGE_STATE_COPIES if is_huge else constants.STATE_COPIES)
    room -= PROGRESS_SIZE + rows + columns
    input_axis = 1 if tensor_layout.rows_are_outputs else 0
    blocks = [1, 1]
    for axis in sorted((0, 1), key=lambda axis: (sizes[axis], axis != input_axis)):
        size = sizes[axis]
        is_long = size > max(2 * min(sizes), constants.MAX_LONG_SIDE)
        if min(sizes) == 1 or is_long or (axis == 0 and is_table):
            continue
        longest = min(size, max_side, room // size)
        shortest = min(size, constants.SMALLEST_BLOCK)
        divisors = (x for x in range(longest, shortest - 1, -1) if size % x == 0)
        blocks[axis] = next(divisors, 1)
        room -= _basis_size(size, blocks[axis])

    is_kernel = len(letters.replace("s", "")) > 3
    has_window = is_kernel and list(shape).count(1) < 2
    is_stem = has_window and max(sizes) < rows * columns < constants.LARGEST_STEM
    is_stacked_vector = min(sizes) == 1 and "s" in letters
    may_be_head = "c" in letters and not (is_table or is_stem or is_stacked_vector)
    return Layout(rows, columns, is_table, is_kernel, may_be_head, (blocks[0], blocks[1]))


def summarise(tensors: Sequence[tuple[str, TensorLayout, Layout, int]]) -> str:
    """A table of how tensors are read and why, from their names and the sizes of their states."""
    lines = [("Leaf", "Shape", "Axes", "Read as", "State", "Why")]
    parameters = kept = 0
    for name, tensor_layout, layout, size in tensors:
        read_as = layout.describe(tensor_layout.stack_shape[0])
        reason = tensor_layout.reason + (", a guess" if tensor_layout.may_mix_layers else "")
        shape, letters = tensor_layout.shape, tensor_layout.letters
        lines.append((name, str(shape), letters, read_as, f"{size:,}", reason))
        parameters += math.prod(shape)
        kept += size
    return (
        f"{align_columns(lines)}\n{parameters:,} parameters. The state has {kept:,} numbers, "
        f"{kept / max(parameters, 1):.2f} for each, in {4 * kept / 1e6:,.1f} MB."
    )


def _basis_size(size: int, block: int) -> int:
    return 0 if block == 1 else size * block
