"""Turns the preconditioned gradient into a step, and adapts the damping to how it turned out.

The quadratic model of the loss on one batch, which sets the rate, momentum and damping.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from lopt.curvature.blocks import PRECISION
from lopt.curvature.estimation import output_curvature_root
from lopt.curvature.traced_model import Likelihoods, TracedModel

Scalar = Float[Array, ""]
Vector = list[Array]

DAMPING_PERIOD = 5
_DAMPING_DECAY = 0.9**DAMPING_PERIOD


def dot(a: Vector, b: Vector) -> Scalar:
    return jnp.stack([jnp.vdot(x, y, precision=PRECISION) for x, y in zip(a, b, strict=True)]).sum()


def inner_products(vectors: Sequence[Vector]) -> Float[Array, "n n"]:
    indices = range(len(vectors))
    lower = {(i, j): dot(vectors[i], vectors[j]) for i in indices for j in range(i + 1)}
    return jnp.array([[lower[max(i, j), min(i, j)] for j in indices] for i in indices])


def curvature_products(
    model: TracedModel, mode: str, vectors: Sequence[Vector]
) -> Float[Array, "n n"]:
    """uᵀFv for each pair of `vectors`, with the batch's exact F, from one JVP for each vector."""
    outputs, likelihoods, jacobian = model.linearize()

    def whiten(vector: Vector) -> Vector:
        tangents = jacobian([x.astype(p.dtype) for x, p in zip(vector, model.leaves, strict=True)])
        parts = []
        for likelihood, z, tangent in zip(likelihoods, outputs, tangents, strict=True):
            rooted = jax.vjp(output_curvature_root(mode, likelihood), z)[1](tangent)
            parts += [
                x.astype(model.dtype) / model.size_of(z) ** 0.5 for x in jax.tree.leaves(rooted)
            ]
        return parts

    return model.shards.mean(inner_products([whiten(vector) for vector in vectors]))


def minimise_quadratic(
    matrix: Float[Array, "2 2"],
    slope: Float[Array, "2"],
    first: Scalar | None,
    second: Scalar | None,
) -> Float[Array, "2"]:
    """Minimises slopeᵀx + ½ xᵀ matrix x over the components of x that are given as `None`.

    The second is zero if its direction is zero or adds nothing to the first.
    """
    (m00, m01), (_, m11) = matrix
    if second is None and first is not None:
        second = _divide(-slope[1] - m01 * first, m11, m11 > 0)
    elif second is None:
        overlap = _divide(m01, m00, m00 > 0)
        remainder = m11 - overlap * m01
        independent = remainder > 100 * jnp.finfo(matrix.dtype).eps * m11
        second = _divide(overlap * slope[0] - slope[1], remainder, independent)
    if first is None:
        first = _divide(-slope[0] - m01 * second, m00, m00 > 0)
    return jnp.stack([first, second])


def reduction_ratio(actual: Scalar, predicted: Scalar) -> Scalar:
    """The ratio rho. Where it is not a finite number it is 0, which raises the damping."""
    ratio = jax.lax.stop_gradient(actual / predicted)
    return jnp.where(jnp.isfinite(ratio), ratio, 0)


def adapted_damping(damping: Scalar, rho: Scalar) -> Scalar:
    """The Levenberg-Marquardt rule: trust the model more where it has been right."""
    raised = jnp.where(rho < 0.25, damping / _DAMPING_DECAY, damping)
    return jnp.where(rho > 0.75, damping * _DAMPING_DECAY, raised)


def _divide(numerator: Scalar, denominator: Scalar, defined: Bool[Array, ""]) -> Scalar:
    """Zero where not `defined`, with a finite derivative there too."""
    return jnp.where(defined, numerator / jnp.where(defined, denominator, 1), 0)


class Step(NamedTuple):
    """δ = momentum · (the last δ) - rate · d. `curvature` is δᵀFδ, if that came for free."""

    delta: Vector
    rate: Scalar
    momentum: Scalar
    curvature: Scalar | None


def constrain_norm(direction: Vector, gradient: Vector, rate: Scalar, limit: float | int) -> Vector:
    """Shortens d until the squared norm of rate · d, in the blocks' metric, is within `limit`."""
    scale = lax.rsqrt(jnp.maximum(rate**2 * dot(direction, gradient) / limit, 1))
    return [scale * d for d in direction]


def choose_step(
    model: TracedModel,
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
        products = curvature_products(model, mode, span)
        x = minimise_quadratic(
            products + damping * inner_products(span),
            jnp.stack([dot(gradient, vector) for vector in span]),
            None if rate is None else -rate,
            momentum,
        )
        rate, momentum, curvature = -x[0], x[1], jnp.sum(jnp.outer(x, x) * products)
    delta = [momentum * v - rate * d for v, d in zip(velocity, direction, strict=True)]
    return Step(delta, rate, momentum, curvature)


def watch_step(
    model: TracedModel,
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
    model: TracedModel, mode: str, gradient: Vector, step: Step, l2: float | int
) -> Scalar:
    """The change in this batch's loss according to the undamped quadratic model."""
    curvature = step.curvature
    if curvature is None:
        curvature = curvature_products(model, mode, [step.delta])[0, 0]
    return dot(gradient, step.delta) + (curvature + l2 * dot(step.delta, step.delta)) / 2
