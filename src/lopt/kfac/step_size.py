"""Turns the preconditioned gradient into a step, and adapts the damping to how the step went.

Both rest on a quadratic model of one batch's loss (Martens and Grosse 2015). With ∇ the gradient
and F the curvature, it says that a step δ changes the loss by ∇ᵀδ + ½ δᵀFδ. Here F is the batch's
exact curvature, not the blocks' approximation: only a few products uᵀFv are needed, and they cost
one JVP for each vector.

`choose_step` minimises the damped model to set an adaptive rate or momentum. For an adaptive
damping, `loss_before_and_after` measures the change in the loss, `reduction_ratio` compares it with
the `predicted_change`, and `adapted_damping` moves the damping accordingly.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from lopt._internal.trees import replace_if
from lopt.kfac.curvature.blocks import PRECISION
from lopt.kfac.curvature.estimation import output_curvature_root
from lopt.kfac.curvature.traced_model import Likelihoods, TracedModel
from lopt.likelihoods import MissingTargetsError

Scalar = Float[Array, ""]
Vector = list[Array]  # one array for each trained leaf

DAMPING_PERIOD = 5  # the steps between two adjustments of an adaptive damping
_DAMPING_DECAY = 0.9**DAMPING_PERIOD
# To copy a leaf of up to this size costs less than to launch a kernel for it.
_SMALL_LEAF = 2**12


class ChosenStep(NamedTuple):
    """The update δ = momentum · (the last δ) - rate · d, and the rate and momentum that made it.

    The other fields are `None` unless the quadratic model chose the rate or the momentum.

    - `curvature`: δᵀFδ.
    - `slope`: The derivative along δ of the likelihoods' loss, if they have targets. It differs
        from ∇ᵀδ if the user's loss has more terms.
    - `last_step_change`: How much the last update changed this batch's loss, according to the
        quadratic model.
    """

    delta: Vector
    rate: Scalar
    momentum: Scalar
    curvature: Scalar | None
    slope: Scalar | None
    last_step_change: Scalar | None


def choose_step(
    model: TracedModel,
    mode: str,
    gradient: Vector,
    direction: Vector,
    velocity: Vector,
    rate: Scalar | None,
    momentum: Scalar | None,
    damping: Scalar,
) -> ChosenStep:
    """Combines the `direction` d with the last update, `velocity`, into the next update.

    A rate or momentum of `None` is set to minimise the quadratic model, with `damping` added to its
    curvature. That `damping` must include the coefficient of any L2 term.
    """
    curvature = slope = last_step_change = None
    if rate is None or momentum is None:
        basis = [direction, velocity]
        products, loss_slopes = _quadratic_model(model, mode, basis)
        gradient_slopes = jnp.stack([dot(gradient, vector) for vector in basis])
        last_step_change = gradient_slopes[1] - products[1, 1] / 2
        coefficients = minimise_quadratic(
            products + damping * _inner_products(basis),
            gradient_slopes,
            None if rate is None else -rate,
            momentum,
        )
        rate = -coefficients[0]
        momentum = coefficients[1]
        curvature = jnp.sum(jnp.outer(coefficients, coefficients) * products)
        if loss_slopes is not None:
            slope = jnp.sum(coefficients * loss_slopes)
    delta = [momentum * v - rate * d for v, d in zip(velocity, direction, strict=True)]
    return ChosenStep(delta, rate, momentum, curvature, slope, last_step_change)


def constrain_norm(direction: Vector, gradient: Vector, rate: Scalar, limit: ArrayLike) -> Vector:
    """Shortens d, if need be, so that rate² ⟨d, gradient⟩ is at most `limit`.

    That product is the squared norm of rate · d, in the metric of the damped blocks.
    """
    square = rate**2 * dot(direction, gradient)
    scale = lax.rsqrt(jnp.maximum(square / jnp.asarray(limit, square.dtype), 1))
    return [scale * d for d in direction]


def loss_before_and_after(
    model: TracedModel,
    l2: ArrayLike,
    loss_fn: Callable[[PyTree], Float[Array, ""]] | None,
    loss: ArrayLike | None,
    scale: ArrayLike,
) -> Callable[[Vector], tuple[Scalar, Scalar]]:
    """Returns a function that takes an update δ, and gives this batch's loss before and after.

    The loss is `loss_fn` if that is given, and then `loss` may give its present value. Both are
    divided by `scale`. Otherwise it is the likelihoods' loss plus the L2 term.

    Call this outside any `cond`, so that the compiler can merge its forward pass with the
    gradient's. The function that it returns may be called inside one.
    """

    def objective(likelihoods: Likelihoods, leaves: Vector) -> Scalar:
        wide = [leaf.astype(model.dtype) for leaf in leaves]
        return model.loss(likelihoods) + l2 / 2 * dot(wide, wide)

    def losses(delta: Vector) -> tuple[Scalar, Scalar]:
        moved = [p + x.astype(p.dtype) for p, x in zip(model.leaves, delta, strict=True)]
        if loss_fn is None:
            return objective(current, model.leaves), objective(model.likelihoods(moved), moved)
        before = loss_fn(model.parameters.with_leaves(model.leaves)) if loss is None else loss
        after = loss_fn(model.parameters.with_leaves(moved))
        return jnp.asarray(before, model.dtype) / scale, jnp.asarray(after, model.dtype) / scale

    current = model.likelihoods(model.leaves) if loss_fn is None else ()
    return lambda delta: model.shards.mean(losses(delta))


def predicted_change(
    model: TracedModel, mode: str, gradient: Vector, step: ChosenStep, l2: ArrayLike
) -> Scalar:
    """The change in this batch's loss according to the quadratic model, with L2 but no damping."""
    curvature = step.curvature
    if curvature is None:
        products, _ = _quadratic_model(model, mode, [step.delta])
        curvature = products[0, 0]
    return dot(gradient, step.delta) + (curvature + l2 * dot(step.delta, step.delta)) / 2


