"""Presents a model's tensors as Haiku would lay them out.

Flax's layouts are Haiku's. Equinox puts a layer's outputs first and a convolution's window last,
and gives a convolution's bias axes of length one. The published optimizers can tell: they treat
rows and columns differently, and a vector differently from a matrix.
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


class _Move(NamedTuple):
    """A tensor's own shape, the order in which Haiku has its axes, and its shape there."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    target: tuple[int, ...]


class HaikuLayout:
    """Converts between a model's pytrees and lists of float32 tensors. A scalar gains an axis."""

    def __init__(self, params: PyTree):
        self._params, (self._indices, shapes) = params, real_shapes(params)
        nodes = jax.tree.leaves_with_path(
            shapes, is_leaf=lambda node: isinstance(node, _LAYERS | eqx.nn.Embedding)
        )
        leaves = [(path, node, *x) for path, node in nodes for x in jax.tree.leaves_with_path(node)]
        self._moves = [
            _find_move(node, jax.tree_util.keystr(inner, simple=True), leaf.shape)
            for _, node, inner, leaf in leaves
        ]
        # Celo2's authors take anything for an embedding that has "embed" in its path.
        self.is_embedding = [
            isinstance(node, eqx.nn.Embedding) or "embed" in jax.tree_util.keystr(path)
            for path, node, _, _ in leaves
        ]

    def tensors(self, tree: PyTree) -> list[Array]:
        """The tensors of the parameters, or of their gradients."""
        found = as_real_tensors(tree, self._params)
        pairs = zip(self._indices, self._moves, strict=True)
        return [found[i].transpose(move.order).reshape(move.target) for i, move in pairs]

    def updates(self, tensors: Sequence[Array], grads: PyTree) -> PyTree:
        """Undoes `tensors`, giving the structure of `grads` and the dtypes of the parameters."""

        def undo(tensor: Array, move: _Move) -> Array:
            moved = tensor.reshape([move.shape[axis] for axis in move.order])
            return moved.transpose(np.argsort(move.order).tolist())

        found = dict(zip(self._indices, map(undo, tensors, self._moves), strict=True))
        return as_updates(found, grads, self._params)


def _find_move(holder: Any, name: str, shape: tuple[int, ...]) -> _Move:
    """Any axes before a layer's own stack several layers, and stay where they are."""
    axes, window = list(range(len(shape))), getattr(holder, "num_spatial_dims", 0)
    if isinstance(holder, _LAYERS) and name in ("bias", "bias_n"):
        return _Move(shape, tuple(axes), (*shape[: -window - 1], math.prod(shape[-window - 1 :])))
    if isinstance(holder, _LAYERS) and name in ("weight", "weight_ih", "weight_hh"):
        first = len(shape) - window - 2
        outputs, inputs, *spatial = axes[first:]
        channels = (
            [outputs, inputs] if isinstance(holder, eqx.nn.ConvTranspose) else [inputs, outputs]
        )
        axes = [*axes[:first], *spatial, *channels]
    target = tuple(shape[axis] for axis in axes) or (math.prod(shape),)
    return _Move(shape, tuple(axes), target)
