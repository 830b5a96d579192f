"""The part of a step that takes all of a model's matrices together, between measuring and moving.

Three guarantees come from this file's form, whatever the hyperparameters are.

- **Rest.** A gradient that is all zero, or is not finite, is skipped. Nothing moves, and the
  moments stay as they were.
- **Spikes.** A gradient is scaled down to at most four times the size of the recent ones. The first
  few have too little history for that, so they are bounded afterwards: the size of the first n is
  cut to at most 4ⁿ times that of the next.
- **Scale.** The moments are in units of the recent gradients' size, so the loss's scale drops out,
  and no square leaves float32's range.
"""

from typing import Any, NamedTuple

from lopt._internal.checks import check_count
from lopt._pretrained import constants, control
from lopt._pretrained.array_library import Array, Backend, average
from lopt._pretrained.direction import Coefficients, Sizes
from lopt._pretrained.moments import Progress
from lopt._pretrained.rate_schedule import SchedulePoint


class Totals(NamedTuple):
    """What is kept for the whole model.

    - `inflation`: The running mean of 1 if larger weights would lower the loss, and -1 if not.
    - `softmax`: The running share of steps in which the shortest vector's gradient summed to zero,
        as that of a softmax's bias always does.
    - `skipped_steps`: The number of steps in which some gradient was not finite.
    - `rate`, `least_rate`, `greatest_rate`: Over the tensors that have moved, at the last step.
    - `trained`: The mean of `Progress.trained` over the parameters.
    """

    inflation: Array
    softmax: Array
    skipped_steps: Array
    rate: Array
    least_rate: Array
    greatest_rate: Array
    trained: Array

    def metrics(self) -> dict[str, Array]:
        """What the optimizer reports, by name."""
        signals = "inflation", "softmax"
        return {name: x for name, x in self._asdict().items() if name not in signals}


class Settings(NamedTuple):
    """The user's settings for each matrix. `fine_tune` is 1, 0, or -1 to detect it."""

    step_scale: Array
    weight_decay: Array
    fine_tune: Array


def check_settings(fine_tune: Any, max_side: Any, refresh_every: Any) -> None:
    """Checks the settings that JAX's and PyTorch's optimizers take in the same form."""
    if not isinstance(fine_tune, bool | None):
        raise ValueError(f"`fine_tune` must be True, False or None, got {fine_tune!r}.")
    check_count("max_side", max_side)
    if refresh_every is not None:
        check_count("refresh_every", refresh_every)


def decide(
    backend: Backend,
    weights: Array,
    shapes: control.Shapes,
    sizes: Sizes,
    past: Progress,
    settings: Settings,
    totals: Totals,
    now: SchedulePoint,
) -> tuple[Coefficients, Progress, Totals]:
    """Each matrix's coefficients for this step and its next progress, and the next totals.

    Before a matrix's first step, `trained.mark_trained` must have set its `past.trained`.
    """
    xp = backend.xp
    unit_rms, rms = xp.sqrt(sizes.grad_square + 1e-35), xp.sqrt(sizes.square + 1e-35)
    density = xp.where(shapes.is_table > 0, sizes.density_or_mean, 1)
    past = past._replace(first_rms=xp.where(past.first_rms == 0, rms, past.first_rms))
    hyperparameters = control.choose_hyperparameters(
        backend, weights, shapes, past, rms, density, totals.inflation, totals.softmax, now
    )
    grad_rms = sizes.largest * unit_rms
    coefficients, progress = _make_coefficients(
        backend, past, grad_rms, hyperparameters, settings, now
    )
    totals = _update_totals(backend, totals, sizes, unit_rms, shapes, coefficients, progress)
    return coefficients, progress, totals


