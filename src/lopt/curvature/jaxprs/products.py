"""Brings a matrix product, a convolution or a row gather to one form.

That form is a weight W (stack, out, in), inputs a (stack, *rows, in) and cotangents
g (stack, *rows, out), so that W's cotangent is the sum of g aᵀ over the rows.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from lopt.curvature.jaxprs.uses import Use, View

Arranged = TypeVar("Arranged", Array, View)


class NoBlockError(Exception):
    """A leaf cannot have the block in question. The message says why, and calls the leaf "it"."""


class Axis(NamedTuple):
    """Where one logical axis lies in the weight, the inputs and the output, if it does."""

    weight: int | None
    inputs: int | None
    output: int | None


@dataclass(eq=False)
class Product:
    """A use in which the output is linear in a weight."""

    use: Use
    weight: View
    rows: tuple[int, ...]
    _prepare: Callable[[Array], Array]
    _input_order: list[int]
    _output_shape: tuple[int, ...]
    _output_order: list[int]

    def inputs(self, record: Array) -> Array:
        """Makes a from the other operand. An embedding's has one column, of row numbers."""
        inputs = self._prepare(record).transpose(self._input_order)
        return inputs.reshape((self.weight.shape[0], *self.rows, -1))

    def outputs(self, array: Arranged) -> Arranged:
        """Arranges anything that is shaped like the output as g is."""
        stack, out, _ = self.weight.shape
        array = array.reshape(self._output_shape).transpose(self._output_order)
        return array.reshape((stack, *self.rows, out))


def as_product(use: Use) -> Product:
    return {"dense": _dense, "convolution": _convolution, "embedding": _embedding}[use.kind](use)


def _dense(use: Use) -> Product:
    n, side = len(use.loops), use.operand
    contracted, batched = use.node.params["dimension_numbers"]
    axes = _loop_axes(use)
    for w, a in zip(batched[side], batched[1 - side], strict=True):
        axes.append(Axis(int(n + w), int(n + a), len(axes)))
    for i, operand in enumerate(use.node.inputs):
        for axis in range(len(operand.shape)):
            if axis not in (*contracted[i], *batched[i]):
                axes.append(
                    Axis(n + axis, None, len(axes))
                    if i == side
                    else Axis(None, n + axis, len(axes))
                )
    for w, a in zip(contracted[side], contracted[1 - side], strict=True):
        axes.append(Axis(int(n + w), int(n + a), None))
    return _align(use, use.view, axes, use.output_shape, lambda inputs: inputs)


def _convolution(use: Use) -> Product:
    params, n = use.node.params, len(use.loops)
    if use.operand == 0 or params["batch_group_count"] != 1:
        raise NoBlockError("a convolution uses it, but not as an ordinary kernel")
    groups = params["feature_group_count"]
    image, kernel, output = ([n + int(i) for i in spec] for spec in params["dimension_numbers"])
    window = [use.view.shape[axis] for axis in kernel[2:]]

    def patches(inputs: Array) -> Array:
        """Of shape (*loops, batch, groups, channels, *window, *positions)."""
        inputs = inputs.transpose([*range(n), *image])
        return _patches(inputs.reshape(_split(inputs.shape, n + 1, groups)), window, params)

    # Splitting the output channels into (groups, channels) moves every later axis along by one.
    def w(axis: int) -> int:
        return axis + (axis > kernel[0])

    def g(axis: int) -> int:
        return axis + (axis > output[1])

    axes = [
        *_loop_axes(use),
        Axis(None, n, g(output[0])),
        Axis(kernel[0], n + 1, output[1]),
        Axis(kernel[0] + 1, None, output[1] + 1),
        *(Axis(w(axis), n + 2 + i, None) for i, axis in enumerate(kernel[1:])),
        *(Axis(None, n + 3 + len(window) + i, g(axis)) for i, axis in enumerate(output[2:])),
    ]
    view = use.view.reshape(_split(use.view.shape, kernel[0], groups))
    return _align(use, view, axes, _split(use.output_shape, output[1], groups), patches)


