"""Reads a tensor of any rank as a stack of matrices, for optimizers that work on matrices.

A shape does not say which axis is which. Equinox puts a convolution's window last and Flax puts it
first; `(4, 32, 32)` may be four layers, a 1-D convolution or an attention projection; and `(4, 32)`
may be a matrix or four stacked biases. So `leaf_layouts` goes by, in this order:

1. the user's `axes`;
2. the leaf's parent, which is the layer or dictionary that it is in, and its name there;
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


class _Node(NamedTuple):
    """A subtree or a leaf of the parameters, with its name in its parent. The root has none."""

    tree: Any
    name: str
    parent: "_Node | None"


def leaf_layouts(params: PyTree, axes: Mapping[str, str] | None = None) -> dict[str, TensorLayout]:
    """The layout of each leaf of `params`, in order and by path. Every leaf must have a shape."""
    paths = leaf_paths(params)
    layouts = dict(zip(paths, _read_tree(_Node(params, "", None)), strict=True))
    listing = "The leaves are:" + "".join(f"\n  {path} {x.shape}" for path, x in layouts.items())
    # NNX's states keep each array in a box, under `.value`, but its `Optimizer` takes them out.
    is_boxed = any(path.endswith(".value") for path in paths)
    axes = axes or {}
    if not is_boxed:
        axes = {pattern.removesuffix(".value"): letters for pattern, letters in axes.items()}
    patterns = match_paths(
        paths, axes, lambda x: f"`axes` names {x!r}, which is no leaf. {listing}"
    )
    for path, pattern in zip(paths, patterns, strict=True):
        if pattern is None:
            continue
        shape, letters = layouts[path].shape, axes[pattern]
        if len(letters) != len(shape):
            raise ValueError(
                f"`axes` gives {pattern!r} the {len(letters)} letters {letters!r}, but it matches "
                f"{path}, which has {len(shape)} axes. {listing}"
            )
        layouts[path] = TensorLayout(shape, letters, f"axes[{pattern!r}]", layouts[path].is_table)
    return layouts


def matrix_shapes(params: PyTree) -> list[StackShape]:
    """What to reshape each leaf of `params` to, in order. A stack of vectors becomes one row."""
    return [
        layout.stack_shape if "c" in layout.letters else (1, 1, math.prod(layout.shape))
        for layout in leaf_layouts(params).values()
    ]


def as_matrices(shape: Shape) -> StackShape:
    """The `(count, rows, columns)` to reshape a tensor to, for a rule that sees only the tensor."""
    if len(shape) <= 1:
        return 1, 1, math.prod(shape)
    return TensorLayout(shape, guess_letters(shape), "its shape", is_guess=True).stack_shape


def _read_tree(root: _Node) -> list[TensorLayout]:
    """The layouts of the leaves under `root`.

    Each leaf is first read alone. If that gives only a guess, and the leaf turns out to be in a
    stacked block, it is read again with the block's number of stacking axes.
    """
    leaves = list(_leaves(root))
    layouts = [_read_leaf(leaf, stacked=0) for leaf in leaves]
    counts = _count_stacked_axes(leaves, layouts)
    return [
        _read_leaf(leaf, stacked) if layout.is_guess and stacked else layout
        for leaf, layout, stacked in zip(leaves, layouts, counts, strict=True)
    ]


def _leaves(node: _Node) -> Iterator[_Node]:
    children = _children(node.tree)
    if children is None:
        yield node
    elif list(children) == ["value"]:  # The box that Flax keeps a parameter in.
        yield from _leaves(node._replace(tree=children["value"]))
    else:
        for name, child in children.items():
            yield from _leaves(_Node(child, name, node))


def _children(tree: PyTree) -> dict[str, PyTree] | None:
    """A tree's direct children by name, or `None` if it is a leaf."""
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda child: child is not tree)
    if children and children[0][1] is tree:  # A leaf flattens to itself.
        return None
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children}


def _ancestors(node: _Node) -> Iterator[_Node]:
    while node.parent is not None:
        node = node.parent
        yield node


