"""Brings a matrix product, a convolution or a row gather to one form.

That form is a weight W (stack, out, in), inputs a (stack, *rows, in) and cotangents g (stack,
*rows, out), so that W's cotangent is the sum of g aᵀ over the rows. A convolution's rows are its
patches, and an embedding's are its tokens.

No order of axes is assumed, since `vmap` may put the weight on either side and the batch anywhere.
`_dense`, `_convolution` and `_embedding` only read the operation's dimension numbers, to say where
each axis lies in the three arrays. `_align` then sorts the axes into the four groups.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from lopt.kfac.finder.uses import ParameterUse
from lopt.kfac.finder.views import StridedView

_Arranged = TypeVar("_Arranged", Array, StridedView)


class NoBlockError(Exception):
    """A leaf cannot have the block in question. The message says why, and calls the leaf "it"."""


class _AxisPlaces(NamedTuple):
    """Where one logical axis lies in the weight, the inputs and the output, if it does."""

    weight: int | None
    inputs: int | None
    output: int | None


@dataclass(eq=False)
class ProductSite:
    """A use in which the output is linear in a weight, with the means to bring it to one form.

    `weight` views the leaf as (stack, out, in), and `rows` is the shape of the axes of the rows.
    """

    use: ParameterUse
    weight: StridedView
    rows: tuple[int, ...]
    _prepare: Callable[[Array], Array]
    _input_order: list[int]
    _output_shape: tuple[int, ...]
    _output_order: list[int]

    def inputs(self, record: Array) -> Array:
        """Makes a from the other operand. An embedding's has one column, of row numbers."""
        inputs = self._prepare(record).transpose(self._input_order)
        return inputs.reshape((self.weight.shape[0], *self.rows, -1))

    def outputs(self, array: _Arranged) -> _Arranged:
        """Arranges anything that is shaped like the output as g is."""
        stack, out, _ = self.weight.shape
        array = array.reshape(self._output_shape).transpose(self._output_order)
        return array.reshape((stack, *self.rows, out))


def as_product(use: ParameterUse) -> ProductSite:
    """Brings a use as a weight to the one form. Raises `NoBlockError` if it has no such form."""
    converters = {"dense": _dense, "convolution": _convolution, "embedding": _embedding}
    return converters[use.kind](use)


def _dense(use: ParameterUse) -> ProductSite:
    n = len(use.loops)
    side = use.operand  # which operand is the weight
    contracted, batched = use.node.params["dimension_numbers"]
    axes = _loop_axes(use)
    for w, a in zip(batched[side], batched[1 - side], strict=True):
        axes.append(_AxisPlaces(int(n + w), int(n + a), len(axes)))
    for i, operand in enumerate(use.node.inputs):
        for axis in range(len(operand.shape)):
            if axis not in (*contracted[i], *batched[i]):
                places = (n + axis, None) if i == side else (None, n + axis)
                axes.append(_AxisPlaces(*places, len(axes)))
    for w, a in zip(contracted[side], contracted[1 - side], strict=True):
        axes.append(_AxisPlaces(int(n + w), int(n + a), None))
    return _align(use, use.view, axes, use.output_shape, lambda inputs: inputs)


def _convolution(use: ParameterUse) -> ProductSite:
    params = use.node.params
    n = len(use.loops)
    if use.operand == 0 or params["batch_group_count"] != 1:
        raise NoBlockError("a convolution uses it, but not as an ordinary kernel")
    groups = params["feature_group_count"]
    image, kernel, output = ([n + int(i) for i in spec] for spec in params["dimension_numbers"])
    window = [use.view.shape[axis] for axis in kernel[2:]]

    def patches(inputs: Array) -> Array:
        """Of shape (*loops, batch, groups, channels, *window, *positions)."""
        inputs = inputs.transpose([*range(n), *image])
        return _patches(inputs.reshape(_split_groups(inputs.shape, n + 1, groups)), window, params)

    # Splitting the output channels into (groups, channels) moves every later axis along by one.
    def in_kernel(axis: int) -> int:
        return axis + (axis > kernel[0])

    def in_output(axis: int) -> int:
        return axis + (axis > output[1])

    positions = n + 3 + len(window)  # The first axis of the positions in the patches.
    axes = [
        *_loop_axes(use),
        _AxisPlaces(None, n, in_output(output[0])),
        _AxisPlaces(kernel[0], n + 1, output[1]),
        _AxisPlaces(kernel[0] + 1, None, output[1] + 1),
        *(_AxisPlaces(in_kernel(axis), n + 2 + i, None) for i, axis in enumerate(kernel[1:])),
        *(_AxisPlaces(None, positions + i, in_output(axis)) for i, axis in enumerate(output[2:])),
    ]
    view = use.view.reshape(_split_groups(use.view.shape, kernel[0], groups))
    return _align(use, view, axes, _split_groups(use.output_shape, output[1], groups), patches)


