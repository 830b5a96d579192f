"""The step of one stack of matrices or vectors, under given knobs.

Its direction is Adam's, in the eigenbases of the gradient. The mean square of each entry is taken
to be the product of its row's eigenvalue and its column's, so no array of squares is kept. What is
not rotated keeps one, and follows Adam. An entry whose value and gradient are both zero stays zero.

The rule's rate falls as the root of the width, which holds a step's spectral norm only if its rank
grows with the width. A wide layer's often does not, so there the step is measured, and shortened.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from lopt._pretrained import bases
from lopt._pretrained.array_library import Array, Backend
from lopt._pretrained.moments import Layout, Moments, Progress, Side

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
NEWEST_SHARE = 0.1


class Sizes(NamedTuple):
    """For each matrix, its gradient's largest entry, and means over the gradient in those units.

    `grad_square` is the mean square of the gradient, `square` is that of the values, and `product`
    is the mean of their products. A gradient that is not finite has sizes that are not. `marks` is
    the share of a table's rows that have a gradient, and the mean of a vector's gradient.
    """

    largest: Array
    grad_square: Array
    square: Array
    product: Array
    marks: Array


class Signals(NamedTuple):
    """Means of the products of a gradient and the momentum before it, whitened and as they are."""

    whitened_product: Array
    whitened_square: Array
    product: Array
    square: Array
    momentum_square: Array


class Knobs(NamedTuple):
    """What `rule.decide` chose for each matrix. One that rests has no `weight` and no shares.

    - `grad_rms`: The gradient's RMS, or 1 if it is not used.
    - `weight`: Multiplies the gradient over its RMS, to put it in the moments' units.
    - `rescale`: Takes the moments from their last units to these.
    - `momentum`, `memory`, `signals`: The gradient's shares in the running means of itself, of its
        squares and of the signals.
    - `kept_momentum`, `kept_squares`: What is left of the first two, in the new units.
    - `stride`: Multiplies the whitened direction.
    - `shrink`: Minus the share of its values that the matrix loses.
    - `restraint`: Multiplies a wide step's concentration, which shortens it by any excess over 1.
    """

    grad_rms: Array
    weight: Array
    rescale: Array
    momentum: Array
    memory: Array
    signals: Array
    kept_momentum: Array
    kept_squares: Array
    stride: Array
    shrink: Array
    restraint: Array


def measure(backend: Backend, layout: Layout, grads: Array, params: Array) -> Sizes:
    """The sizes of a stack."""
    xp, mean_product = backend.xp, backend.mean_product
    # Dividing before squaring keeps the squares in range. The units need no derivative.
    largest = backend.stop_gradient(xp.maximum(xp.amax(grads, (1, 2)), -xp.amin(grads, (1, 2))))
    unit = grads / (largest + (largest == 0))[:, None, None]
    marks = largest
    if min(layout.rows, layout.columns) == 1:
        marks = unit.mean((1, 2))
    elif layout.is_table:
        marks = xp.count_nonzero(xp.amax(unit, 2) - xp.amin(unit, 2), 1) / layout.rows
    squares = mean_product(unit, unit), mean_product(params, params)
    return Sizes(largest, *squares, mean_product(unit, params), marks)


def move(
    backend: Backend, layout: Layout, knobs: Knobs, arrays: Sequence[Array]
) -> tuple[Array, Array, Moments, Signals]:
    """A stack's updates, its next momentum and second moments, and its signals. The bases stay.

    `arrays` are its gradients, values, momentum and second moments.
    """
    xp, (grads, params, mean, moments) = backend.xp, arrays
    each = Knobs(*(x[:, None, None] for x in knobs))
    left, right = [side.basis for side in moments] if layout.is_rotated else [None, None]
    rotated = bases.change_bases(backend, _admit(backend, grads, knobs), left, right)

    moments, factors = _whiten(backend, moments, rotated, knobs)
    sample = (..., *[slice(None, None, 5 if _is_large(layout) else 1)] * 2)
    latest, earlier = rotated[sample], mean[sample]
    weights = functools.reduce(operator.mul, [factor[sample] for factor in factors]) ** 2
    product, square = latest * earlier, latest * latest
    terms = weights * product, weights * square, product, square, earlier * earlier
    signals = Signals(*xp.stack(terms).mean((2, 3)))

    mean *= each.kept_momentum
    mean = backend.add_product(mean, each.momentum, rotated)
    rotated = backend.add_product(rotated, backend.array(1 / NEWEST_SHARE - 1), mean)
    for factor in each.stride * factors[0], *factors[1:]:
        rotated *= factor
    updates = bases.change_bases(backend, rotated, left, right, back=True)
    if _is_large(layout) and layout.rows * layout.columns > _LARGE_SIDE**2 and not layout.is_table:
        excess = _concentration(backend, updates[sample], layout) * knobs.restraint
        updates *= xp.clip(excess, 1, None)[:, None, None] ** -0.5
    updates = backend.add_product(updates, each.shrink, params)
    may_move = xp.logical_and(xp.logical_or(grads, params), each.weight)
    return xp.where(may_move, updates, 0), mean, moments, signals


def watch(past: Progress, knobs: Knobs, signals: Signals) -> Progress:
    """The running means, after the signals of one more step."""
    # With this factor, `shared` is minus `energy` if later steps undo each step in full.
    shared = 2 * knobs.rescale * signals.whitened_product / (knobs.momentum + (knobs.momentum == 0))
    both = signals.square + knobs.rescale**2 * signals.momentum_square
    repetition, share = knobs.rescale * signals.product / (both + 1e-12), 0.05 * (knobs.weight > 0)
    return past._replace(
        shared=past.shared + knobs.signals * (shared - past.shared),
        energy=past.energy + knobs.signals * (signals.whitened_square - past.energy),
        repetition=past.repetition + share * (repetition - past.repetition),
    )


def plan_turn(layout: Layout, step: Any, refresh_every: int | None) -> tuple[Any, Any]:
    """Whether a rotated stack's bases turn after this step, and the steps between turns."""
    period = _EARLY_PERIOD + (_LATE_PERIOD - _EARLY_PERIOD) * (step >= _SETTLING_STEPS)
    period = refresh_every or (period if _is_large(layout) else _PERIOD)
    return (step < _FIRST_TURNS) | ((step + 1) % period == 0), period


