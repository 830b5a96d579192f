"""Presents a model's tensors as Haiku would lay them out.

Flax's layouts are Haiku's. Equinox puts a layer's outputs first and a convolution's window last,
and gives a convolution's bias axes of length one. That matters to the published optimizers, which
treat rows and columns differently, and a vector differently from a matrix.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from lopt.features.tensors import as_real_tensors, as_updates, real_shapes

_LAYERS = eqx.nn.Linear | eqx.nn.GRUCell | eqx.nn.LSTMCell | eqx.nn.Conv | eqx.nn.ConvTranspose


class _Conversion(NamedTuple):
    """Puts a tensor of `shape` in Haiku's layout: transpose by `order`, then reshape."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    haiku_shape: tuple[int, ...]


class HaikuLayout:
    """Converts between a model's pytrees and lists of float32 tensors. A scalar gains an axis."""

    def __init__(self, params: PyTree):
        self._params = params
        self._indices, shapes = real_shapes(params)
        self._conversions: list[_Conversion] = []
        self.is_embedding: list[bool] = []
        # Each node is one of Equinox's layers, or else a tensor that is in none of them.
        nodes = jax.tree.leaves_with_path(
            shapes, is_leaf=lambda node: isinstance(node, _LAYERS | eqx.nn.Embedding)
        )
        for path, node in nodes:
            # Celo2's authors take anything for an embedding that has "embed" in its path.
            is_named_embedding = "embed" in jax.tree_util.keystr(path)
            for path_in_node, leaf in jax.tree.leaves_with_path(node):
                name = jax.tree_util.keystr(path_in_node, simple=True)
                self._conversions.append(_find_conversion(node, name, leaf.shape))
                self.is_embedding.append(isinstance(node, eqx.nn.Embedding) or is_named_embedding)

    def tensors(self, tree: PyTree) -> list[Array]:
        """The tensors of the parameters, or of their gradients, in Haiku's layout."""
        found = as_real_tensors(tree, self._params)
        pairs = zip(self._indices, self._conversions, strict=True)
        return [
            found[i].transpose(conversion.order).reshape(conversion.haiku_shape)
            for i, conversion in pairs
        ]

    def updates(self, tensors: Sequence[Array], grads: PyTree) -> PyTree:
        """Undoes `tensors`, giving the structure of `grads` and the dtypes of the parameters."""

        def undo(tensor: Array, conversion: _Conversion) -> Array:
            moved = tensor.reshape([conversion.shape[axis] for axis in conversion.order])
            return moved.transpose(np.argsort(conversion.order).tolist())

        found = dict(zip(self._indices, map(undo, tensors, self._conversions), strict=True))
        return as_updates(found, grads, self._params)


def _find_conversion(layer: Any, name: str, shape: tuple[int, ...]) -> _Conversion:
    """How to convert the array called `name` in `layer`. Only Equinox's layers need any change.

    Any axes before a layer's own stack several layers, and stay where they are.
    """
    axes = list(range(len(shape)))
    num_spatial = getattr(layer, "num_spatial_dims", 0)
    if isinstance(layer, _LAYERS) and name in ("bias", "bias_n"):
        stack_shape, own_shape = shape[: -num_spatial - 1], shape[-num_spatial - 1 :]
        return _Conversion(shape, tuple(axes), (*stack_shape, math.prod(own_shape)))
    if isinstance(layer, _LAYERS) and name in ("weight", "weight_ih", "weight_hh"):
        num_stacked = len(shape) - num_spatial - 2
        outputs, inputs, *spatial = axes[num_stacked:]
        is_transposed = isinstance(layer, eqx.nn.ConvTranspose)
        channels = [outputs, inputs] if is_transposed else [inputs, outputs]
        axes = [*axes[:num_stacked], *spatial, *channels]
    haiku_shape = tuple(shape[axis] for axis in axes) if shape else (1,)
    return _Conversion(shape, tuple(axes), haiku_shape)