def _patches(images: Array, window: list[int], params: dict) -> Array:
    """Cuts patches by slicing, where `conv_general_dilated_patches` would convolve with a basis."""
    first = images.ndim - len(window)
    padding = zip(params["padding"], params["lhs_dilation"], strict=True)
    widths = [(0, 0, 0)] * first + [(low, high, gap - 1) for (low, high), gap in padding]
    images = lax.pad(images, jnp.zeros((), images.dtype), widths)
    geometry = zip(window, params["window_strides"], params["rhs_dilation"], strict=True)
    for i, (size, stride, dilation) in enumerate(geometry):
        axis = images.ndim + i - len(window)
        span = images.shape[axis] - (size - 1) * dilation
        starts = range(0, size * dilation, dilation)
        shifted = [lax.slice_in_dim(images, s, s + span, stride, axis) for s in starts]
        images = jnp.stack(shifted, first + i)
    return images


def _embedding(use: ParameterUse) -> ProductSite:
    """Treats a gather of whole rows as a product of the table with one-hot inputs."""
    params = use.node.params
    n = len(use.loops)
    numbers = params["dimension_numbers"]
    table = use.node.inputs[0].shape
    sliced = [axis for axis, size in enumerate(params["slice_sizes"]) if size != table[axis]]
    sliced = [axis for axis in sliced if axis not in numbers.operand_batching_dims]
    # The rows lie along the sliced axis. A table of one row has none, so its indexed axis is used.
    candidates = [*sliced, *numbers.start_index_map]
    row = candidates[0] if candidates else -1
    if len(sliced) > 1 or row not in numbers.start_index_map or params["slice_sizes"][row] != 1:
        raise NoBlockError("it is indexed, but not by whole rows")

    def row_numbers(indices: Array) -> Array:
        rows = indices[..., numbers.start_index_map.index(row), None].astype(jnp.int32)
        clipped = jnp.clip(rows, 0, table[row] - 1)
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            return jnp.where(rows == clipped, rows, table[row])
        return clipped

    rank = len(use.node.outputs[0].shape)
    batching_dims = numbers.start_indices_batching_dims, numbers.operand_batching_dims
    stacked = dict(zip(*batching_dims, strict=True))
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(table)) if axis not in dropped]
    positions = [axis for axis in range(rank) if axis not in numbers.offset_dims]
    axes = [*_loop_axes(use), _AxisPlaces(n + row, n + len(positions), None)]
    for i, axis in enumerate(positions):
        axes.append(_AxisPlaces(n + stacked[i] if i in stacked else None, n + i, n + axis))
    for w, axis in zip(kept, numbers.offset_dims, strict=True):
        # A row that is not collapsed leaves an axis of size one, which belongs to no weight axis.
        axes.append(_AxisPlaces(None if w == row else n + w, None, n + axis))
    return _align(use, use.view, axes, use.output_shape, row_numbers)


def _align(
    use: ParameterUse,
    view: StridedView,
    axes: list[_AxisPlaces],
    output_shape: tuple[int, ...],
    prepare: Callable[[Array], Array],
) -> ProductSite:
    """Sorts the axes into groups by which of the three arrays have them, and builds the site.

    An axis that the weight lacks, or only repeats along, counts rows. Of the weight's other axes,
    one that all three arrays have belongs to the stack, one that it shares with the output alone to
    `out`, and one that it shares with the inputs alone to `in`. `prepare` turns the recorded
    operand into the inputs that `axes` describe.
    """
    stack, rows, outs, ins = [], [], [], []
    for axis in axes:
        shared = axis.inputs is not None and axis.output is not None
        if axis.weight is None or (shared and view.repeats(axis.weight)):
            rows.append(axis)
        elif not view.is_distinct(axis.weight):
            raise NoBlockError("it is repeated along an axis of the matrix that it is used as")
        elif shared:
            stack.append(axis)
        elif axis.inputs is None:
            outs.append(axis)
        else:
            ins.append(axis)
    # Sort each group in the order in which the weight is stored. Then two uses agree however they
    # number their axes, and less has to be transposed.
    for group in (stack, outs, ins):
        group.sort(key=lambda axis: [-stride for _, stride in view.axes[axis.weight]])
    sizes = [math.prod(view.shape[axis.weight] for axis in group) for group in (stack, outs, ins)]
    return ProductSite(
        use,
        view.transpose(axis.weight for axis in stack + outs + ins).reshape(sizes),
        tuple(output_shape[axis.output] for axis in rows),
        prepare,
        [axis.inputs for axis in stack + rows + ins if axis.inputs is not None],
        output_shape,
        [int(axis.output) for axis in stack + rows + outs],
    )


def _loop_axes(use: ParameterUse) -> list[_AxisPlaces]:
    """The axes of the enclosing scans, which come first in all three arrays."""
    return [_AxisPlaces(axis, axis, axis) for axis in range(len(use.loops))]


def _split_groups(shape: Sequence[int], axis: int, groups: int) -> tuple[int, ...]:
    """The shape with `axis` split in two: the groups, and the channels within a group."""
    return (*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])