def _count_stacked_axes(leaves: list[_Node], layouts: list[TensorLayout]) -> list[int]:
    """For each leaf, how many of its first axes stack the whole of some block that it is in.

    A block is any subtree. Among its leaves whose layouts are not guesses, take the least number of
    stacking axes. The block is stacked along that many if all its leaves agree in their lengths.
    """
    blocks: dict[int, list[TensorLayout]] = {}
    for leaf, layout in zip(leaves, layouts, strict=True):
        for ancestor in _ancestors(leaf):
            blocks.setdefault(id(ancestor), []).append(layout)

    def count_stacked(block: list[TensorLayout]) -> int:
        known = min((x.letters.count("s") for x in block if not x.is_guess), default=0)
        leading_shapes = {x.shape[:known] for x in block}
        return known if len(leading_shapes) == 1 else 0

    counts = {key: count_stacked(block) for key, block in blocks.items()}
    return [max((counts[id(x)] for x in _ancestors(leaf)), default=0) for leaf in leaves]


def _read_leaf(leaf: _Node, stacked: int) -> TensorLayout:
    """Finds a leaf's layout from its parent, its name and its shape.

    `stacked` is the number of its first axes that are known to stack layers, or 0 if none is known.
    """
    shape = leaf.tree.shape
    parent = leaf.parent.tree if leaf.parent else None
    letters = _equinox_letters(parent, leaf.name)
    if letters:
        is_table = isinstance(parent, eqx.nn.Embedding)
        reason = f"eqx.nn.{type(parent).__name__}"
        return _layout_ending_in(
            letters, shape, reason, is_table=is_table, rows_are_outputs=not is_table
        )
    if leaf.name == "embedding":
        return _layout_ending_in("rc", shape, "named embedding", is_table=True)
    if leaf.parent and leaf.name in ("kernel", "bias") and _shape_in(parent, "kernel"):
        kernel = _read_flax_kernel(leaf.parent, stacked)
        if leaf.name == "kernel":
            return kernel
        stack = kernel.sizes("s")
        is_stacked_like_kernel = shape[: len(stack)] == stack
        num_stacked = len(stack) if is_stacked_like_kernel else 0
        letters = "r" * (len(shape) - num_stacked)
        return _layout_ending_in(letters, shape, "a kernel's bias", is_guess=kernel.is_guess)
    if leaf.name in ("bias", "scale"):
        # The vector lies along the last axis that is longer than 1. Earlier axes stack layers.
        long_axes = [axis for axis, size in enumerate(shape) if size > 1]
        letters = "r" * (len(shape) - max(long_axes, default=0))
        return _layout_ending_in(letters, shape, f"named {leaf.name}")
    letters = guess_letters(shape[stacked:])
    reason = "its shape, in a stacked block" if stacked else "its shape"
    rows_are_outputs = leaf.name == "weight" or letters.endswith("ccc")
    return _layout_ending_in(
        letters, shape, reason, is_guess=True, rows_are_outputs=rows_are_outputs
    )


def _layout_ending_in(letters: str, shape: Shape, reason: str, **flags: bool) -> TensorLayout:
    """The layout whose last axes have `letters`. Any axes before those stack layers.

    A tensor with fewer axes than there are letters is taken as a vector.
    """
    letters = letters.rjust(len(shape), "s") if len(letters) <= len(shape) else "r" * len(shape)
    return TensorLayout(shape, letters, reason, **flags)


def _equinox_letters(parent: Any, name: str) -> str | None:
    """The letters of one of an Equinox layer's own arrays, before any stacking."""
    is_bias = name.startswith("bias")
    if isinstance(parent, eqx.nn.LayerNorm | eqx.nn.RMSNorm):
        return "r" * len(parent.shape)
    if isinstance(parent, eqx.nn.GroupNorm | eqx.nn.BatchNorm):
        return "r"
    if isinstance(parent, eqx.nn.Conv | eqx.nn.ConvTranspose):
        if is_bias:
            return "r" + "r" * parent.num_spatial_dims
        return "rc" + "c" * parent.num_spatial_dims
    if isinstance(parent, eqx.nn.Linear | eqx.nn.Embedding | eqx.nn.GRUCell | eqx.nn.LSTMCell):
        return "r" if is_bias else "rc"
    return None


