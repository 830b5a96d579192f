"""Reads a tensor of any rank as a stack of matrices, for optimizers that work on matrices.

A shape does not say which axis is which. Equinox puts a convolution's window last and Flax puts it
first; `(4, 32, 32)` may be four layers, a 1-D convolution or an attention projection; and `(4, 32)`
may be a matrix or four stacked biases. So `read_leaves` goes by, in this order:

1. the user's `axes`;
2. the leaf's *holder*, the layer or dictionary that it is in, and its name there;
3. the leaves around it, since everything in a scanned block is stacked alike;
4. its shape.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import PyTree

from lopt._internal.paths import match_paths
from lopt._internal.trees import leaf_paths
from lopt.features.tensor_layout import Shape, StackShape, TensorLayout, guess_letters


class _Place(NamedTuple):
    """A node of the parameters, its name in its holder, and that holder's own place."""

    node: Any
    name: str
    holder: "_Place | None"


def read_leaves(params: PyTree, axes: Mapping[str, str] | None = None) -> dict[str, TensorLayout]:
    """The reading of each leaf of `params`, in order and by path. Every leaf must have a shape."""
    paths = leaf_paths(params)
    readings = dict(zip(paths, _read_tree(_Place(params, "", None)), strict=True))
    listing = "The leaves are:" + "".join(f"\n  {path} {x.shape}" for path, x in readings.items())
    # NNX's states keep each array in a box, under `.value`, but its `Optimizer` takes them out.
    is_boxed = any(path.endswith(".value") for path in paths)
    axes = {x if is_boxed else x.removesuffix(".value"): own for x, own in (axes or {}).items()}
    patterns = match_paths(
        paths, axes, lambda x: f"`axes` names {x!r}, which is no leaf. {listing}"
    )
    for path, pattern in zip(paths, patterns, strict=True):
        if pattern is None:
            continue
        shape, letters = readings[path].shape, axes[pattern]
        if len(letters) != len(shape):
            raise ValueError(
                f"`axes` gives {pattern!r} the {len(letters)} letters {letters!r}, but it matches "
                f"{path}, which has {len(shape)} axes. {listing}"
            )
        readings[path] = TensorLayout(shape, letters, f"axes[{pattern!r}]", readings[path].is_table)
    return readings


def read_matrices(params: PyTree) -> list[StackShape]:
    """What to reshape each leaf of `params` to, in order. A stack of vectors counts as one."""
    return [
        reading.stack_shape if "c" in reading.letters else (1, 1, math.prod(reading.shape))
        for reading in read_leaves(params).values()
    ]


def as_matrices(shape: Shape) -> StackShape:
    """The `(count, rows, columns)` to reshape a tensor to, for a rule that sees only the tensor."""
    return _read_shape(shape).stack_shape if len(shape) > 1 else (1, 1, math.prod(shape))


def _read_tree(place: _Place) -> list[TensorLayout]:
    """The readings of the leaves under a node."""
    leaves = list(_leaves(place))
    readings = [_read_leaf(leaf, stacked=0) for leaf in leaves]
    return [
        _read_leaf(leaf, stacked) if reading.is_guess and stacked else reading
        for leaf, reading, stacked in zip(
            leaves, readings, _stacked_axes(leaves, readings), strict=True
        )
    ]


def _leaves(place: _Place) -> Iterator[_Place]:
    children = _children(place.node)
    if children is None:
        yield place
    elif list(children) == ["value"]:  # The box that Flax keeps a parameter in.
        yield from _leaves(place._replace(node=children["value"]))
    else:
        for name, child in children.items():
            yield from _leaves(_Place(child, name, place))


def _children(node: PyTree) -> dict[str, PyTree] | None:
    """A node's children by name, or `None` for a leaf."""
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    if children and children[0][1] is node:
        return None
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children}


def _holders(place: _Place) -> Iterator[_Place]:
    while place.holder is not None:
        yield (place := place.holder)


def _stacked_axes(leaves: list[_Place], readings: list[TensorLayout]) -> list[int]:
    """For each leaf, how many of its first axes stack the whole of some block that it is in.

    A block is stacked if one of its leaves is known to be, and all of them begin with those axes.
    """
    blocks: dict[int, list[TensorLayout]] = {}
    for leaf, reading in zip(leaves, readings, strict=True):
        for holder in _holders(leaf):
            blocks.setdefault(id(holder), []).append(reading)

    def count_stacked(block: list[TensorLayout]) -> int:
        known = min((x.letters.count("s") for x in block if not x.is_guess), default=0)
        return known if len({x.shape[:known] for x in block}) == 1 else 0

    counts = {key: count_stacked(block) for key, block in blocks.items()}
    return [max((counts[id(x)] for x in _holders(leaf)), default=0) for leaf in leaves]


