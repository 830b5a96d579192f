"""Runs a small MLP on every parameter of a tensor, which is most of what an update costs."""

import math
from collections.abc import Callable, Sequence

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from lopt import backend
from lopt.features import tiles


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
        mean_squares = tiles.means(squares, inputs, 4 * tile)
    else:
        mean_squares = jnp.mean(jnp.square(rows(inputs)), axis=1)
    layers = _fold(mlp, lax.rsqrt(1e-5 + mean_squares), context)

    def apply(pieces: Sequence[Array]) -> Array:
        x = rows(pieces)
        for weight, bias in layers[:-1]:
            x = mlp.activation(weight @ x + bias[:, None])
        weight, bias = layers[-1]
        return head(mlp.final_activation(weight @ x + bias[:, None])).reshape(pieces[0].shape)

    return tiles.fill(apply, inputs, tile) if tiled else apply(inputs)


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
