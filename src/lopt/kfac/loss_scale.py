"""Puts the user's gradient on the scale of the likelihood, whose curvature it is divided by.

A likelihood's loss is a sum within each example and a mean over the batch. But most people average
over the tokens or the outputs as well, and some sum over the batch. Such a gradient is a constant
times the likelihood's. K-FAC's rate, damping and bounds would all mean something else for it: with
128 tokens, its steps would be 128 times too short.

The constant is measured, by taking the likelihood's own gradient in the model's last few leaves.
The user's is rescaled only if it points the same way, and is as long as one of the usual forms of
the loss would make it. Any other gradient, such as one that was clipped, is taken as it is.

Measuring takes a forward pass. So it is done only on the steps that estimate the curvature, and
between those the loss is taken to keep its *form*, which is an index into `_usual_scales`.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from lopt.kfac.curvature.traced_model import TracedModel
from lopt.kfac.step_size import Vector, dot
from lopt.likelihoods import AbstractLikelihood, Categorical, MissingTargetsError, Normal

# Enough numbers that two gradients do not point the same way by chance.
_NUM_COMPARED = 32
# Label smoothing or rounding leaves the two gradients a little apart.
_LEAST_COSINE, _LARGEST_RATIO = 0.9, 1.25


def read_gradient(model: TracedModel, grads: PyTree) -> Vector:
    """The user's gradient, as a mean over the shards."""
    model.shards.check_bound()
    return model.shards.mean(model.parameters.flatten_gradient(grads, model.dtype))


def scale_of_form(model: TracedModel, form: Float[Array, ""]) -> Float[Array, ""]:
    """The user's loss over the likelihood's, on this batch."""
    usual = model.shards.mean(_usual_scales(model, model.likelihoods(model.leaves)))
    return jax.lax.stop_gradient(usual)[form.astype(jnp.int32)]


def recognise_form(model: TracedModel, gradient: Vector, last: Array) -> Float[Array, ""]:
    """The form of the loss that has this gradient, or the `last` if this batch cannot tell."""
    indices = model.last_leaves(_NUM_COMPARED)
    # With `batch_size`, the user has said what the scale is.
    if model.batch_size is not None or not indices:
        return jnp.zeros_like(last)

    def loss(chosen: list[Array]) -> Array:
        replaced = dict(zip(indices, chosen, strict=True))
        return model.loss(
            model.likelihoods([replaced.get(i, leaf) for i, leaf in enumerate(model.leaves)])
        )

    leaves = model.shards.localise([model.leaves[index] for index in indices])
    try:
        own = [x.astype(model.dtype) for x in jax.grad(loss)(leaves)]
    except MissingTargetsError:
        return jnp.zeros_like(last)
    weights = [leaf.astype(model.dtype) for leaf in leaves]
    usual = _usual_scales(model, model.likelihoods(model.leaves))
    own, weights, usual = model.shards.mean((own, weights, usual))
    form = _recognise([gradient[index] for index in indices], own, weights, usual)
    return jnp.where(jnp.isnan(form), last, form)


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
    """The index of the scale that takes `own` to `given`; or else 0; or NaN if either is zero."""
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
    form = jnp.where(is_usual, jnp.argmin(distances), 0).astype(ratio.dtype)
    return jnp.where(jnp.isfinite(cosine), form, jnp.nan)
