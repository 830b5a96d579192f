"""The step of one stack of matrices or vectors, under given knobs.

Its direction is Adam's, in the eigenbases of the gradient. The mean square of each entry is taken
to be the product of its row's eigenvalue and its column's, so no array of squares is kept. What is
not rotated keeps one, and follows Adam. An entry whose value and gradient are both zero stays zero.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lopt.optimizers.auto_soap import bases
from lopt.optimizers.auto_soap.arrays import Array, Backend
from lopt.optimizers.auto_soap.layout import (
    Layout,
    Progress,
    Side,
    read_moments,
    read_progress,
    write_records,
)

# Once both sides are this long, turning the bases is much of the cost. It is done less often, and
# less often still once the first steps, in which they turn fastest, are over. The signals are then
# measured on every fifth row and column.
_LARGE_SIDE, _SETTLING_STEPS = 256, 120
# The periods are prime, so that a tensor with a gradient at every other step is turned too.
_FIRST_TURNS, _PERIOD, _EARLY_PERIOD, _LATE_PERIOD = 4, 7, 19, 41
_DAMPING = 1e-6
# The small eigenvalues' directions get longer steps than whitening gives, by this further power.
_TILT = -0.08
# The newest gradient's share in a step, beside the momentum's.
_NEWEST_SHARE = 0.1


class Sizes(NamedTuple):
    """For each matrix, the RMS of its gradient and of its values, and the mean of their product.

    The product is over the gradient's RMS. A gradient that is not finite has an RMS that is not.
    `density` is the share of a table's rows that have a gradient, and 1 for anything else. `total`
    is the sum of a vector's gradient over its norm, and 1 for anything else.
    """

    grad_rms: Array
    rms: Array
    product: Array
    density: Array
    total: Array


class Knobs(NamedTuple):
    """What `rule.decide` chose for each matrix. One that rests has no `weight` and no shares.

    - `grad_rms`: The gradient's RMS, or 1 if it is not used.
    - `weight`: Multiplies the gradient over its RMS, to put it in the moments' units.
    - `rescale`: Takes the moments from their last units to these.
    - `momentum`, `memory`, `signals`: The gradient's shares in the running means of itself, of its
        squares and of the signals.
    - `decay`: The share of its values that the matrix loses.
    """

    grad_rms: Array
    weight: Array
    rescale: Array
    momentum: Array
    memory: Array
    signals: Array
    decay: Array


def measure(backend: Backend, layout: Layout, grads: Array, params: Array) -> Sizes:
    """The sizes of a stack."""
    xp, mean_product = backend.xp, backend.mean_product
    # Dividing before squaring keeps the squares in range. The units need no derivative.
    largest = backend.stop_gradient(xp.maximum(xp.amax(grads, (1, 2)), -xp.amin(grads, (1, 2))))
    unit = grads / xp.where(largest > 0, largest, 1)[:, None, None]
    unit_rms, rms = (xp.sqrt(mean_product(x, x) + 1e-35) for x in (unit, params))
    density, total = xp.ones_like(rms), xp.ones_like(rms)
    if layout.is_table:
        density *= xp.count_nonzero(xp.amax(unit, 2) - xp.amin(unit, 2), 1) / layout.rows
    if min(layout.rows, layout.columns) == 1:
        total = unit.sum((1, 2)) / (unit_rms * math.sqrt(layout.rows * layout.columns))
    return Sizes(largest * unit_rms, rms, mean_product(unit, params) / unit_rms, density, total)


def move(
    backend: Backend, layout: Layout, knobs: Knobs, progress: Progress, arrays: Sequence[Array]
) -> tuple[Array, Array, Array]:
    """A stack's updates, its next momentum, and the start of its next records, up to the bases.

    `arrays` are its gradients, values, momentum and records. `progress` has this step's rate.
    """
    xp, (grads, params, mean, records) = backend.xp, arrays
    each = Knobs(*(x[:, None, None] for x in knobs))
    moments = read_moments(backend, layout, records)
    left, right = [side.basis for side in moments] if layout.is_rotated else [None, None]
    rotated = bases.change_bases(backend, _admit(backend, grads, knobs), left, right)

    moments, factors = _whiten(backend, moments, rotated, knobs)
    sample = (..., *[slice(None, None, 5 if _is_large(layout) else 1)] * 2)
    whitener = math.prod(factor[sample] for factor in factors)
    progress = _watch(
        backend, progress, knobs, rotated[sample], each.rescale * mean[sample], whitener
    )

    mean *= each.rescale * (1 - each.momentum)
    mean += each.momentum * rotated
    rotated *= _NEWEST_SHARE / (1 - _NEWEST_SHARE)
    rotated += mean
    for factor in -(1 - _NEWEST_SHARE) * progress.rate[:, None, None] * factors[0], *factors[1:]:
        rotated *= factor
    updates = bases.change_bases(backend, rotated, left, right, back=True)
    updates -= each.decay * params
    updates = xp.where(xp.logical_or(grads, params) & (each.weight > 0), updates, 0)
    if layout.is_rotated:
        moments = Side(None, moments[0].values), Side(None, moments[1].values)
    return updates, mean, write_records(backend, layout, progress, moments)


def plan_turn(layout: Layout, step: Any, refresh_every: int | None) -> tuple[Any, Any]:
    """Whether a rotated stack's bases turn after this step, and the steps between turns."""
    period = _EARLY_PERIOD + (_LATE_PERIOD - _EARLY_PERIOD) * (step >= _SETTLING_STEPS)
    period = refresh_every or (period if _is_large(layout) else _PERIOD)
    return (step < _FIRST_TURNS) | ((step + 1) % period == 0), period


