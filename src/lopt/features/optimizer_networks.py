"""The two networks inside learned optimizers: an LSTM, and an MLP that is run on every parameter.

`LSTM` runs once for each tensor, or once for each step, and costs little. `per_parameter` is most
of what an update costs. Done naively it would hold dozens of features and hidden units for every
parameter at once, so it works through a large tensor in tiles, in two passes. The first finds each
feature's mean square over the whole tensor. The second computes the features again and applies the
MLP, with the normalisation folded into its first layer.
"""

import math
from collections.abc import Callable, Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from lopt._internal.checks import check_count, check_positive
from lopt.parallel import backend


@final
class LSTM(eqx.Module):
    """An LSTM with a learned initial state and a linear read-out.

    ```python
    lstm = lopt.features.LSTM(in_size=3, out_size=1, width=16, key=jr.key(0))
    outputs, memory = lstm.update(lstm.init(), jnp.ones(3))
    ```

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
        """Starts a run.

        **Returns:**

        The learned initial memory. Its first row is the hidden state, and its second the cell
        state.
        """
        # A copy, so that donating the optimizer's state does not delete one of its weights.
        return jnp.copy(self.initial)

    def update(
        self, memory: Float[Array, "2 width"], inputs: Float[Array, " in_size"]
    ) -> tuple[Float[Array, " out_size"], Float[Array, "2 width"]]:
        """Advances the LSTM by one step.

        **Arguments:**

        - `memory`: What `init` or the last `update` returned.
        - `inputs`: This step's `in_size` inputs.

        **Returns:**

        The `out_size` outputs, and the next memory.
        """
        hidden, cell = self.cell(inputs, (memory[0], memory[1]))
        return self.readout(hidden), jnp.stack([hidden, cell])


def per_parameter(
    mlp: eqx.nn.MLP,
    features: Callable[..., Sequence[Float[Array, "..."]]],
    inputs: Sequence[Float[Array, "..."]],
    *,
    context: Float[Array, " context"],
    head: Callable[[Float[Array, "outputs n"]], PyTree],
    epsilon: float = 1e-5,
    unnormalised: Sequence[Float[Array, "..."]] = (),
) -> PyTree:
    """Computes `head(mlp([*features, *unnormalised, *context]))` for each parameter of one tensor.

    Each feature is normalised by (`epsilon` + its mean square over the tensor)^(-1/2). A large
    tensor is worked through in tiles, so the memory needed does not grow with it.

    ```python
    mlp = eqx.nn.MLP(2 + 11, 1, width_size=8, depth=1, key=jr.key(0))
    grad, param = jnp.ones((3, 4)), jnp.zeros((3, 4))
    update = lopt.features.per_parameter(
        mlp,
        lambda grad, param: [grad, param],
        [grad, param],
        context=lopt.features.time_features(jnp.array(0)),
        head=lambda outputs: -1e-3 * outputs[0],
    )
    ```

    **Arguments:**

    - `mlp`: The network. Its activations must act elementwise.
    - `features`: An elementwise function of `*inputs` that returns a list. An entry is one
        feature, or several along an extra first axis, and may broadcast over the tensor's axes.
    - `inputs`: The first has the tensor's shape. The others are shaped like the features.
    - `context`: Inputs that all the parameters share, such as `time_features`. Not normalised.
    - `head`: Maps the outputs, of shape `(mlp.out_size, n)`, to one number for each parameter. It
        may return a tuple instead, such as an update of shape `(n,)` and a hidden state of shape
        `(size, n)`.
    - `epsilon`: Keeps a feature that is all zero from being divided by zero.
    - `unnormalised`: More features, which reach the network as they are, such as the hidden state
        of the last step.

    **Returns:**

    What `head` returns, with the tensor's shape in place of each array's last axis.
    """
    shape = inputs[0].shape
    tile_size = backend.tile_size(max(len(layer.weight) for layer in mlp.layers))
    tiled = math.prod(shape) > tile_size

    def rows(pieces: Sequence[Array], others: Sequence[Array] = ()) -> Float[Array, "features n"]:
        return _as_rows([*features(*pieces), *others], pieces[0].shape)

    def squares(pieces: Sequence[Array]) -> list[Array]:
        return [jnp.square(_with_feature_axis(block, len(shape))) for block in features(*pieces)]

    if tiled:
        # This pass holds no hidden layer in memory, so its tiles can be larger.
        mean_squares = _means_by_tiles(squares, inputs, 4 * tile_size)
    else:
        mean_squares = jnp.mean(jnp.square(rows(inputs)), axis=1)
    # The unnormalised features get a scale of 1.
    ones = [jnp.ones(len(_with_feature_axis(x, len(shape))), jnp.float32) for x in unnormalised]
    scales = jnp.concatenate([lax.rsqrt(epsilon + mean_squares), *ones])
    layers = _fold_into_first_layer(mlp, scales, context)

    def apply(pieces: Sequence[Array]) -> PyTree:
        hidden = rows(pieces[: len(inputs)], pieces[len(inputs) :])
        for weight, bias in layers[:-1]:
            hidden = mlp.activation(weight @ hidden + bias[:, None])
        weight, bias = layers[-1]
        results = head(mlp.final_activation(weight @ hidden + bias[:, None]))
        return jax.tree.map(lambda x: x.reshape(x.shape[:-1] + pieces[0].shape), results)

    arrays = [*inputs, *unnormalised]
    return _fill_by_tiles(apply, arrays, tile_size) if tiled else apply(arrays)


def _with_feature_axis(feature: Array, rank: int) -> Array:
    """Adds leading axes of length 1, up to the tensor's `rank` and one more for the features."""
    return feature.reshape((1,) * (rank + 1 - feature.ndim) + feature.shape)


