"""Turns the preconditioned gradient into a step, and adapts the damping to how it turned out."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from lopt.optimizers.kfac import quadratic
from lopt.optimizers.kfac.model import Model
from lopt.optimizers.kfac.modes import Mode
from lopt.optimizers.kfac.quadratic import Scalar, Vector, dot, inner_products


class Step(NamedTuple):
    """δ = momentum · (the last δ) - rate · d. `curvature` is δᵀFδ, if that came for free."""

    delta: Vector
    rate: Scalar
    momentum: Scalar
    curvature: Scalar | None


def constrain(direction: Vector, gradient: Vector, rate: Scalar, limit: float | int) -> Vector:
    """Shortens d until the squared norm of rate · d, in the blocks' metric, is within `limit`."""
    scale = lax.rsqrt(jnp.maximum(rate**2 * dot(direction, gradient) / limit, 1))
    return [scale * d for d in direction]


def choose(
    model: Model,
    mode: Mode,
    gradient: Vector,
    direction: Vector,
    velocity: Vector,
    rate: Scalar | None,
    momentum: Scalar | None,
    damping: Scalar,
) -> Step:
    """Takes the step. A rate or momentum of `None` is set to minimise the quadratic model."""
    curvature = None
    if rate is None or momentum is None:
        span = [direction, velocity]
        products = quadratic.curvature_products(model, mode, span)
        x = quadratic.minimise(
            products + damping * inner_products(span),
            jnp.stack([dot(gradient, vector) for vector in span]),
            None if rate is None else -rate,
            momentum,
        )
        rate, momentum, curvature = -x[0], x[1], jnp.sum(jnp.outer(x, x) * products)
    delta = [momentum * v - rate * d for v, d in zip(velocity, direction, strict=True)]
    return Step(delta, rate, momentum, curvature)


def assess(
    model: Model,
    mode: Mode,
    gradient: Vector,
    step: Step,
    l2: float | int,
    loss_fn: Callable[[PyTree], Float[Array, ""]] | None,
) -> Scalar:
    """The change in the loss on this batch, over the change that the undamped model predicts."""

    def loss(leaves: Vector) -> Scalar:
        if loss_fn is not None:
            return loss_fn(model.with_leaves(leaves)).astype(model.dtype)
        wide = [leaf.astype(model.dtype) for leaf in leaves]
        return model.loss(leaves) + (l2 / 2 * dot(wide, wide) if l2 else 0)

    curvature = step.curvature
    if curvature is None:
        curvature = quadratic.curvature_products(model, mode, [step.delta])[0, 0]
    predicted = dot(gradient, step.delta) + (curvature + l2 * dot(step.delta, step.delta)) / 2
    moved = [p + delta.astype(p.dtype) for p, delta in zip(model.leaves, step.delta, strict=True)]
    return quadratic.reduction_ratio(model.shards.mean(loss(moved) - loss(model.leaves)), predicted)