def _make_coefficients(
    backend: Backend,
    past: Progress,
    grad_rms: Array,
    hyperparameters: control.Hyperparameters,
    settings: Settings,
    now: SchedulePoint,
) -> tuple[Coefficients, Progress]:
    """Decides how each gradient is skipped or clipped, and derives the step's coefficients."""
    xp = backend.xp
    is_used = xp.isfinite(grad_rms) & (grad_rms > 1e-37)
    grad_rms = xp.where(is_used, grad_rms, 1)
    num_used = past.num_used + is_used
    count = xp.clip(num_used, 1, None)

    def share(forget: Array) -> Array:
        """The newest gradient's weight in a running mean, with Adam's correction."""
        return is_used * forget / -xp.expm1(count * xp.log1p(-forget))

    # The momentum must outlast neither the memory that scales it, nor the run.
    momentum = xp.minimum(hyperparameters.momentum, hyperparameters.memory)
    momentum = xp.minimum(momentum, now.steps_left / constants.MOMENTUM_REMAINING_DIVISOR)
    momentum_share = share(1 / (1 + momentum))
    squares_share = share(1 / (1 + hyperparameters.memory))
    signals_forget = constants.SIGNALS_HORIZON_DIVISOR / now.horizon
    signals_share = share(xp.clip(signals_forget, *constants.SIGNALS_SHARE_RANGE))

    # `ratio` is the clipped gradient's RMS over the running RMS, which grows by `growth`.
    size, spike = _recent_size(backend, past, grad_rms), constants.MAX_SPIKE
    ratio = xp.minimum(grad_rms / spike, size) / size * spike
    growth = xp.sqrt(1 + squares_share * (ratio**2 - 1))
    shrinkage = xp.clip(past.shrinkage + xp.log(growth), None, 0)
    # The gradient always shrinks at first, which says nothing of overfitting.
    shrinkage = shrinkage * (now.step > now.horizon / constants.SHRINKAGE_START_DIVISOR)
    noise = abs(xp.log(ratio + 1 / spike**2) - xp.log(growth + 1 / spike**2))

    # A tensor that joins the run late warms up by itself.
    warm_up_steps = xp.clip(now.step + 1, None, constants.WARM_UP_STEPS)
    level = now.level * xp.clip(num_used / warm_up_steps, None, 1)
    rate = settings.step_scale * level * hyperparameters.rate
    decay = xp.clip(settings.step_scale * level * hyperparameters.decay, None, constants.MAX_DECAY)
    decay = decay + settings.weight_decay * rate
    rescale = growth**-1
    coefficients = Coefficients(
        grad_rms=grad_rms,
        grad_weight=is_used * ratio * rescale,
        rescale=rescale,
        momentum_share=momentum_share,
        squares_share=squares_share,
        signals_share=signals_share,
        kept_momentum=(1 - momentum_share) * rescale,
        kept_squares=(1 - squares_share) * rescale**2,
        direction_factor=-constants.NEWEST_GRADIENT_SHARE * rate,
        decay_factor=-decay,
        # A trained matrix's rate allows for its width already.
        concentration_factor=(past.trained == 0) / constants.USUAL_CONCENTRATION,
    )
    return coefficients, past._replace(
        num_used=num_used,
        size=xp.where(is_used, xp.clip(size * growth, 1e-37, None), past.size),
        shrinkage=shrinkage,
        noise=past.noise + signals_share * (noise - past.noise),
        rate=rate,
    )


def _recent_size(backend: Backend, past: Progress, grad_rms: Array) -> Array:
    """The running RMS of the earlier gradients, against which the newest is clipped.

    The first gradient supplies its own. During the warm-up, the RMS of n gradients is cut to at
    most `MAX_SPIKE`ⁿ times the newest, in case one of them was a spike.
    """
    xp = backend.xp
    is_early = past.num_used < constants.WARM_UP_STEPS
    factor = constants.MAX_SPIKE ** (is_early * past.num_used)
    is_cut = (past.num_used == 0) | (is_early & (grad_rms < past.size / factor))
    return xp.where(is_cut, xp.where(is_cut, grad_rms, 1) * factor, past.size)


def _update_totals(
    backend: Backend,
    past: Totals,
    sizes: Sizes,
    unit_rms: Array,
    shapes: control.Shapes,
    coefficients: Coefficients,
    progress: Progress,
) -> Totals:
    """The totals after this step. `unit_rms` is each gradient's RMS over its largest entry."""
    xp, rates = backend.xp, progress.rate
    is_used = coefficients.grad_weight > 0
    num_entries = shapes.fan**2

    # Scaling all the weights up lowers the loss if their dot product with the gradient is negative.
    # Only its sign matters, so it is taken in units of the largest gradient, which cannot overflow.
    grad_rms = coefficients.grad_rms * is_used
    products = sizes.product / unit_rms * num_entries
    products = xp.nan_to_num(products * (grad_rms / (grad_rms.max() + 1e-37)))
    inflation = -xp.sign(backend.stop_gradient(products.sum()))

    sums_to_zero = abs(sizes.density_or_mean) * shapes.fan < constants.SOFTMAX_TOLERANCE * unit_rms
    softmax = average(sums_to_zero, shapes.is_shortest_vector * is_used)
    has_moved = progress.num_used > 0
    share = average(coefficients.signals_share, num_entries)
    return Totals(
        inflation=past.inflation + share * (inflation - past.inflation),
        softmax=past.softmax + share * (softmax - past.softmax),
        skipped_steps=past.skipped_steps + ~xp.isfinite(unit_rms).all(),
        rate=xp.exp(average(xp.log(rates + 1e-37), num_entries * has_moved)) * has_moved.any(),
        least_rate=xp.where(has_moved, rates, rates.max()).min(),
        greatest_rate=rates.max(),
        trained=average(progress.trained, num_entries),
    )