def turn(
    backend: Backend, knobs: Knobs, progress: Progress, period: Any, arrays: Sequence[Array]
) -> tuple[Array, tuple[Side, Side]]:
    """A stack's momentum and sides in new bases.

    `arrays` are its gradients, and its momentum and sides as `move` left them. `progress` has
    watched this step.
    """
    xp, (grads, mean, (left, right)) = backend.xp, arrays
    rotated = bases.change_bases(backend, _admit(backend, grads, knobs), left.basis, right.basis)
    # The longer the bases have stood, the further they turn. At rest they do not.
    share = xp.clip(1 / xp.clip(progress.num_used, 1, None), period / (period + 20), None)
    share = share * (knobs.weight > 0)
    return bases.refresh(backend, (left, right), rotated, mean, share, progress)


def _is_large(layout: Layout) -> bool:
    return min(layout.rows, layout.columns) >= _LARGE_SIDE


def _concentration(backend: Backend, samples: Array, layout: Layout) -> Array:
    """The geometric mean of the matrices' sides over their ranks, from some rows and columns.

    With singular values s, the rank is (Σ s²)² / Σ s⁴. A sample of noise has a low rank only
    because it is small, so that part is exchanged for the whole matrix's.
    """
    _, rows, columns = samples.shape
    gram = backend.einsum("sin,sjn->sij" if rows < columns else "sni,snj->sij", samples, samples)
    trace = backend.xp.linalg.diagonal(gram).sum(1)
    gram /= (trace + (trace == 0))[:, None, None]
    of_noise = 1 / layout.rows + 1 / layout.columns - 1 / rows - 1 / columns
    return ((gram**2).sum((1, 2)) + of_noise) * (layout.rows * layout.columns) ** 0.5


def _admit(backend: Backend, grads: Array, knobs: Knobs) -> Array:
    """The gradients in the moments' units, or zeros for those that are skipped."""
    admitted = backend.xp.nan_to_num(grads)
    admitted /= knobs.grad_rms[:, None, None]
    admitted *= knobs.weight[:, None, None]
    return admitted


def _whiten(
    backend: Backend, moments: Moments, rotated: Array, knobs: Knobs
) -> tuple[Moments, list[Array]]:
    """The second moments with this gradient, and the factors of 1 over each entry's RMS."""
    keep = knobs.kept_squares
    if isinstance(moments, tuple):
        sides = bases.update_eigenvalues(backend, moments, rotated, keep, knobs.memory)
        levels, spectra = zip(*(bases.relative_to_mean(side.values) for side in sides), strict=True)
        left, right = ((x + _DAMPING) ** -0.5 * (x + 0.01) ** _TILT for x in spectra)
        left = left * (levels[0] * levels[1]) ** -0.25
        return sides, [left[:, :, None], right[:, None, :]]
    keep, add = keep[:, None, None], knobs.memory[:, None, None]
    squares = backend.add_product(keep * moments, add, rotated**2)
    level, relative = bases.relative_to_mean(squares.reshape(len(squares), -1))
    return squares, [((level * (relative + _DAMPING)) ** -0.5).reshape(squares.shape)]
