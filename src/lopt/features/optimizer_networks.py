"""Runs a small MLP on every parameter of a tensor, which is most of what an update costs.

The recurrent network that controllers are built on.

Works through a tensor a tile at a time, in memory that does not grow with it.

The first of the `inputs` has the tensor's shape. The others broadcast to it, and may have an extra
first axis.
"""

import math
from collections.abc import Callable, Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from lopt._internal.checks import check_count, check_positive
from lopt.parallel import backend


@final
class LSTM(eqx.Module):
    """An LSTM with a learned initial state and a linear read-out.

    **Arguments:**

    - `in_size`, `out_size`: The numbers of inputs and outputs.
    - `width`: The number of units.
    - `readout_scale`: Multiplies the read-out's initial weights. A small one starts every output
        near zero.
    - `key`: Draws the initial weights.
    """

    cell: eqx.nn.LSTMCell
    readout: eqx.nn.Linear
    initial: Float[Array, "2 width"]

    def __init__(
        self,
        in_size: int,
        out_size: int,
        width: int,
        *,
        readout_scale: float = 1.0,
        key: PRNGKeyArray,
    ):
        check_count("in_size", in_size)
        check_count("out_size", out_size)
        check_count("width", width)
        check_positive("readout_scale", readout_scale, or_zero=True)
        cell_key, readout_key = jr.split(key)
        self.cell = eqx.nn.LSTMCell(in_size, width, dtype=jnp.float32, key=cell_key)
        readout = eqx.nn.Linear(width, out_size, dtype=jnp.float32, key=readout_key)
        self.readout = jax.tree.map(lambda weight: readout_scale * weight, readout)
        self.initial = jnp.zeros((2, width), jnp.float32)

    def init(self) -> Float[Array, "2 width"]:
        """The initial memory: the hidden state above the cell state."""
        # A copy, so that donating the optimizer's state does not delete one of its weights.
        return jnp.copy(self.initial)

    def update(
        self, memory: Float[Array, "2 width"], inputs: Float[Array, " in_size"]
    ) -> tuple[Float[Array, " out_size"], Float[Array, "2 width"]]:
        """Returns the outputs after `inputs`, and the next memory."""
        hidden, cell = self.cell(inputs, (memory[0], memory[1]))
        return self.readout(hidden), jnp.stack([hidden, cell])


def _fill_by_tiles(
    function: Callable[[Sequence[Array]], Array], inputs: Sequence[Array], tile: int
) -> Float[Array, "..."]:
    """An elementwise `function(inputs)`, which has the tensor's shape."""
    shape = inputs[0].shape
    cuts = _Tiling(shape, tile)

    def write(index: Array, result: Array) -> Array:
        piece = jax.checkpoint(function)(cuts.pieces(inputs, index))  # pyright: ignore[reportPrivateImportUsage]
        return lax.dynamic_update_slice_in_dim(result, piece, cuts.start(index), cuts.axis)

    return lax.fori_loop(0, cuts.count, write, jnp.zeros(shape, jnp.float32))


def _means_by_tiles(
    function: Callable[[Sequence[Array]], Sequence[Array]], inputs: Sequence[Array], tile: int
) -> Float[Array, " rows"]:
    """The means over the tensor of an elementwise function's results, along their first axes."""

    def joined(blocks: Sequence[Array]) -> Array:
        return jnp.concatenate([jnp.mean(x.reshape(len(x), -1), axis=1) for x in blocks])

    if inputs[0].size <= tile:
        return joined(function(inputs))
    cuts = _Tiling(inputs[0].shape, tile)

    def share(index: Array) -> Array:
        unseen = cuts.unseen(index)[None]
        return joined([jnp.where(unseen, x, 0) for x in function(cuts.pieces(inputs, index))])

    shares = lax.map(jax.checkpoint(share), jnp.arange(cuts.count, dtype=jnp.int32))  # pyright: ignore[reportPrivateImportUsage]
    return jnp.sum(shares, axis=0) * (cuts.thickness / cuts.length)


