"""Shortens or refuses a step that cannot be trusted. An ordinary step passes unchanged.

A step can be wrong in three ways.

- Its batch is an outlier. That batch's own loss may well fall, so the step's length is compared
  with that of the last step instead.
- The quadratic model that chose it is wrong at that distance, as it is where a softmax saturates
  and has a gradient but no curvature. This shows in the batch's loss after the step.
- It fits a small batch at the expense of the rest of the data. This shows on the next batch.

No test keeps a state of its own. `Average.add` bounds what an outlier does to the curvature.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int

from lopt._internal.trees import replace_if
from lopt.kfac.curvature.traced_model import TracedModel
from lopt.kfac.step_size import ChosenStep, Scalar, Vector, dot

# A step that is over `_MAX_JUMP` times as long as the last is cut to `_REGROWTH` times as long, so
# a change that lasts is followed within a few steps.
_MAX_JUMP = 5
_REGROWTH = 2
# That cut never leaves a step whose first-order change in the loss is smaller than this.
_HARMLESS_CHANGE = 1e-3
# The loss must fall by this share of what was predicted.
_LEAST_SHARE = 0.25
# Each try of the line search divides the step by `_BACKTRACK`.
_BACKTRACK = 3
_NUM_TRIES = 8
# A predicted decrease is large if it is over this share of the loss.
_LARGE_DECREASE = 0.05
# A large decrease is normal in this many steps at the start of a run.
_EARLY_STEPS = 10


def guard(
    model: TracedModel,
    step: ChosenStep,
    gradient: Vector,
    last: Vector,
    is_first: Bool[Array, ""],
    l2: ArrayLike,
) -> tuple[ChosenStep, Bool[Array, ""]]:
    """The step, shortened if need be, and whether it may be taken.

    `last` is the last step. The first step has none, so `last` is then the last gradient of the
    burn-in, and it is the gradients that are compared.
    """
    slope = dot(gradient, step.delta)
    square = jnp.where(is_first, dot(gradient, gradient), dot(step.delta, step.delta))
    scale = _limit_jump(square, dot(last, last), slope)
    trusted = jnp.array(True)
    if step.slope is not None:
        scale, trusted = _backtrack(
            model, lax.stop_gradient(step), lax.stop_gradient(slope), scale, l2
        )
    delta = [scale * x for x in step.delta]
    return ChosenStep(delta, scale * step.rate, scale * step.momentum, None, None, None), trusted


def overfits(
    step: ChosenStep, predicted: Scalar, loss: Scalar, t: Int[Array, ""]
) -> Bool[Array, ""]:
    """Whether the steps fit their own batches and no others, so that the damping must rise.

    That is so if this step is predicted to remove much of its batch's `loss`, although the last
    step, which never saw this batch, did next to nothing for it. The ratio rho cannot show this. It
    judges a step on the batch that chose it, so it looks best when the batch is smallest.
    """
    if step.last_step_change is None:
        return jnp.array(False)
    predicts_much = (t >= _EARLY_STEPS) & (-predicted > _LARGE_DECREASE * jnp.abs(loss))
    return predicts_much & (step.last_step_change > _LEAST_SHARE * predicted)


def _limit_jump(square: Scalar, last_square: Scalar, slope: Scalar) -> Scalar:
    """What to multiply a step by, given its squared length, the last one's, and ∇ᵀδ."""
    jumps = (last_square > 0) & (square > _MAX_JUMP**2 * last_square)
    # Where there is no jump, a zero among these would make the derivative NaN.
    square, last_square, slope = (jnp.where(jumps, x, 1) for x in (square, last_square, slope))
    scale = jnp.maximum(
        _REGROWTH * jnp.sqrt(last_square / square), _HARMLESS_CHANGE / (jnp.abs(slope) + 1e-15)
    )
    return jnp.where(jumps, jnp.minimum(scale, 1), 1)


def _backtrack(
    model: TracedModel, step: ChosenStep, slope: Scalar, scale: Scalar, l2: ArrayLike
) -> tuple[Scalar, Bool[Array, ""]]:
    """A backtracking line search: shrinks `scale` until the loss falls about as much as predicted.

    It returns the scale, and whether any try was accepted. `slope` is ∇ᵀδ for the user's gradient,
    which may have terms that the likelihoods lack. So the test is only of how far the likelihoods'
    loss departs from its own tangent, which is the part that the curvature predicts.
    """
    assert step.slope is not None and step.curvature is not None
    likelihood_slope, curvature = step.slope, step.curvature
    leaves = lax.stop_gradient(model.leaves)
    penalty = l2 * dot(step.delta, step.delta)
    current = model.likelihoods(model.leaves)
    before = lax.stop_gradient(model.shards.mean(model.loss(current)))
    rounding = 16 * max(jnp.finfo(leaf.dtype).eps.item() for leaf in leaves) * jnp.abs(before)

    def attempt(scale: Scalar) -> tuple[Scalar, Bool[Array, ""]]:
        moved = [p + (scale * x).astype(p.dtype) for p, x in zip(leaves, step.delta, strict=True)]
        after = lax.stop_gradient(model.shards.mean(model.loss(model.likelihoods(moved))))
        predicted = scale * slope + scale**2 * (curvature + penalty) / 2
        excess = after - before - scale * likelihood_slope - scale**2 * curvature / 2
        excess -= (1 - _LEAST_SHARE) * jnp.abs(predicted) + rounding
        # Where the targets are placeholders that give no loss, nothing contradicts the step.
        accepted = (excess <= 0) | ~jnp.isfinite(before)

        def is_within_rounding() -> Array:
            return excess <= model.shards.mean(model.rounding_of_products(current))

        accepted = replace_if(~accepted, is_within_rounding, accepted)
        return jnp.where(accepted, scale, scale / _BACKTRACK), accepted

    def retry(carry: tuple[Scalar, Array], _: None) -> tuple[tuple[Scalar, Array], None]:
        scale, accepted = carry
        return replace_if(~accepted, lambda: attempt(scale), carry), None

    accepted = jnp.zeros_like(scale, bool)
    (scale, accepted), _ = lax.scan(retry, (scale, accepted), length=_NUM_TRIES)
    return scale, accepted
