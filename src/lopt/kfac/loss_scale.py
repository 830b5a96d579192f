"""Puts the user's gradient on the scale of the likelihood, whose curvature it is divided by.

A likelihood's loss is a sum within each example and a mean over the batch. But most people average
over the tokens or the outputs as well, and some sum over the batch. Such a gradient is a constant
times the likelihood's. K-FAC's rate, damping and bounds would all mean something else for it: with
128 tokens, its steps would be 128 times too short.

The constant is measured, by taking the likelihood's own gradient in the model's last few leaves.
The user's is rescaled only if it points the same way, and is as long as one of the usual forms of
the loss would make it. Any other gradient, such as one that was clipped, is taken as it is.

Measuring takes a forward pass. So it is done only on the steps that estimate the curvature, and
between those the loss is taken to keep its *form*: a sum, say, or a mean over the tokens. A form is
an index into `_usual_scales`, held as a float because the state keeps it in `KFACStats.rho`.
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
_LEAST_COSINE = 0.9
_LARGEST_RATIO = 1.25


def read_gradient(model: TracedModel, grads: PyTree) -> Vector:
    """The user's gradient, as a mean over the shards."""
    model.shards.check_bound()
    return model.shards.mean(model.parameters.flatten_gradient(grads, model.dtype))


def scale_of_loss_form(model: TracedModel, form: Float[Array, ""]) -> Float[Array, ""]:
    """The ratio of a loss of this form to the likelihood's loss, on this batch."""
    usual = model.shards.mean(_usual_scales(model, model.likelihoods(model.leaves)))
    return jax.lax.stop_gradient(usual)[form.astype(jnp.int32)]


def detect_loss_form(model: TracedModel, gradient: Vector, last: Array) -> Float[Array, ""]:
    """The form of the loss that has this gradient, or `last` if this batch does not show it."""
    indices = model.last_leaves(_NUM_COMPARED)
    # With `batch_size`, the user has said what the scale is.
    if model.batch_size is not None or not indices:
        return jnp.zeros_like(last)

    def loss(chosen: list[Array]) -> Array:
        replaced = dict(zip(indices, chosen, strict=True))
        all_leaves = [replaced.get(i, leaf) for i, leaf in enumerate(model.leaves)]
        return model.loss(model.likelihoods(all_leaves))

    leaves = model.shards.localise([model.leaves[index] for index in indices])
    try:
        reference = [x.astype(model.dtype) for x in jax.grad(loss)(leaves)]
    except MissingTargetsError:
        return jnp.zeros_like(last)
    weights = [leaf.astype(model.dtype) for leaf in leaves]
    usual = _usual_scales(model, model.likelihoods(model.leaves))
    reference, weights, usual = model.shards.mean((reference, weights, usual))
    form = _match_scale([gradient[index] for index in indices], reference, weights, usual)
    return jnp.where(jnp.isnan(form), last, form)


def _usual_scales(
    model: TracedModel, likelihoods: tuple[AbstractLikelihood, ...]
) -> Float[Array, " forms"]:
    """What the likelihood's loss is multiplied by in each usual form. Its own form is first."""
    first = likelihoods[0]
    weights = jax.tree.leaves(first.weights_of_outputs())[0].astype(model.dtype)
    if isinstance(first, Categorical):
        weights = weights[..., 0]  # One term covers all the classes.
    size = len(weights)
    # The likelihood's own; the sum; the mean over all terms; and the mean without the padding.
    forms = [1, size, size / weights.size, size / jnp.maximum(jnp.sum(weights), 1e-30)]
    scales = jnp.stack([jnp.asarray(form, model.dtype) for form in forms])
    if isinstance(first, Normal):
        # A squared error, or half of one, in place of the negative log-likelihood.
        variance = jnp.mean(first.variance).astype(model.dtype)
        scales = jnp.concatenate([scales, 2 * variance * scales, variance * scales])
    return scales


def _match_scale(
    given: Vector, reference: Vector, weights: Vector, scales: Array
) -> Float[Array, ""]:
    """The index of the scale by which the user's gradient, `given`, differs from `reference`.

    `reference` is the likelihood's gradient. The result is 0 if no scale fits, and NaN if either
    gradient is zero. A component along the parameters, `weights`, is ignored as weight decay.
    """
    given, reference, weights, scales = jax.lax.stop_gradient((given, reference, weights, scales))

    def without_weight_decay(gradient: Vector) -> Vector:
        along = dot(gradient, weights) / jnp.maximum(dot(weights, weights), 1e-30)
        return [x - along * weight for x, weight in zip(gradient, weights, strict=True)]

    # With only a few parameters, removing a direction would leave too little to compare.
    if sum(x.size for x in weights) > 4:
        given, reference = without_weight_decay(given), without_weight_decay(reference)
    ratio = dot(given, reference) / dot(reference, reference)
    cosine = ratio * jnp.sqrt(dot(reference, reference) / dot(given, given))
    distances = jnp.abs(jnp.log(scales / ratio))
    is_usual = (cosine > _LEAST_COSINE) & (jnp.min(distances) < jnp.log(_LARGEST_RATIO))
    form = jnp.where(is_usual, jnp.argmin(distances), 0).astype(ratio.dtype)
    return jnp.where(jnp.isfinite(cosine), form, jnp.nan)
