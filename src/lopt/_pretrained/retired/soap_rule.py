"""The direction in which one matrix or vector moves, under given hyperparameters.

It is Adam's direction in the eigenbases of the gradient. As in KL-Shampoo, the mean square of each
entry is taken to be the product of its row's eigenvalue and its column's, so no array of squares is
kept. A vector keeps one, and follows Adam.

Three guarantees come from this file's form, whatever the hyperparameters are.

- **Rest.** A gradient that is all zero, or is not finite, is skipped. Nothing moves, and the state
  stays as it was.
- **Spikes.** A gradient is scaled down to at most four times the size of the recent ones. The first
  has no past, so it is bounded afterwards by the second.
- **Scale.** The state is in units of the largest gradient so far, so the loss's scale drops out,
  and no square leaves float32's range.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from lopt._pretrained.retired.soap_schedule import RateSchedule
from lopt.features.tensor_layout import TensorLayout
from lopt.optimizers.soap import eigenbases
from lopt.optimizers.soap.eigenbases import Matrix, Moments, Scalar

_SPIKE = 4.0

# A matrix's shorter side is rotated up to the first length. Its longer side is too, if it is at
# most twice the shorter, or at most the second length. That keeps a large model's state small.
_MAX_SIDE, _MAX_LONG_SIDE = 8192, 800

# Once both sides are this long, keeping the bases up to date is much of the cost. It is done half
# as often, and a quarter as often once the first steps, in which they turn fastest, are over. The
# measurements are then taken on every fifth row and column.
_LARGE_SIDE, SETTLING_STEPS = 256, 120


class Hyperparameters(NamedTuple):
    """Corrections to the starting rule, which is what zeros give.

    - `rate`: The log of a factor on the step.
    - `momentum`, `memory`: Added to the logits of the decays of the mean and of the covariances.
    - `mix`: Added to the logit of the share of the newest gradient in the step.
    - `power`: Sixteen times the power of the eigenvalues by which the step is multiplied.
    - `damping`: Half the log of a factor on what is added to the eigenvalues.
    """

    rate: Scalar
    momentum: Scalar
    memory: Scalar
    mix: Scalar
    power: Scalar
    damping: Scalar


class Measurements(NamedTuple):
    """What one gradient shows, for the controller to average.

    - `agreement`: Its correlation with the mean of the earlier ones, once both are whitened.
    - `repetition`: The same without whitening, so that its few largest directions can decide.
    - `density`: The share of its entries that are not zero.
    - `evenness`: The mean root of the eigenvalues, which is 1 if they are all the same.
    """

    agreement: Scalar
    repetition: Scalar
    density: Scalar
    evenness: Scalar


class RuleState(NamedTuple):
    """The moments of `num_used` gradients, in units of `peak`, the largest RMS that one has had.

    `recent` is the running mean square of the gradients, in the same units.
    """

    moments: Moments
    num_used: Int[Array, ""]
    peak: Scalar
    recent: Scalar


def rotated_sides(layout: TensorLayout) -> tuple[bool, bool]:
    """Whether the rows and the columns have bases. An embedding's rows never do."""
    _, rows, columns = layout.stack_shape
    short = min(rows, columns)
    limit = min(max(2 * short, _MAX_LONG_SIDE), _MAX_SIDE) if short > 1 else 0
    return rows <= limit and not layout.is_table, columns <= limit


def init_rule(layout: TensorLayout) -> RuleState:
    """The state before any gradient."""
    moments = eigenbases.init_moments(layout.stack_shape[1:], rotated_sides(layout))
    moments = moments._replace(squares=None) if moments.sides else moments
    zero = jnp.zeros((), jnp.float32)
    return RuleState(moments, jnp.zeros((), jnp.int32), zero, zero)


