"""Reads a tensor of any rank as a stack of matrices, for optimizers that work on matrices.

A shape does not say which axes are a layer's inputs. Equinox puts a convolution's window last and
Flax puts it first; `(4, 32, 32)` may be four layers, a 1-D convolution or an attention projection;
and `(4, 32)` may be a matrix or four stacked biases. The leaf's name and its *holder*, the layer or
dictionary that it is in, do say, and `read_matrices` goes by those. `as_matrices` guesses from the
shape alone, for an unknown holder and for a rule that sees only the tensor.
"""

import math
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

StackShape = tuple[int, int, int]
"""The `(count, rows, columns)` to reshape a tensor to. A vector has one row or one column."""


def read_matrices(params: PyTree) -> list[StackShape]:
    """How to reshape each leaf of `params`, in order. Outside a known layer, its shape decides."""
    return _read_tree(params, "", None, "")


def as_matrices(shape: tuple[int, ...]) -> StackShape:
    """Guesses, from its shape alone, the `(count, rows, columns)` to reshape a tensor to.

    - A convolution's kernel is flattened to its outputs by all else. Its window may come last, as
      in Equinox, or before the channels, as in Flax.
    - A first axis that is no longer than the second or the last stacks layers.
    - Any other first axis is set against all the rest, as attention's inputs are against its heads.
    """
    if len(shape) <= 2:
        return 1, math.prod(shape[:-1]), math.prod(shape[-1:])
    for rank in (3, 2):
        if len(shape) >= rank + 2:
            count, kernel = math.prod(shape[: -rank - 2]), shape[-rank - 2 :]
            if _is_window(kernel[2:], kernel[:2]):
                return count, kernel[0], math.prod(kernel[1:])
            if _is_window(kernel[:-2], kernel[-2:]):
                return count, math.prod(kernel[:-1]), kernel[-1]
    if shape[0] <= min(shape[1], shape[-1]):
        count, rows, columns = as_matrices(shape[1:])
        return shape[0] * count, rows, columns
    return 1, shape[0], math.prod(shape[1:])


def _is_window(sides: tuple[int, ...], channels: tuple[int, ...]) -> bool:
    """Whether `sides` look like a convolution's window: equal, and no longer than the channels."""
    return len(set(sides)) == 1 and sides[0] <= max(channels)


def _read_tree(node: PyTree, name: str, holder: PyTree, holder_name: str) -> list[StackShape]:
    """The shapes for the leaves under `node`, which is the child called `name` of `holder`."""
    children = _children(node)
    if children is None:
        return [_read_leaf(node.shape, name, holder, holder_name)]
    if list(children) == ["value"]:  # The box that Flax keeps a parameter in.
        return _read_tree(children["value"], name, holder, holder_name)
    return [
        shape for key, child in children.items() for shape in _read_tree(child, key, node, name)
    ]


def _children(node: PyTree) -> dict[str, PyTree] | None:
    """A node's children by name, or `None` for a leaf."""
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    if children and children[0][1] is node:
        return None
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children}


def _read_leaf(shape: tuple[int, ...], name: str, holder: Any, holder_name: str) -> StackShape:
    vector = 1, 1, math.prod(shape)
    if len(shape) < 2 or name in ("bias", "scale", "bias_n"):
        return vector
    if isinstance(holder, eqx.nn.LayerNorm | eqx.nn.RMSNorm | eqx.nn.GroupNorm | eqx.nn.BatchNorm):
        return vector
    if isinstance(holder, eqx.nn.Conv | eqx.nn.ConvTranspose):
        return _split(shape, 1, 1 + holder.num_spatial_dims)
    matrix_layers = eqx.nn.Linear | eqx.nn.Embedding | eqx.nn.GRUCell | eqx.nn.LSTMCell
    if isinstance(holder, matrix_layers) or name == "embedding":
        return _split(shape, 1, 1)
    if name == "kernel" and len(shape) > 2:
        return _read_flax_kernel(shape, holder, holder_name)
    return as_matrices(shape)


def _read_flax_kernel(shape: tuple[int, ...], holder: Any, holder_name: str) -> StackShape:
    """Flax's kernels are `(*stack, *inputs, *outputs)`, and their biases `(*stack, *outputs)`.

    A layer's own attributes say how many axes each part has. Failing those, the bias's shape does,
    and failing that, the name that Flax gives such a layer.
    """
    if isinstance(window := getattr(holder, "kernel_size", None), tuple):
        return _split(shape, len(window) + 1, 1)
    if hasattr(holder, "in_features") and hasattr(holder, "out_features"):
        sides = holder.in_features, holder.out_features
        return _split(shape, *(len(side) if isinstance(side, tuple) else 1 for side in sides))
    # Linen's dictionaries, and NNX's states, keep only names. These are its attention's.
    biases = [x.shape for x in jax.tree.leaves((_children(holder) or {}).get("bias"))]
    if holder_name in ("query", "key", "value") and biases != [shape[-1:]]:
        return _split(shape, 1, 2)
    for stacked in reversed(range(len(shape) - 1)):
        for outputs in range(1, len(shape) - stacked):
            if biases == [shape[:stacked] + shape[-outputs:]]:
                return _split(shape, len(shape) - stacked - outputs, outputs)
    if holder_name == "out":
        return _split(shape, 2, 1)
    if "conv" in holder_name.lower() and len(shape) <= 4:
        return _split(shape, len(shape) - 1, 1)
    return _split(shape, 1, 1) if holder_name.startswith("Dense") else as_matrices(shape)


def _split(shape: tuple[int, ...], row_axes: int, column_axes: int) -> StackShape:
    """The last axes are the columns, those before them the rows, and any others stack layers."""
    first_row = max(0, len(shape) - row_axes - column_axes)
    first_column = len(shape) - column_axes
    parts = shape[:first_row], shape[first_row:first_column], shape[first_column:]
    return math.prod(parts[0]), math.prod(parts[1]), math.prod(parts[2])