def reduction_ratio(actual: Scalar, predicted: Scalar) -> Scalar:
    """The ratio rho of the actual to the predicted change in the loss.

    If it is not a finite number it is taken as 0, which raises the damping.
    """
    ratio = lax.stop_gradient(actual / predicted)
    return jnp.where(jnp.isfinite(ratio), ratio, 0)


def allow_for_rounding(model: TracedModel, rho: Scalar, predicted: Scalar) -> Scalar:
    """Keeps an accelerator's rounding of matrix products from raising the damping.

    A `rho` below 1/4 would raise it. If the loss misses that mark by less than its rounding error,
    the result is 1/2, which leaves the damping as it is. Otherwise the result is `rho`.
    """

    def check_rounding() -> Scalar:
        rounding = model.shards.mean(model.rounding_of_products(model.likelihoods(model.leaves)))
        return jnp.where((0.25 - rho) * jnp.abs(predicted) < rounding, 0.5, rho)

    return replace_if(rho < 0.25, check_rounding, rho)


def adapted_damping(damping: Scalar, rho: Scalar, low: float | int, high: float | int) -> Scalar:
    """The Levenberg-Marquardt rule: less damping where the quadratic model has been right.

    The damping falls if rho is over 3/4, rises if it is under 1/4, and stays from `low` to `high`.
    """
    raised = jnp.where(rho < 0.25, damping / _DAMPING_DECAY, damping)
    return jnp.clip(jnp.where(rho > 0.75, damping * _DAMPING_DECAY, raised), low, high)


