"""The part of a step that takes all of a model's matrices together, between measuring and moving.

Three guarantees come from this file's form, whatever the knobs are.

- **Rest.** A gradient that is all zero, or is not finite, is skipped. Nothing moves, and the
  moments stay as they were.
- **Spikes.** A gradient is scaled down to at most four times the size of the recent ones. The first
  few have too little past for that, so a history of n is cut afterwards, to 4ⁿ times the next.
- **Scale.** The moments are in units of the recent gradients' size, so the loss's scale drops out,
  and no square leaves float32's range.
"""

from typing import Any, NamedTuple

from lopt._internal.checks import check_count
from lopt._pretrained import control
from lopt._pretrained.array_library import Array, Backend, average
from lopt._pretrained.direction import NEWEST_SHARE, Knobs, Sizes
from lopt._pretrained.moments import Progress
from lopt._pretrained.rate_schedule import WARM_UP, Moment

_SPIKE = 4.0
# The geometric mean of a matrix's sides, over its step's rank, is about this in narrow layers.
_USUAL_CONCENTRATION = 10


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
    """The user's settings for each matrix. `fine_tune` is 1, 0, or -1 for "see for yourself"."""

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
    now: Moment,
) -> tuple[Knobs, Progress, Totals]:
    """Each matrix's knobs and its progress with this gradient, and the new totals.

    By a matrix's first step, `trained.judge` must have set its `past.trained`.
    """
    xp = backend.xp
    unit_rms, rms = xp.sqrt(sizes.grad_square + 1e-35), xp.sqrt(sizes.square + 1e-35)
    density = xp.where(shapes.is_table > 0, sizes.marks, 1)
    past = past._replace(first_rms=xp.where(past.first_rms == 0, rms, past.first_rms))
    choice = control.choose(
        backend, weights, shapes, past, rms, density, totals.inflation, totals.softmax, now
    )
    knobs, progress = _take_in(backend, past, sizes.largest * unit_rms, choice, settings, now)
    return knobs, progress, _add_up(backend, totals, sizes, unit_rms, shapes, knobs, progress)


def _take_in(
    backend: Backend,
    past: Progress,
    grad_rms: Array,
    choice: control.Choice,
    settings: Settings,
    now: Moment,
) -> tuple[Knobs, Progress]:
    """Admits each gradient, and turns the knobs that were chosen into this step's numbers."""
    xp = backend.xp
    is_used = xp.isfinite(grad_rms) & (grad_rms > 1e-37)
    grad_rms, num_used = xp.where(is_used, grad_rms, 1), past.num_used + is_used
    count = xp.clip(num_used, 1, None)

    def share(forget: Array) -> Array:
        """The newest gradient's weight in a running mean, with Adam's correction."""
        return is_used * forget / -xp.expm1(count * xp.log1p(-forget))

    # The momentum must outlast neither the memory that scales it, nor the run.
    momentum = xp.minimum(xp.minimum(choice.momentum, choice.memory), now.steps_left / 2)
    momentum, memory = (share(1 / (1 + steps)) for steps in (momentum, choice.memory))
    signals = share(xp.clip(15 / now.horizon, 0.002, 0.3))

    size = _size_so_far(backend, past, grad_rms)
    ratio = xp.minimum(grad_rms / _SPIKE, size) / size * _SPIKE
    growth = xp.sqrt(1 + memory * (ratio**2 - 1))
    # The gradient always shrinks at first, which says nothing of overfitting.
    shrinkage = xp.clip(past.shrinkage + xp.log(growth), None, 0) * (now.step > now.horizon / 8)
    noise = abs(xp.log(ratio + 1 / _SPIKE**2) - xp.log(growth + 1 / _SPIKE**2))

    # A tensor that joins the run late warms up by itself.
    level = now.level * xp.clip(num_used / xp.clip(now.step + 1, None, WARM_UP), None, 1)
    rate = settings.step_scale * level * choice.rate
    decay = xp.clip(settings.step_scale * level * choice.decay, None, 0.2)
    decay = decay + settings.weight_decay * rate
    rescale = growth**-1
    knobs = Knobs(
        grad_rms=grad_rms,
        weight=is_used * ratio * rescale,
        rescale=rescale,
        momentum=momentum,
        memory=memory,
        signals=signals,
        kept_momentum=(1 - momentum) * rescale,
        kept_squares=(1 - memory) * rescale**2,
        stride=-NEWEST_SHARE * rate,
        shrink=-decay,
        # A trained matrix's rate allows for its width already.
        restraint=(past.trained == 0) / _USUAL_CONCENTRATION,
    )
    return knobs, past._replace(
        num_used=num_used,
        size=xp.where(is_used, xp.clip(size * growth, 1e-37, None), past.size),
        shrinkage=shrinkage,
        noise=past.noise + signals * (noise - past.noise),
        rate=rate,
    )


def _size_so_far(backend: Backend, past: Progress, grad_rms: Array) -> Array:
    """The recent gradients' size, once a short history has been cut to fit the newest."""
    xp, is_early = backend.xp, past.num_used < WARM_UP
    factor = _SPIKE ** (is_early * past.num_used)
    is_cut = (past.num_used == 0) | (is_early & (grad_rms < past.size / factor))
    return xp.where(is_cut, xp.where(is_cut, grad_rms, 1) * factor, past.size)


def _add_up(
    backend: Backend,
    past: Totals,
    sizes: Sizes,
    unit_rms: Array,
    shapes: control.Shapes,
    knobs: Knobs,
    progress: Progress,
) -> Totals:
    xp, is_used, rates, counts = backend.xp, knobs.weight > 0, progress.rate, shapes.fan**2
    grad_rms = knobs.grad_rms * is_used
    products = xp.nan_to_num(
        sizes.product / unit_rms * counts * (grad_rms / (grad_rms.max() + 1e-37))
    )
    inflation = -xp.sign(backend.stop_gradient(products.sum()))
    softmax = average(
        abs(sizes.marks) * shapes.fan < 0.02 * unit_rms, shapes.is_shortest_vector * is_used
    )
    has_moved, share = progress.num_used > 0, average(knobs.signals, counts)
    return Totals(
        past.inflation + share * (inflation - past.inflation),
        past.softmax + share * (softmax - past.softmax),
        past.skipped_steps + ~xp.isfinite(unit_rms).all(),
        xp.exp(average(xp.log(rates + 1e-37), counts * has_moved)) * has_moved.any(),
        xp.where(has_moved, rates, rates.max()).min(),
        rates.max(),
        average(progress.trained, counts),
    )
