"""The update of one matrix or vector, given the knobs that the controller has set."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lopt.optimizers.muon import algebra
from lopt.optimizers.muon.algebra import Factors, Matrix, normalise, rms


class Knobs(NamedTuple):
    """Corrections to the starting rule, which is what zeros give.

    - `rate`: The log of a factor on the step.
    - `momentum`, `memory`: Added to the logits of the first and the second moments' decays.
    - `mix`: How much more of the current gradient joins the momentum.
    - `dense`, `diagonal`: How strongly each kind of factor whitens a matrix.
    """

    rate: Float[Array, ""]
    momentum: Float[Array, ""]
    memory: Float[Array, ""]
    mix: Float[Array, ""]
    dense: Float[Array, ""]
    diagonal: Float[Array, ""]


class RuleState(NamedTuple):
    """What is kept of the gradients, all in units of `peak`, the largest RMS that they have had.

    `second` is a matrix's whitening factors, or a vector's mean squares. `readings` are running
    means of the gradient's cosine with the momentum, of its RMS, and of its concentration.
    """

    momentum: Matrix
    second: Factors | Matrix
    peak: Float[Array, ""]
    readings: Float[Array, "3"]


def init(param: Matrix) -> RuleState:
    """The state before any gradient."""
    zeros = jnp.zeros_like(param)
    second = algebra.init_factors(*param.shape) if min(param.shape) > 1 else jnp.zeros_like(param)
    return RuleState(zeros, second, jnp.zeros((), param.dtype), jnp.array([0, 1, 0.7], param.dtype))


def direction(grad: Matrix, state: RuleState, knobs: Knobs) -> tuple[Matrix, RuleState]:
    """Which way is uphill, with an RMS of 1, and the next state."""
    # Dividing before squaring keeps this from depending on the scale of the loss.
    largest = jnp.max(jnp.abs(grad))
    size = largest * rms(_divide(grad, largest))
    peak = jnp.maximum(state.peak, size)
    grad, rescale = _divide(grad, peak), _divide(state.peak, peak)
    if is_matrix := isinstance(state.second, tuple):
        grad = algebra.whiten(state.second, grad)

    decay = jax.nn.sigmoid(math.log(9) + knobs.momentum)
    forget = jax.nn.sigmoid(-math.log(99) - knobs.memory)
    momentum = decay * rescale * state.momentum + (1 - decay) * grad
    unit = normalise(grad)
    mixed = normalise(momentum) + (0.2 * is_matrix + 0.25 * knobs.mix) * unit

    if isinstance(state.second, tuple):
        left, right = state.second
        uphill = algebra.whiten((left.T, right.T), algebra.orthogonalise(mixed))
        dense, diagonal = (jnp.expm1(jnp.clip(x, 0, 4)) for x in (knobs.dense, knobs.diagonal))
        second = algebra.update_factors(state.second, unit, 3 * forget, dense, diagonal)
        concentration = algebra.concentration(unit)
    else:
        second = (1 - forget) * rescale**2 * state.second + forget * jnp.square(grad)
        uphill = mixed / jnp.sqrt(second + 1e-30)
        concentration = state.readings[2]

    cosine = jnp.mean(unit * state.momentum) / rms(state.momentum)
    readings = 0.95 * state.readings + 0.05 * jnp.stack(
        [cosine, _divide(size, peak), concentration]
    )
    return normalise(uphill), RuleState(momentum, second, peak, readings)


def _divide(x: Array, unit: Float[Array, ""]) -> Array:
    return x / jnp.where(unit == 0, 1, unit)