def preconditioned_direction(
    grad: Matrix, state: RuleState, hyperparameters: Hyperparameters, schedule: RateSchedule
) -> tuple[Matrix, RuleState, Measurements]:
    """The preconditioned gradient, the next state, and what was measured of this gradient.

    The direction's RMS is about 1 if successive gradients agree, and less if they do not.

    If the gradient is skipped, the state's `num_used` stays, and the caller must not move.
    """
    past = state.moments
    is_used, grad, rescale, state = _clip_and_scale(grad, state)
    rotated = eigenbases.rotate(past, grad)

    # The momentum must outlast neither the memory that scales it, nor the run.
    forget_memory = jax.nn.sigmoid(-math.log(19) - hyperparameters.memory)
    forget_mean = jax.nn.sigmoid(-math.log(9) - hyperparameters.momentum)
    forget_mean = jnp.maximum(
        jnp.maximum(forget_mean, forget_memory), 1 / (1 + schedule.steps_left() / 2)
    )
    mean_share = is_used * _share(forget_mean, state.num_used)
    memory_share = is_used * _share(forget_memory, state.num_used)

    old_mean = rescale * past.mean
    keep = (1 - memory_share) * rescale**2
    moments = past._replace(mean=old_mean + mean_share * (rotated - old_mean))
    is_large = min(grad.shape) >= _LARGE_SIDE
    spacing = jnp.where(schedule.step < SETTLING_STEPS, 2, 4) if is_large else 1
    stands_for = jnp.where(schedule.step % spacing == 0, spacing, 0) if is_large else None
    moments = eigenbases.update_second_moments(moments, rotated, keep, memory_share, stands_for)
    whitener, extra_power, evenness = _whitener(moments, hyperparameters)

    mix = jax.nn.sigmoid(hyperparameters.mix - math.log(9))
    direction = extra_power * whitener * (moments.mean + mix * (rotated - moments.mean))

    sample = (slice(None, None, 5 if is_large else 1),) * 2
    latest, earlier = rotated[sample], old_mean[sample]
    measurements = Measurements(
        _correlate(whitener[sample] * latest, whitener[sample] * earlier),
        _correlate(latest, earlier),
        jnp.mean(grad[sample] != 0, dtype=jnp.float32),
        evenness,
    )

    state = state._replace(moments=eigenbases.refresh_if_due(moments, schedule.step, 10 * spacing))
    return eigenbases.rotate_back(past, direction), state, measurements


def _clip_and_scale(grad: Matrix, state: RuleState) -> tuple[Scalar, Matrix, Scalar, RuleState]:
    """Clips a gradient, and puts it in units of the new peak.

    It returns 1 if the gradient is used and 0 if not, the gradient, the factor that takes the
    moments to the new units, and the state with all but its moments brought up to date.
    """
    # Dividing before squaring keeps the squares in range. The units need no derivative.
    largest = jax.lax.stop_gradient(jnp.max(jnp.abs(grad)))
    unit = grad / jnp.where(largest > 0, largest, 1)
    size = largest * jnp.sqrt(jnp.mean(jnp.square(unit)) + 1e-35)
    is_used: Bool[Array, ""] = jnp.isfinite(size) & (size > 1e-37)
    size = jnp.where(is_used, size, 1)

    old_peak = jnp.where(state.num_used == 1, jnp.minimum(state.peak, _SPIKE * size), state.peak)
    limit = _SPIKE * old_peak * jnp.sqrt(state.recent + 1e-30)
    clipped = jnp.where(state.num_used > 0, jnp.minimum(size, limit), size)
    peak = jnp.maximum(old_peak, jnp.maximum(clipped, 1e-37))
    rescale = jnp.where(is_used, old_peak / peak, 1)
    relative = clipped / peak

    count = state.num_used + is_used.astype(jnp.int32)
    recent = rescale**2 * state.recent
    recent += jnp.where(is_used, _share(jnp.float32(0.1), count) * (relative**2 - recent), 0)
    state = RuleState(state.moments, count, jnp.where(is_used, peak, state.peak), recent)
    grad = jnp.where(is_used, grad, 0) / size * relative
    return is_used.astype(jnp.float32), grad, rescale, state


def _whitener(moments: Moments, hyperparameters: Hyperparameters) -> tuple[Matrix, Array, Scalar]:
    """One over each entry's RMS, the factor that `power` puts on it, and the evenness."""
    damping = 1e-6 * jnp.exp(2 * hyperparameters.damping)
    if moments.sides is None:
        assert moments.squares is not None
        level = jnp.mean(moments.squares)
        level = jnp.where(level > 0, level + 1e-30, 1)  # Zero would have no finite derivative.
        relative = moments.squares / level + damping
        whitener = jax.lax.rsqrt(level) * jax.lax.rsqrt(relative)
        return whitener, jnp.ones((), jnp.float32), jnp.mean(jnp.sqrt(relative))

    def of_side(side: eigenbases.Side) -> tuple[Array, Array, Scalar]:
        level, relative = side.eigenvalues()
        whitener = level**-0.25 * jax.lax.rsqrt(relative + damping)
        extra_power = jnp.exp(hyperparameters.power / 16 * jnp.log(relative + 0.01))
        return whitener, extra_power, jnp.mean(jnp.sqrt(relative + damping))

    whiteners, extra_powers, evenness = zip(*map(of_side, moments.sides), strict=True)
    return jnp.outer(*whiteners), jnp.outer(*extra_powers), (evenness[0] + evenness[1]) / 2


def _correlate(latest: Array, earlier: Array) -> Scalar:
    """From -0.5 if they are opposite, to 0.5 if they are the same."""
    return jnp.mean(latest * earlier) / (jnp.mean(latest**2 + earlier**2) + 1e-12)


def _share(forget: Scalar, count: Int[Array, ""]) -> Scalar:
    """The weight of the newest of `count` values in a running mean, with Adam's correction."""
    return forget / -jnp.expm1(jnp.maximum(count, 1).astype(jnp.float32) * jnp.log1p(-forget))
