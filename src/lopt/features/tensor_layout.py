"""How a tensor of any rank is read as a stack of matrices, in JAX and in PyTorch alike.

A layout has a letter for each axis: `s` stacks independent tensors, `r` is part of the rows, and
`c` is part of the columns. With no `c`, the tensor is a vector or a stack of them.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

_Tensor = TypeVar("_Tensor")
_Kind = TypeVar("_Kind", bound=Hashable)

Shape = tuple[int, ...]
StackShape = tuple[int, int, int]
"""The `(count, rows, columns)` to reshape a tensor to. A vector has one row or one column."""


class TensorLayout(NamedTuple):
    """Which axes of one leaf are stacked, which are rows, and which are columns.

    **Attributes:**

    - `shape`: The leaf's shape.
    - `letters`: One of `s`, `r` and `c` for each axis.
    - `reason`: What the letters were taken from, in words.
    - `is_table`: Whether it is an embedding, whose rows are looked up.
    - `is_guess`: Whether the same evidence would fit other letters.
    - `rows_are_outputs`: Whether a layer's weight is laid out as in Equinox and PyTorch, where
        Flax has its inputs first.
    """

    shape: Shape
    letters: str
    reason: str
    is_table: bool = False
    is_guess: bool = False
    rows_are_outputs: bool = False

    def sizes(self, letter: str) -> Shape:
        """The lengths of the axes that have this letter."""
        axes = zip(self.shape, self.letters, strict=True)
        return tuple(size for size, axis_letter in axes if axis_letter == letter)

    @property
    def stack_shape(self) -> StackShape:
        """How many matrices there are, and their rows and columns."""
        count, rows, columns = (math.prod(self.sizes(letter)) for letter in "src")
        return count, rows, columns

    @property
    def axis_order(self) -> list[int]:
        """The stacking axes, then those of the rows, and then those of the columns."""
        return sorted(range(len(self.letters)), key=lambda axis: "src".index(self.letters[axis]))

    @property
    def may_mix_layers(self) -> bool:
        """Whether the layout is a guess that flattens more than two axes into one matrix.

        One of those axes may really stack layers, which would then be mixed. Axes of length 1 do
        not count.
        """
        return self.is_guess and sum(n > 1 for n in self.sizes("r") + self.sizes("c")) > 2


def check_axes(axes: Any) -> tuple[tuple[str, str], ...]:
    """Checks the user's `axes`, and returns them as pairs, which a static field can hold."""
    try:
        pairs = tuple(dict(axes or {}).items())
    except (TypeError, ValueError):
        example = '{"*experts*": "src"}'
        raise ValueError(f"`axes` must be a dictionary such as {example}, got {axes!r}.") from None
    for pattern, letters in pairs:
        are_strings = isinstance(pattern, str) and isinstance(letters, str)
        if not are_strings or not set(letters) <= set("src"):
            raise ValueError(
                "`axes` must map patterns of paths to the letters 's' (stack), 'r' (rows) and 'c' "
                f"(columns), got {pattern!r}: {letters!r}."
            )
    return pairs


def guess_letters(shape: Shape) -> str:
    """The likeliest letters for a tensor of which only the shape is known.

    - A convolution's kernel becomes a matrix with its output channels on one side and all its other
      axes on the other. Its window may come last, as in Equinox, or first, as in Flax.
    - A first axis that is no longer than the second or the last stacks layers.
    - Any other first axis gives the rows, and all the rest the columns, as in an attention
      projection of shape `(inputs, heads, head_size)`.
    """
    if len(shape) <= 2:
        return "rc"[: len(shape)]
    for window_rank in (3, 2):
        if len(shape) >= window_rank + 2:
            kernel = shape[-window_rank - 2 :]
            stack_letters = "s" * (len(shape) - len(kernel))
            if _is_window(kernel[2:], kernel[:2]):  # (outputs, inputs, *window)
                return stack_letters + "rc" + "c" * window_rank
            if _is_window(kernel[:-2], kernel[-2:]):  # (*window, inputs, outputs)
                return stack_letters + "r" * window_rank + "rc"
    if shape[0] <= min(shape[1], shape[-1]):
        return "s" + guess_letters(shape[1:])
    return "r" + "c" * (len(shape) - 1)


def _is_window(sides: Shape, channels: Shape) -> bool:
    """Whether `sides` look like a convolution's window: equal, and no longer than the channels."""
    return len(set(sides)) == 1 and sides[0] <= max(channels)


def group_alike(
    kinds: Iterable[tuple[_Tensor, _Kind]],
    capacity: Callable[[_Tensor], float] = lambda _: math.inf,
) -> list[list[_Tensor]]:
    """Sorts tensors into groups that can be stacked, from pairs of a tensor and its kind.

    A group holds tensors of one kind, and at most `capacity(its first tensor)` of them. The groups
    come in the order of their first tensors. Stored states depend on that order.
    """
    groups: list[list[_Tensor]] = []
    open_groups: dict[_Kind, list[_Tensor]] = {}
    for tensor, kind in kinds:
        if kind not in open_groups or len(open_groups[kind]) >= capacity(open_groups[kind][0]):
            open_groups[kind] = []
            groups.append(open_groups[kind])
        open_groups[kind].append(tensor)
    return groups
