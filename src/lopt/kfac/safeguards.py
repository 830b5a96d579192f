"""Shortens or refuses a step that cannot be trusted. An ordinary step passes unchanged.

A step can be wrong in three ways.

- Its batch is an outlier. That batch's own loss may well fall, so only the last step can tell.
- The quadratic model that chose it is wrong at that distance, as it is where a softmax saturates
  and has a gradient but no curvature. The batch's loss tells.
- It fits a small batch at the expense of the rest of the data. The next batch tells.

No test keeps a state of its own. `Average.add` bounds what an outlier does to the curvature.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int

from lopt._internal.trees import replace_if
from lopt.kfac.curvature.traced_model import TracedModel
from lopt.kfac.step_size import ChosenStep, Scalar, Vector, dot

# A step that is over `_MAX_JUMP` times as long as the last is cut to `_REGROWTH` times, so a change
# that lasts is followed within a few steps. It is never cut to a change in loss below `_HARMLESS`.
_MAX_JUMP, _REGROWTH, _HARMLESS = 5, 2, 1e-3
# The loss must fall by this share of what was predicted. Each try divides the step by `_BACKTRACK`.
_LEAST_SHARE, _BACKTRACK, _NUM_TRIES = 0.25, 3, 8
# A step promises much if that is over `_LARGE_GAIN` of the loss, as any may in the `_EARLY_STEPS`.
_LARGE_GAIN, _EARLY_STEPS = 0.05, 10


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

    That is so if this step promises to remove much of its batch's `loss`, although the last step,
    which never saw this batch, did next to nothing for it. The ratio rho cannot tell: it compares a
    step with the batch that chose it, and is at its best when the batch is smallest.
    """
    if step.hindsight is None:
        return jnp.array(False)
    promises_much = (t >= _EARLY_STEPS) & (-predicted > _LARGE_GAIN * jnp.abs(loss))
    return promises_much & (step.hindsight > _LEAST_SHARE * predicted)


def _limit_jump(square: Scalar, last_square: Scalar, slope: Scalar) -> Scalar:
    """What to multiply a step by, given its squared length, the last one's, and ∇ᵀδ."""
    jumps = (last_square > 0) & (square > _MAX_JUMP**2 * last_square)
    # Where there is no jump, a zero among these would make the derivative NaN.
    square, last_square, slope = (jnp.where(jumps, x, 1) for x in (square, last_square, slope))
    scale = jnp.maximum(
        _REGROWTH * jnp.sqrt(last_square / square), _HARMLESS / (jnp.abs(slope) + 1e-15)
    )
    return jnp.where(jumps, jnp.minimum(scale, 1), 1)


def _backtrack(
    model: TracedModel, step: ChosenStep, slope: Scalar, scale: Scalar, l2: ArrayLike
) -> tuple[Scalar, Bool[Array, ""]]:
    """Shrinks `scale` until the loss bears the step out, and says whether it ever did.

    The user's gradient may have terms that the likelihoods lack. So the likelihoods' loss is asked
    only how far it departs from its own tangent, which is what the curvature claims to know.
    """
    assert step.slope is not None and step.curvature is not None
    own_slope, curvature = step.slope, step.curvature
    leaves, penalty = lax.stop_gradient(model.leaves), l2 * dot(step.delta, step.delta)
    current = model.likelihoods(model.leaves)
    before = lax.stop_gradient(model.shards.mean(model.loss(current)))
    rounding = 16 * max(jnp.finfo(leaf.dtype).eps.item() for leaf in leaves) * jnp.abs(before)

    def attempt(scale: Scalar) -> tuple[Scalar, Bool[Array, ""]]:
        moved = [p + (scale * x).astype(p.dtype) for p, x in zip(leaves, step.delta, strict=True)]
        after = lax.stop_gradient(model.shards.mean(model.loss(model.likelihoods(moved))))
        predicted = scale * slope + scale**2 * (curvature + penalty) / 2
        excess = after - before - scale * own_slope - scale**2 * curvature / 2
        excess -= (1 - _LEAST_SHARE) * jnp.abs(predicted) + rounding
        # Where the targets are placeholders that give no loss, nothing contradicts the step.
        holds = (excess <= 0) | ~jnp.isfinite(before)
        holds = replace_if(
            ~holds, lambda: excess <= model.shards.mean(model.rounding_of_products(current)), holds
        )
        return jnp.where(holds, scale, scale / _BACKTRACK), holds

    def retry(found: tuple[Scalar, Array], _: None) -> tuple[tuple[Scalar, Array], None]:
        return replace_if(~found[1], lambda: attempt(found[0]), found), None

    untried = jnp.zeros_like(scale, bool)
    return lax.scan(retry, (scale, untried), length=_NUM_TRIES)[0]