def _as_rows(features: Sequence[Array], shape: tuple[int, ...]) -> Float[Array, "features n"]:
    """Broadcasts the features to the tensor's `shape`, and makes each one row of a matrix.

    Parameters go on the last axis, along which the processor vectorises.
    """
    blocks = [_with_feature_axis(feature, len(shape)) for feature in features]
    blocks = [jnp.broadcast_to(block, (len(block), *shape)) for block in blocks]
    return jnp.concatenate([block.reshape(len(block), -1) for block in blocks])


def _fold_into_first_layer(
    mlp: eqx.nn.MLP, scales: Float[Array, " features"], context: Float[Array, " context"]
) -> list[tuple[Array, Array]]:
    """The MLP's weights and biases, with the features' scales and the context in the first layer's.

    Both are the same for every parameter. Scaling the weight's columns, and adding the context's
    share to the bias, does once for the tensor what would otherwise be done for each parameter.
    """
    if len(scales) + len(context) != mlp.layers[0].weight.shape[1]:
        raise ValueError(
            f"`mlp` takes {mlp.layers[0].weight.shape[1]} inputs, but there are {len(scales)} "
            f"features and {len(context)} of context."
        )
    layers = []
    for layer in mlp.layers:
        bias = jnp.zeros(len(layer.weight)) if layer.bias is None else layer.bias
        layers.append((layer.weight.astype(jnp.float32), bias.astype(jnp.float32)))
    weight, bias = layers[0]
    num_features = len(scales)
    scaled_weight = weight[:, :num_features] * scales[None]
    bias_with_context = bias + weight[:, num_features:] @ context
    layers[0] = scaled_weight, bias_with_context
    return layers


