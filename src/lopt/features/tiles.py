"""Works through a tensor a tile at a time, in memory that does not grow with it.

The first of the `inputs` has the tensor's shape. The others broadcast to it, and may have an extra
first axis.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def fill(
    function: Callable[[Sequence[Array]], Array], inputs: Sequence[Array], tile: int
) -> Float[Array, "..."]:
    """An elementwise `function(inputs)`, which has the tensor's shape."""
    shape = inputs[0].shape
    cuts = _Cuts(shape, tile)

    def write(index: Array, result: Array) -> Array:
        piece = jax.checkpoint(function)(cuts.pieces(inputs, index))  # pyright: ignore[reportPrivateImportUsage]
        return lax.dynamic_update_slice_in_dim(result, piece, cuts.start(index), cuts.axis)

    return lax.fori_loop(0, cuts.count, write, jnp.zeros(shape, jnp.float32))


def means(
    function: Callable[[Sequence[Array]], Sequence[Array]], inputs: Sequence[Array], tile: int
) -> Float[Array, " rows"]:
    """The means over the tensor of an elementwise function's results, along their first axes."""

    def joined(blocks: Sequence[Array]) -> Array:
        return jnp.concatenate([jnp.mean(x.reshape(len(x), -1), axis=1) for x in blocks])

    if inputs[0].size <= tile:
        return joined(function(inputs))
    cuts = _Cuts(inputs[0].shape, tile)

    def share(index: Array) -> Array:
        unseen = cuts.unseen(index)[None]
        return joined([jnp.where(unseen, x, 0) for x in function(cuts.pieces(inputs, index))])

    shares = lax.map(jax.checkpoint(share), jnp.arange(cuts.count, dtype=jnp.int32))  # pyright: ignore[reportPrivateImportUsage]
    return jnp.sum(shares, axis=0) * (cuts.thickness / cuts.length)


class _Cuts:
    """Tiles of one thickness along one axis. The last overlaps the one before it."""

    def __init__(self, shape: tuple[int, ...], tile: int):
        size, self._rank = math.prod(shape), len(shape)
        # The first axis whose slices fit in a tile has the most contiguous ones.
        fitting = (axis for axis, length in enumerate(shape) if size // length <= tile)
        self.axis = next(fitting, shape.index(max(shape)))
        self.length = shape[self.axis]
        self.count = -(-self.length // max(1, tile // (size // self.length)))
        self.thickness = -(-self.length // self.count)

    def start(self, index: Array) -> Array:
        return jnp.minimum(index * self.thickness, self.length - self.thickness)

    def pieces(self, inputs: Sequence[Array], index: Array) -> list[Array]:
        def cut(x: Array) -> Array:
            axis = self.axis + x.ndim - self._rank
            if axis < 0 or x.shape[axis] == 1:
                return x
            return lax.dynamic_slice_in_dim(x, self.start(index), self.thickness, axis)

        return [cut(x) for x in inputs]

    def unseen(self, index: Array) -> Array:
        """Which of a tile's slices were in no earlier tile."""
        places = self.start(index) + jnp.arange(self.thickness, dtype=index.dtype)
        shape = [-1 if axis == self.axis else 1 for axis in range(self._rank)]
        return (places >= index * self.thickness).reshape(shape)