def _patches(images: Array, window: list[int], params: dict) -> Array:
    """Cuts patches by slicing, where `conv_general_dilated_patches` would convolve with a basis."""
    first = images.ndim - len(window)
    padding = zip(params["padding"], params["lhs_dilation"], strict=True)
    widths = [(0, 0, 0)] * first + [(low, high, gap - 1) for (low, high), gap in padding]
    images = lax.pad(images, jnp.zeros((), images.dtype), widths)
    geometry = zip(window, params["window_strides"], params["rhs_dilation"], strict=True)
    for i, (size, stride, dilation) in enumerate(geometry):
        axis = i - len(window)
        span = images.shape[axis] - (size - 1) * dilation
        starts = range(0, size * dilation, dilation)
        shifted = [
            lax.slice_in_dim(images, s, s + span, stride, images.ndim + axis) for s in starts
        ]
        images = jnp.stack(shifted, first + i)
    return images


def _embedding(use: Use) -> Product:
    params, n = use.node.params, len(use.loops)
    numbers, table = params["dimension_numbers"], use.node.inputs[0].shape
    cut = [axis for axis, size in enumerate(params["slice_sizes"]) if size != table[axis]]
    cut = [axis for axis in cut if axis not in numbers.operand_batching_dims]
    row = [*cut, *numbers.start_index_map, -1][0]
    if len(cut) > 1 or row not in numbers.start_index_map or params["slice_sizes"][row] != 1:
        raise NoBlockError("it is indexed, but not by whole rows")

    def row_numbers(indices: Array) -> Array:
        rows = indices[..., numbers.start_index_map.index(row), None].astype(jnp.int32)
        clipped = jnp.clip(rows, 0, table[row] - 1)
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            return jnp.where(rows == clipped, rows, table[row])
        return clipped

    rank = len(use.node.outputs[0].shape)
    stacked = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(table)) if axis not in gone]
    positions = [axis for axis in range(rank) if axis not in numbers.offset_dims]
    axes = [*_loop_axes(use), Axis(n + row, n + len(positions), None)]
    for i, axis in enumerate(positions):
        axes.append(Axis(n + stacked[i] if i in stacked else None, n + i, n + axis))
    for w, axis in zip(kept, numbers.offset_dims, strict=True):
        # A row that is not collapsed leaves an axis of size one, which belongs to no weight axis.
        axes.append(Axis(None if w == row else n + w, None, n + axis))
    return _align(use, use.view, axes, use.output_shape, row_numbers)


def _align(
    use: Use,
    view: View,
    axes: list[Axis],
    output_shape: tuple[int, ...],
    prepare: Callable[[Array], Array],
) -> Product:
    """Gives each axis its role, by which of the three arrays have it."""
    stack, rows, outs, ins = [], [], [], []
    for axis in axes:
        shared = axis.inputs is not None and axis.output is not None
        if axis.weight is None or (shared and view.repeats(axis.weight)):
            rows.append(axis)
        elif not view.is_distinct(axis.weight):
            raise NoBlockError("it is repeated along an axis of the matrix that it is used as")
        else:
            (stack if shared else outs if axis.inputs is None else ins).append(axis)
    # In the order of storage, uses agree however they name their axes, and less is transposed.
    for role in (stack, outs, ins):
        role.sort(key=lambda axis: [-stride for _, stride in view.axes[axis.weight]])
    sizes = [math.prod(view.shape[axis.weight] for axis in role) for role in (stack, outs, ins)]
    return Product(
        use,
        view.transpose(axis.weight for axis in stack + outs + ins).reshape(sizes),
        tuple(output_shape[axis.output] for axis in rows),
        prepare,
        [axis.inputs for axis in stack + rows + ins if axis.inputs is not None],
        output_shape,
        [int(axis.output) for axis in stack + rows + outs],
    )


def _loop_axes(use: Use) -> list[Axis]:
    return [Axis(axis, axis, axis) for axis in range(len(use.loops))]


def _split(shape: Sequence[int], axis: int, groups: int) -> tuple[int, ...]:
    return (*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])
