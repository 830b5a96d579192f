"""Turns the preconditioned gradient into a step, and adapts the damping to how it turned out."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PyTree

from lopt.optimizers.kfac import quadratic
from lopt.optimizers.kfac.model import Likelihoods, Model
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
    mode: str,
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


def watch(
    model: Model,
    l2: float | int,
    loss_fn: Callable[[PyTree], Float[Array, ""]] | None,
    loss: ArrayLike | None,
) -> Callable[[Vector], Scalar]:
    """Returns the change in this batch's loss, as a function of the step.

    Call this outside any `cond`, where the compiler merges its forward pass with the gradient's.
    """

    def objective(likelihoods: Likelihoods, leaves: Vector) -> Scalar:
        wide = [leaf.astype(model.dtype) for leaf in leaves]
        return model.loss(likelihoods) + (l2 / 2 * dot(wide, wide) if l2 else 0)

    def change(delta: Vector) -> Scalar:
        moved = [p + x.astype(p.dtype) for p, x in zip(model.leaves, delta, strict=True)]
        if loss_fn is None:
            return objective(model.likelihoods(moved), moved) - objective(now, model.leaves)
        before = loss_fn(model.parameters.with_leaves(model.leaves)) if loss is None else loss
        after = loss_fn(model.parameters.with_leaves(moved))
        return jnp.asarray(after, model.dtype) - jnp.asarray(before, model.dtype)

    now = model.likelihoods(model.leaves) if loss_fn is None else ()
    return lambda delta: model.shards.mean(change(delta))


def predicted_change(
    model: Model, mode: str, gradient: Vector, step: Step, l2: float | int
) -> Scalar:
    """The change in this batch's loss according to the undamped quadratic model."""
    curvature = step.curvature
    if curvature is None:
        curvature = quadratic.curvature_products(model, mode, [step.delta])[0, 0]
    return dot(gradient, step.delta) + (curvature + l2 * dot(step.delta, step.delta)) / 2
