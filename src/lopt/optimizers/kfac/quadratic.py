"""The quadratic model of the loss on one batch, which sets the rate, momentum and damping."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from lopt.optimizers.kfac import modes
from lopt.optimizers.kfac.factors import PRECISION
from lopt.optimizers.kfac.model import Model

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


def curvature_products(model: Model, mode: str, vectors: Sequence[Vector]) -> Float[Array, "n n"]:
    """uᵀFv for each pair of `vectors`, with the batch's exact F, from one JVP for each vector."""
    outputs, likelihoods, jacobian = model.linearize()

    def whiten(vector: Vector) -> Vector:
        tangents = jacobian([x.astype(p.dtype) for x, p in zip(vector, model.leaves, strict=True)])
        parts = []
        for likelihood, z, tangent in zip(likelihoods, outputs, tangents, strict=True):
            rooted = jax.vjp(modes.root(mode, likelihood), z)[1](tangent)
            parts += [
                x.astype(model.dtype) / model.size_of(z) ** 0.5 for x in jax.tree.leaves(rooted)
            ]
        return parts

    return model.shards.mean(inner_products([whiten(vector) for vector in vectors]))


def minimise(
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


def adapt(damping: Scalar, rho: Scalar) -> Scalar:
    """The Levenberg-Marquardt rule: trust the model more where it has been right."""
    raised = jnp.where(rho < 0.25, damping / _DAMPING_DECAY, damping)
    return jnp.where(rho > 0.75, damping * _DAMPING_DECAY, raised)


def _divide(numerator: Scalar, denominator: Scalar, defined: Bool[Array, ""]) -> Scalar:
    """Zero where not `defined`, with a finite derivative there too."""
    return jnp.where(defined, numerator / jnp.where(defined, denominator, 1), 0)