def minimise_quadratic(
    matrix: Float[Array, "2 2"],
    slope: Float[Array, "2"],
    first: Scalar | None,
    second: Scalar | None,
) -> Float[Array, "2"]:
    """Minimises slopeᵀx + ½ xᵀ matrix x over the components of x that are given as `None`.

    x is `(first, second)`. A free second component is zero if its direction is zero, as the last
    update is at step 0, or if both are free and its direction adds nothing to that of the first.
    """
    (m00, m01), (_, m11) = matrix
    if second is None and first is not None:
        second = _divide_or_zero(-slope[1] - m01 * first, m11, m11 > 0)
    elif second is None:
        overlap = _divide_or_zero(m01, m00, m00 > 0)
        remainder = m11 - overlap * m01
        independent = remainder > 100 * jnp.finfo(matrix.dtype).eps * m11
        second = _divide_or_zero(overlap * slope[0] - slope[1], remainder, independent)
    if first is None:
        first = _divide_or_zero(-slope[0] - m01 * second, m00, m00 > 0)
    return jnp.stack([first, second])


def _quadratic_model(
    model: TracedModel, mode: str, vectors: Sequence[Vector]
) -> tuple[Float[Array, "n n"], Float[Array, " n"] | None]:
    """uᵀFv for each pair of `vectors`, with the batch's exact F, from one JVP for each vector.

    It also gives the slope of the likelihoods' loss along each, or `None` if they have no targets.
    """
    outputs, likelihoods, jacobian = model.linearize()
    tangents = [
        jacobian([x.astype(p.dtype) for x, p in zip(vector, model.leaves, strict=True)])
        for vector in vectors
    ]

    def whiten(tangents: list[PyTree]) -> Vector:
        """Sᵀ J v / √B, where S Sᵀ is the curvature in the outputs. Two of these give uᵀFv."""
        parts = []
        for likelihood, z, tangent in zip(likelihoods, outputs, tangents, strict=True):
            _, root_transpose = jax.vjp(output_curvature_root(mode, likelihood), z)
            whitened = root_transpose(tangent)
            root_size = model.batch_size_of(z) ** 0.5
            parts += [x.astype(model.dtype) / root_size for x in jax.tree.leaves(whitened)]
        return parts

    slopes = None
    with contextlib.suppress(MissingTargetsError):
        gradient = jax.tree.leaves(jax.grad(lambda z: model.loss(likelihoods, z))(outputs))
        slopes = jnp.stack(
            [dot(gradient, jax.tree.leaves(x)).astype(model.dtype) for x in tangents]
        )
    products = _inner_products([whiten(tangent) for tangent in tangents])
    return model.shards.mean((products, slopes))


def _inner_products(vectors: Sequence[Vector]) -> Float[Array, "n n"]:
    """The matrix of all the vectors' inner products, with each pair computed once."""
    indices = range(len(vectors))
    lower = {(i, j): dot(vectors[i], vectors[j]) for i in indices for j in range(i + 1)}
    return jnp.array([[lower[max(i, j), min(i, j)] for j in indices] for i in indices])


def dot(a: Vector, b: Vector) -> Scalar:
    """The inner product of two vectors.

    A step takes about ten of these, so the small leaves are joined to launch fewer kernels.
    """
    pairs = zip(join_small(a), join_small(b), strict=True)
    return jnp.stack([jnp.vdot(x, y, precision=PRECISION) for x, y in pairs]).sum()


def join_small(vector: Vector) -> Vector:
    """The same numbers in fewer arrays: the large leaves, and all the small ones as one."""
    small = [x.ravel() for x in vector if x.size <= _SMALL_LEAF]
    with jax.numpy_dtype_promotion("standard"):
        joined = [jnp.concatenate(small)] if small else []
    return [x for x in vector if x.size > _SMALL_LEAF] + joined


def _divide_or_zero(numerator: Scalar, denominator: Scalar, defined: Bool[Array, ""]) -> Scalar:
    """The quotient where it is `defined`. Elsewhere it is zero, and has a finite derivative."""
    return jnp.where(defined, numerator / jnp.where(defined, denominator, 1), 0)