def turn(
    backend: Backend, layout: Layout, knobs: Knobs, period: Any, arrays: Sequence[Array]
) -> tuple[Array, Array]:
    """A stack's momentum and records in new bases.

    `arrays` are its gradients, and its momentum and records as `move` left them.
    """
    xp, (grads, mean, records) = backend.xp, arrays
    progress, (left, right) = read_progress(records), read_moments(backend, layout, records)
    rotated = bases.change_bases(backend, _admit(backend, grads, knobs), left.basis, right.basis)
    # The longer the bases have stood, the further they turn. At rest they do not.
    share = xp.clip(1 / xp.clip(progress.num_used, 1, None), period / (period + 20), None)
    share = share * (knobs.weight > 0)
    mean, sides = bases.refresh(backend, (left, right), rotated, mean, share, progress)
    return mean, write_records(backend, layout, progress, sides)


def _is_large(layout: Layout) -> bool:
    return min(layout.rows, layout.columns) >= _LARGE_SIDE


def _admit(backend: Backend, grads: Array, knobs: Knobs) -> Array:
    """The gradients in the moments' units, or zeros for those that are skipped."""
    admitted = backend.xp.where(knobs.weight[:, None, None] > 0, grads, 0)
    admitted /= knobs.grad_rms[:, None, None]
    admitted *= knobs.weight[:, None, None]
    return admitted


def _whiten(
    backend: Backend, moments: Any, rotated: Array, knobs: Knobs
) -> tuple[Any, list[Array]]:
    """The second moments with this gradient, and the factors of 1 over each entry's RMS."""
    keep = (1 - knobs.memory) * knobs.rescale**2
    if isinstance(moments, tuple):
        sides = bases.update_eigenvalues(backend, moments, rotated, keep, knobs.memory)
        spectra = (bases.relative_to_mean(backend, side.values) for side in sides)
        left, right = (
            level**-0.25 * (x + _DAMPING) ** -0.5 * (x + 0.01) ** _TILT for level, x in spectra
        )
        return sides, [left[:, :, None], right[:, None, :]]
    squares = keep[:, None, None] * moments + knobs.memory[:, None, None] * rotated**2
    level, relative = bases.relative_to_mean(backend, squares.reshape(len(squares), -1))
    return squares, [(level**-0.5 * (relative + _DAMPING) ** -0.5).reshape(squares.shape)]


def _watch(
    backend: Backend, past: Progress, knobs: Knobs, latest: Array, earlier: Array, whitener: Array
) -> Progress:
    """The running means after one more gradient, beside the momentum of the `earlier` ones."""
    product, square, weights = latest * earlier, latest * latest, whitener**2
    terms = [weights * product, weights * square, product, square + earlier**2]
    shared, energy, product, both = backend.xp.stack(terms).mean((2, 3))
    # With this factor, `shared` is minus `energy` if later steps undo each step in full.
    shared = 2 * shared / (knobs.momentum + (knobs.momentum == 0))
    repetition, share = product / (both + 1e-12), 0.05 * (knobs.weight > 0)
    return past._replace(
        shared=past.shared + knobs.signals * (shared - past.shared),
        energy=past.energy + knobs.signals * (energy - past.energy),
        repetition=past.repetition + share * (repetition - past.repetition),
    )