class _Tiling:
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


def per_parameter(
    mlp: eqx.nn.MLP,
    features: Callable[..., Sequence[Float[Array, "..."]]],
    inputs: Sequence[Float[Array, "..."]],
    *,
    context: Float[Array, " context"],
    head: Callable[[Float[Array, "outputs n"]], Float[Array, " n"]],
) -> Float[Array, "*shape"]:
    """Computes `head(mlp([*normalised features, *context]))` for each parameter of one tensor.

    Each feature is normalised by (1e-5 + its mean square over the tensor)^(-1/2). A large tensor
    is worked through in tiles, so the memory needed does not grow with it.

    **Arguments:**

    - `mlp`: The network. Its activations must act elementwise.
    - `features`: An elementwise function of `*inputs` that returns a list. An entry is one
        feature, or several along an extra first axis, and may broadcast over the tensor's axes.
    - `inputs`: The first has the tensor's shape. The others are shaped like the features.
    - `context`: Inputs that all the parameters share, such as `time_features`. Not normalised.
    - `head`: Maps the outputs, of shape `(mlp.out_size, n)`, to one number for each parameter.

    **Returns:**

    An array of the tensor's shape.
    """
    shape = inputs[0].shape
    tile = backend.tile_size(math.prod(shape), max(len(layer.weight) for layer in mlp.layers))
    tiled = math.prod(shape) > tile

    def rows(pieces: Sequence[Array]) -> Float[Array, "features n"]:
        return _as_rows(features(*pieces), pieces[0].shape)

    def squares(pieces: Sequence[Array]) -> list[Array]:
        return [jnp.square(_with_feature_axis(x, len(shape))) for x in features(*pieces)]

    if tiled:
        # With no hidden layer to hold, these tiles can be larger.
        mean_squares = _means_by_tiles(squares, inputs, 4 * tile)
    else:
        mean_squares = jnp.mean(jnp.square(rows(inputs)), axis=1)
    layers = _fold(mlp, lax.rsqrt(1e-5 + mean_squares), context)

    def apply(pieces: Sequence[Array]) -> Array:
        x = rows(pieces)
        for weight, bias in layers[:-1]:
            x = mlp.activation(weight @ x + bias[:, None])
        weight, bias = layers[-1]
        return head(mlp.final_activation(weight @ x + bias[:, None])).reshape(pieces[0].shape)

    return _fill_by_tiles(apply, inputs, tile) if tiled else apply(inputs)


def _with_feature_axis(feature: Array, rank: int) -> Array:
    return feature.reshape((1,) * (rank + 1 - feature.ndim) + feature.shape)


def _as_rows(features: Sequence[Array], shape: tuple[int, ...]) -> Float[Array, "features n"]:
    """Parameters go on the last axis, where the processor's vectors run."""
    blocks = [_with_feature_axis(feature, len(shape)) for feature in features]
    blocks = [jnp.broadcast_to(block, (len(block), *shape)) for block in blocks]
    return jnp.concatenate([block.reshape(len(block), -1) for block in blocks])


def _fold(
    mlp: eqx.nn.MLP, scales: Float[Array, " features"], context: Float[Array, " context"]
) -> list[tuple[Array, Array]]:
    """The weights and biases, with the scales and the context folded into the first layer's."""
    if len(scales) + len(context) != mlp.layers[0].weight.shape[1]:
        raise ValueError(
            f"`mlp` takes {mlp.layers[0].weight.shape[1]} inputs, but there are {len(scales)} "
            f"features and {len(context)} of context."
        )
    layers = []
    for layer in mlp.layers:
        bias = jnp.zeros(len(layer.weight)) if layer.bias is None else layer.bias
        layers.append((layer.weight.astype(jnp.float32), bias.astype(jnp.float32)))
    (weight, bias), split = layers[0], len(scales)
    layers[0] = weight[:, :split] * scales[None], bias + weight[:, split:] @ context
    return layers