def _fill_by_tiles(
    function: Callable[[Sequence[Array]], PyTree], inputs: Sequence[Array], tile_size: int
) -> PyTree:
    """Computes an elementwise `function(inputs)` a tile at a time.

    The first of `inputs` has the tensor's shape. The others broadcast to it. They, and the arrays
    of the result, may have an extra first axis. Each tile is rematerialised, so that
    backpropagation does not keep its hidden layers.
    """
    shape = inputs[0].shape
    tiling = _OverlappingTiles(shape, tile_size)
    rematerialised = jax.checkpoint(function)  # pyright: ignore[reportPrivateImportUsage]

    def compute(index: Array) -> PyTree:
        return rematerialised(tiling.pieces(inputs, index))

    def write(index: Array, results: PyTree) -> PyTree:
        def put(result: Array, piece: Array) -> Array:
            axis = tiling.axis + result.ndim - len(shape)
            return lax.dynamic_update_slice_in_dim(result, piece, tiling.start(index), axis)

        return jax.tree.map(put, results, compute(index))

    def zeros_for(piece: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros(piece.shape[: -len(shape)] + shape, piece.dtype)

    zeros = jax.tree.map(zeros_for, jax.eval_shape(compute, jnp.zeros((), jnp.int32)))
    return lax.fori_loop(0, tiling.count, write, zeros)


def _means_by_tiles(
    function: Callable[[Sequence[Array]], Sequence[Array]], inputs: Sequence[Array], tile_size: int
) -> Float[Array, " rows"]:
    """The mean over the tensor of each feature that an elementwise `function(inputs)` returns.

    `inputs` are as for `_fill_by_tiles`. Each of the function's results has a first axis of
    features, and their means are joined into one vector. Where two tiles overlap, only the first
    counts.
    """

    def joined_means(blocks: Sequence[Array]) -> Array:
        return jnp.concatenate([jnp.mean(x.reshape(len(x), -1), axis=1) for x in blocks])

    if inputs[0].size <= tile_size:
        return joined_means(function(inputs))
    tiling = _OverlappingTiles(inputs[0].shape, tile_size)

    def tile_means(index: Array) -> Array:
        is_new = tiling.is_new_slice(index)[None]
        blocks = function(tiling.pieces(inputs, index))
        return joined_means([jnp.where(is_new, block, 0) for block in blocks])

    rematerialised = jax.checkpoint(tile_means)  # pyright: ignore[reportPrivateImportUsage]
    means = lax.map(rematerialised, jnp.arange(tiling.count, dtype=jnp.int32))
    return jnp.sum(means, axis=0) * (tiling.thickness / tiling.length)


class _OverlappingTiles:
    """Cuts a tensor along one axis into tiles of about `tile_size` elements.

    A compiled loop needs every tile to have the same thickness. So the last tile is not cut short,
    but moved back to overlap the one before it.
    """

    def __init__(self, shape: tuple[int, ...], tile_size: int):
        size = math.prod(shape)
        self._rank = len(shape)
        # Cut along the first axis whose slices fit in a tile, since its slices are the most
        # contiguous in memory. If none fits, the longest axis has the smallest slices.
        fitting = (axis for axis, length in enumerate(shape) if size // length <= tile_size)
        self.axis = next(fitting, shape.index(max(shape)))
        self.length = shape[self.axis]
        slice_size = size // self.length
        max_thickness = max(1, tile_size // slice_size)
        self.count = math.ceil(self.length / max_thickness)
        self.thickness = math.ceil(self.length / self.count)

    def start(self, index: Array) -> Array:
        return jnp.minimum(index * self.thickness, self.length - self.thickness)

    def pieces(self, inputs: Sequence[Array], index: Array) -> list[Array]:
        """Each input's part of tile `index`. One that broadcasts along the axis stays whole."""

        def cut(array: Array) -> Array:
            axis = self.axis + array.ndim - self._rank
            if axis < 0 or array.shape[axis] == 1:
                return array
            return lax.dynamic_slice_in_dim(array, self.start(index), self.thickness, axis)

        return [cut(array) for array in inputs]

    def is_new_slice(self, index: Array) -> Array:
        """Which of a tile's slices were in no earlier tile."""
        positions = self.start(index) + jnp.arange(self.thickness, dtype=index.dtype)
        shape = [-1 if axis == self.axis else 1 for axis in range(self._rank)]
        return (positions >= index * self.thickness).reshape(shape)