def _read_leaf(leaf: _Place, stacked: int) -> TensorLayout:
    """A leaf's reading. If `stacked` is not 0, exactly so many of its axes stack its layer."""
    shape, holder = leaf.node.shape, leaf.holder.node if leaf.holder else None
    if letters := _equinox_letters(holder, leaf.name):
        is_table = isinstance(holder, eqx.nn.Embedding)
        reason = f"eqx.nn.{type(holder).__name__}"
        return _ending_in(letters, shape, reason, is_table=is_table, rows_are_outputs=not is_table)
    if leaf.name == "embedding":
        return _ending_in("rc", shape, "named embedding", is_table=True)
    if leaf.holder and leaf.name in ("kernel", "bias") and _shape_in(holder, "kernel"):
        kernel = _read_flax_kernel(leaf.holder, stacked)
        if leaf.name == "kernel":
            return kernel
        stack = kernel.sizes("s")
        letters = "r" * (len(shape) - len(stack) * (shape[: len(stack)] == stack))
        return _ending_in(letters, shape, "a kernel's bias", is_guess=kernel.is_guess)
    if leaf.name in ("bias", "scale"):
        long_axes = [axis for axis, size in enumerate(shape) if size > 1]
        letters = "r" * (len(shape) - max(long_axes, default=0))
        return _ending_in(letters, shape, f"named {leaf.name}")
    letters = guess_letters(shape[stacked:])
    reason = "its shape, in a stacked block" if stacked else "its shape"
    rows_are_outputs = leaf.name == "weight" or letters.endswith("ccc")
    return _ending_in(letters, shape, reason, is_guess=True, rows_are_outputs=rows_are_outputs)


def _ending_in(letters: str, shape: Shape, reason: str, **facts: bool) -> TensorLayout:
    """The reading whose last axes have `letters`. Any axes before those stack layers."""
    letters = letters.rjust(len(shape), "s") if len(letters) <= len(shape) else "r" * len(shape)
    return TensorLayout(shape, letters, reason, **facts)


def _equinox_letters(holder: Any, name: str) -> str | None:
    """The letters of one of an Equinox layer's own arrays, before any stacking."""
    is_bias = name.startswith("bias")
    if isinstance(holder, eqx.nn.LayerNorm | eqx.nn.RMSNorm):
        return "r" * len(holder.shape)
    if isinstance(holder, eqx.nn.GroupNorm | eqx.nn.BatchNorm):
        return "r"
    if isinstance(holder, eqx.nn.Conv | eqx.nn.ConvTranspose):
        return "r" + (
            "r" * holder.num_spatial_dims if is_bias else "c" * (1 + holder.num_spatial_dims)
        )
    if isinstance(holder, eqx.nn.Linear | eqx.nn.Embedding | eqx.nn.GRUCell | eqx.nn.LSTMCell):
        return "r" if is_bias else "rc"
    return None


def _read_flax_kernel(layer: _Place, stacked: int) -> TensorLayout:
    """Flax's kernels are `(*stack, *inputs, *outputs)`, and their biases `(*stack, *outputs)`.

    An NNX layer's attributes say how many axes each part has. Linen's dictionaries and NNX's states
    keep only names and shapes, so there the readings that fit those are narrowed down.
    """
    shape, bias = (_shape_in(layer.node, name) for name in ("kernel", "bias"))
    assert shape is not None
    kind = f"nnx.{type(layer.node).__name__}"
    if isinstance(window := getattr(layer.node, "kernel_size", None), tuple):
        return _ending_in("r" * len(window) + "rc", shape, kind)
    if hasattr(layer.node, "in_features") and hasattr(layer.node, "out_features"):
        sides = layer.node.in_features, layer.node.out_features
        inputs, outputs = (len(side) if isinstance(side, tuple) else 1 for side in sides)
        return _ending_in("r" * inputs + "c" * outputs, shape, kind)
    if len(shape) <= 2:
        return _ending_in("rc", shape, "named kernel")
    if layer.holder and _is_flax_attention(layer.holder.node):
        letters = "rrc" if layer.name == "out" else "rcc"
        return _ending_in(letters, shape, "a kernel of Flax's attention")

    fitting = [
        ("s" * count).ljust(len(shape) - outputs, "r") + "c" * outputs
        for count in ([stacked] if stacked else reversed(range(len(shape) - 1)))
        for outputs in range(1, len(shape) - count)
        if bias in (None, shape[:count] + shape[-outputs:])
    ]
    if len(fitting) == 1:
        return TensorLayout(
            shape, fitting[0], "a kernel, with its bias" if bias else "a stacked kernel"
        )
    if not bias and layer.name.startswith("Dense_"):
        return _ending_in("rc", shape, "a kernel of Flax's Dense")
    if not bias and "conv" in layer.name.lower() and len(shape) - stacked <= 4:
        is_guess = len(shape) - stacked == 4 and shape[-4] != shape[-3] and 1 not in shape[-4:-2]
        letters = "r" * (len(shape) - stacked - 1) + "c"
        return _ending_in(letters, shape, "a convolution's kernel", is_guess=is_guess)
    letters = fitting[0] if bias and fitting else guess_letters(shape[stacked:])
    return _ending_in(letters, shape, "its shape", is_guess=True)


def _is_flax_attention(node: PyTree) -> bool:
    """Whether `node` has kernels that split their outputs into heads, and one that joins them."""
    layers = _children(node) or {}
    value, out = (_shape_in(layers.get(name), "kernel") or () for name in ("value", "out"))
    return "query" in layers and len(value) > 2 and value[:-3] + value[-2:] == out[:-1]


def _shape_in(layer: PyTree, name: str) -> Shape | None:
    """The shape of a layer's parameter of this name, if it has one."""
    leaves = jax.tree.leaves((_children(layer) or {}).get(name))
    return leaves[0].shape if len(leaves) == 1 else None


def _read_shape(shape: Shape) -> TensorLayout:
    return TensorLayout(shape, guess_letters(shape), "its shape", is_guess=True)
