"""Puts the user's gradient on the scale of the likelihood, whose curvature it is divided by.

A likelihood's loss is a sum within each example and a mean over the batch. But most people average
over the tokens or the outputs as well, and some sum over the batch. Such a gradient is a constant
times the likelihood's. K-FAC's rate, damping and bounds would all mean something else for it: with
128 tokens, its steps would be 128 times too short.

The constant is measured, by taking the likelihood's own gradient in the model's last few leaves.
The user's is rescaled only if it points the same way, and is as long as one of the usual forms of
the loss would make it. Any other gradient, such as one that was clipped, is taken as it is.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from lopt.curvature.likelihoods import AbstractLikelihood, Categorical, MissingTargetsError, Normal
from lopt.curvature.traced_model import TracedModel
from lopt.optimizers.kfac.step_size import Vector, dot

# Enough numbers that two gradients do not point the same way by chance.
_NUM_COMPARED = 32
# Label smoothing or rounding leaves the two gradients a little apart.
_LEAST_COSINE, _LARGEST_RATIO = 0.9, 1.25


def read_gradient(model: TracedModel, grads: PyTree) -> tuple[Vector, Array | float]:
    """The gradient on the likelihood's scale, and the user's loss over the likelihood's."""
    model.shards.check_bound()
    gradient = model.shards.mean(model.parameters.flatten_gradient(grads, model.dtype))
    likelihoods, indices = model.likelihoods(model.leaves), model.last_leaves(_NUM_COMPARED)
    # With `batch_size`, the user has said what the scale is.
    if model.batch_size is not None or not indices:
        return gradient, 1.0

    def loss(chosen: list[Array]) -> Array:
        replaced = dict(zip(indices, chosen, strict=True))
        return model.loss(
            model.likelihoods([replaced.get(i, leaf) for i, leaf in enumerate(model.leaves)])
        )

    leaves = model.shards.localise([model.leaves[index] for index in indices])
    try:
        own = [x.astype(model.dtype) for x in jax.grad(loss)(leaves)]
    except MissingTargetsError:
        return gradient, 1.0
    weights = [leaf.astype(model.dtype) for leaf in leaves]
    own, weights, usual = model.shards.mean((own, weights, _usual_scales(model, likelihoods)))
    scale = _recognise([gradient[index] for index in indices], own, weights, usual)
    return [x / scale for x in gradient], scale


def _usual_scales(
    model: TracedModel, likelihoods: tuple[AbstractLikelihood, ...]
) -> Float[Array, " forms"]:
    """What the likelihood's loss is multiplied by in each usual form. Its own form is first."""
    first = likelihoods[0]
    weights = jax.tree.leaves(first.weights_of_outputs())[0].astype(model.dtype)
    weights = weights[..., 0] if isinstance(first, Categorical) else weights
    size = len(weights)
    # The sum; the mean over all terms; and the mean over those that are not padding.
    forms = [1, size, size / weights.size, size / jnp.maximum(jnp.sum(weights), 1e-30)]
    scales = jnp.stack([jnp.asarray(form, model.dtype) for form in forms])
    if isinstance(first, Normal):
        # A squared error, or half of one, in place of the negative log-likelihood.
        variance = jnp.mean(first.variance).astype(model.dtype)
        scales = jnp.concatenate([scales, 2 * variance * scales, variance * scales])
    return scales


def _recognise(given: Vector, own: Vector, weights: Vector, scales: Array) -> Float[Array, ""]:
    """The one of `scales` that takes `own` to `given`, or else 1. It has no derivative."""
    given, own, weights, scales = jax.lax.stop_gradient((given, own, weights, scales))

    def without_weight_decay(gradient: Vector) -> Vector:
        along = dot(gradient, weights) / jnp.maximum(dot(weights, weights), 1e-30)
        return [x - along * weight for x, weight in zip(gradient, weights, strict=True)]

    # A model of a few numbers has no direction to spare.
    if sum(x.size for x in weights) > 4:
        given, own = without_weight_decay(given), without_weight_decay(own)
    ratio = dot(given, own) / dot(own, own)
    cosine = ratio * jnp.sqrt(dot(own, own) / dot(given, given))
    distances = jnp.abs(jnp.log(scales / ratio))
    is_usual = (cosine > _LEAST_COSINE) & (jnp.min(distances) < jnp.log(_LARGEST_RATIO))
    return jnp.where(is_usual, scales[jnp.argmin(distances)], 1)