def _read_flax_kernel(layer: _Node, stacked: int) -> TensorLayout:
    """Finds the layout of a Flax layer's kernel. `stacked` is as for `_read_leaf`.

    Flax's kernels are `(*stack, *inputs, *outputs)`, and their biases `(*stack, *outputs)`. An NNX
    layer's attributes say how many axes each part has. Linen's dictionaries and NNX's states keep
    only names and shapes, so for those it lists the layouts that fit the shapes, and chooses one.
    """
    shape = _shape_in(layer.tree, "kernel")
    bias = _shape_in(layer.tree, "bias")
    assert shape is not None
    kind = f"nnx.{type(layer.tree).__name__}"
    window = getattr(layer.tree, "kernel_size", None)
    if isinstance(window, tuple):
        return _layout_ending_in("r" * len(window) + "rc", shape, kind)
    if hasattr(layer.tree, "in_features") and hasattr(layer.tree, "out_features"):
        sides = layer.tree.in_features, layer.tree.out_features
        inputs, outputs = (len(side) if isinstance(side, tuple) else 1 for side in sides)
        return _layout_ending_in("r" * inputs + "c" * outputs, shape, kind)
    if len(shape) <= 2:
        return _layout_ending_in("rc", shape, "named kernel")
    if layer.parent and _is_flax_attention(layer.parent.tree):
        letters = "rrc" if layer.name == "out" else "rcc"
        return _layout_ending_in(letters, shape, "a kernel of Flax's attention")

    # Try each way to divide the axes into stack, inputs and outputs, the most stacked first.
    fitting = []
    stack_ranks = [stacked] if stacked else reversed(range(len(shape) - 1))
    for num_stacked in stack_ranks:
        for num_outputs in range(1, len(shape) - num_stacked):
            num_inputs = len(shape) - num_stacked - num_outputs
            if bias is None or bias == shape[:num_stacked] + shape[-num_outputs:]:
                fitting.append("s" * num_stacked + "r" * num_inputs + "c" * num_outputs)
    if len(fitting) == 1:
        reason = "a kernel, with its bias" if bias else "a stacked kernel"
        return TensorLayout(shape, fitting[0], reason)
    if not bias and layer.name.startswith("Dense_"):
        return _layout_ending_in("rc", shape, "a kernel of Flax's Dense")
    rank = len(shape) - stacked
    if not bias and "conv" in layer.name.lower() and rank <= 4:
        # A window with two unequal sides, neither of them 1, could be a stack of 1-D windows.
        is_guess = rank == 4 and shape[-4] != shape[-3] and 1 not in shape[-4:-2]
        letters = "r" * (rank - 1) + "c"
        return _layout_ending_in(letters, shape, "a convolution's kernel", is_guess=is_guess)
    letters = fitting[0] if bias and fitting else guess_letters(shape[stacked:])
    return _layout_ending_in(letters, shape, "its shape", is_guess=True)


def _is_flax_attention(tree: PyTree) -> bool:
    """Whether `tree` holds the layers of Flax's multi-head attention.

    There the kernel of `value` is `(*stack, inputs, heads, head_size)`, and that of `out` is
    `(*stack, heads, head_size, outputs)`.
    """
    layers = _children(tree) or {}
    value = _shape_in(layers.get("value"), "kernel") or ()
    out = _shape_in(layers.get("out"), "kernel") or ()
    return "query" in layers and len(value) > 2 and value[:-3] + value[-2:] == out[:-1]


def _shape_in(layer: PyTree, name: str) -> Shape | None:
    """The shape of a layer's parameter of this name, if it has one."""
    children = _children(layer) or {}
    leaves = jax.tree.leaves(children.get(name))
    return leaves[0].shape if len(leaves) == 1 else None
