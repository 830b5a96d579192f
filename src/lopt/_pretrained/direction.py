"""The step of one stack of matrices or vectors, under given hyperparameters.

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

from lopt._pretrained import bases, constants
from lopt._pretrained.array_library import Array, Backend
from lopt._pretrained.moments import Layout, Moments, Progress, Side


class Sizes(NamedTuple):
    """For each matrix, its gradient's largest entry, and means over the gradient in those units.

    A gradient that is not finite has sizes that are not.

    - `largest`: The largest absolute entry of the gradient.
    - `grad_square`, `square`: The mean squares of the gradient and of the matrix's values.
    - `product`: The mean of the products of the gradient and the values.
    - `density_or_mean`: For a table, the share of its rows that have a gradient. For a vector, the
        mean of its gradient. For any other matrix it is not read.
    """

    largest: Array
    grad_square: Array
    square: Array
    product: Array
    density_or_mean: Array


class Signals(NamedTuple):
    """What shows how far a gradient agrees with the momentum before it, as means over each matrix.

    A `product` is of the gradient and the momentum, and a `square` is of the gradient alone. In the
    first two fields, both are whitened.
    """

    whitened_product: Array
    whitened_square: Array
    product: Array
    square: Array
    momentum_square: Array


class Coefficients(NamedTuple):
    """The numbers of one step for each matrix, which `rule.decide` makes of its hyperparameters.

    If a matrix's gradient is skipped, its `grad_weight` and its three shares are zero.

    - `grad_rms`: The gradient's RMS, or 1 if it is not used.
    - `grad_weight`: Multiplies the gradient over its RMS, to put it in the moments' units.
    - `rescale`: Takes the moments from their last units to these.
    - `momentum_share`, `squares_share`, `signals_share`: The weights of this step in the running
        means of the gradient, of its squares and of the signals.
    - `kept_momentum`, `kept_squares`: Multiply the old values of the first two, and so also take
        them to the new units.
    - `direction_factor`: Multiplies the whitened direction. It is negative, to go downhill.
    - `decay_factor`: Multiplies the matrix's values, which are then added to the update.
    - `concentration_factor`: Multiplies a wide matrix's `_concentration`. If the product is over 1,
        the step is divided by its root.
    """

    grad_rms: Array
    grad_weight: Array
    rescale: Array
    momentum_share: Array
    squares_share: Array
    signals_share: Array
    kept_momentum: Array
    kept_squares: Array
    direction_factor: Array
    decay_factor: Array
    concentration_factor: Array


def measure(backend: Backend, layout: Layout, grads: Array, params: Array) -> Sizes:
    """The `Sizes` of each matrix in a stack."""
    xp, mean_product = backend.xp, backend.mean_product
    # Dividing before squaring keeps the squares in range. The units need no derivative.
    largest = backend.stop_gradient(xp.maximum(xp.amax(grads, (1, 2)), -xp.amin(grads, (1, 2))))
    unit = grads / (largest + (largest == 0))[:, None, None]
    density_or_mean = largest
    if min(layout.rows, layout.columns) == 1:
        density_or_mean = unit.mean((1, 2))
    elif layout.is_table:
        density_or_mean = xp.count_nonzero(xp.amax(unit, 2) - xp.amin(unit, 2), 1) / layout.rows
    return Sizes(
        largest=largest,
        grad_square=mean_product(unit, unit),
        square=mean_product(params, params),
        product=mean_product(unit, params),
        density_or_mean=density_or_mean,
    )


def move(
    backend: Backend, layout: Layout, coefficients: Coefficients, arrays: Sequence[Array]
) -> tuple[Array, Array, Moments, Signals]:
    """A stack's updates, its next momentum and second moments, and its signals.

    `arrays` are its gradients, values, momentum and second moments. The momentum is kept in the
    eigenbases, which only `refresh_bases` changes.
    """
    xp = backend.xp
    grads, params, mean, moments = arrays
    each = Coefficients(*(x[:, None, None] for x in coefficients))
    left, right = [side.basis for side in moments] if layout.is_rotated else [None, None]
    rotated = bases.change_bases(backend, _scale_grads(backend, grads, coefficients), left, right)

    moments, factors = _update_second_moments(backend, moments, rotated, coefficients)
    spaced = slice(None, None, constants.LARGE_SAMPLE_STRIDE if _is_large(layout) else 1)
    sample = (..., spaced, spaced)
    latest, earlier = rotated[sample], mean[sample]
    weights = functools.reduce(operator.mul, [factor[sample] for factor in factors]) ** 2
    product, square = latest * earlier, latest * latest
    terms = weights * product, weights * square, product, square, earlier * earlier
    signals = Signals(*xp.stack(terms).mean((2, 3)))

    mean *= each.kept_momentum
    mean = backend.add_product(mean, each.momentum_share, rotated)
    # This is the mix of gradient and momentum over the gradient's share, which `direction_factor`
    # multiplies back in.
    momentum_weight = backend.array(1 / constants.NEWEST_GRADIENT_SHARE - 1)
    rotated = backend.add_product(rotated, momentum_weight, mean)
    rotated *= each.direction_factor * factors[0]
    for factor in factors[1:]:
        rotated *= factor
    updates = bases.change_bases(backend, rotated, left, right, back=True)

    is_wide = _is_large(layout) and layout.rows * layout.columns > constants.LARGE_SIDE**2
    if is_wide and not layout.is_table:
        concentration = _concentration(backend, updates[sample], layout)
        excess = concentration * coefficients.concentration_factor
        updates *= xp.clip(excess, 1, None)[:, None, None] ** -0.5
    updates = backend.add_product(updates, each.decay_factor, params)
    may_move = xp.logical_and(xp.logical_or(grads, params), each.grad_weight)
    return xp.where(may_move, updates, 0), mean, moments, signals


def average_signals(past: Progress, coefficients: Coefficients, signals: Signals) -> Progress:
    """Takes the signals of one more step into `shared`, `energy` and `repetition`."""
    rescale, momentum_share = coefficients.rescale, coefficients.momentum_share
    # With this factor, `shared` is minus `energy` if later steps undo each step in full.
    shared = 2 * rescale * signals.whitened_product / (momentum_share + (momentum_share == 0))
    both_squares = signals.square + rescale**2 * signals.momentum_square
    repetition = rescale * signals.product / (both_squares + 1e-12)
    repetition_share = constants.REPETITION_SHARE * (coefficients.grad_weight > 0)
    return past._replace(
        shared=past.shared + coefficients.signals_share * (shared - past.shared),
        energy=past.energy + coefficients.signals_share * (signals.whitened_square - past.energy),
        repetition=past.repetition + repetition_share * (repetition - past.repetition),
    )


def plan_refresh(layout: Layout, step: Any, refresh_every: int | None) -> tuple[Any, Any]:
    """Whether a rotated stack's bases are refreshed after this step, and the period of that."""
    early, late = constants.LARGE_EARLY_PERIOD, constants.LARGE_LATE_PERIOD
    # `step` may be traced, so this cannot be an `if`.
    large_period = early + (late - early) * (step >= constants.SETTLING_STEPS)
    default_period = large_period if _is_large(layout) else constants.REFRESH_PERIOD
    period = refresh_every or default_period
    return (step < constants.FIRST_REFRESHES) | ((step + 1) % period == 0), period


def refresh_bases(
    backend: Backend,
    coefficients: Coefficients,
    progress: Progress,
    period: Any,
    arrays: Sequence[Array],
) -> tuple[Array, tuple[Side, Side]]:
    """Updates a stack's eigenvectors, and returns its momentum and sides in the new bases.

    `arrays` are its gradients, and its momentum and sides as `move` left them. `progress` must
    already include this step's signals, from `average_signals`.
    """
    xp = backend.xp
    grads, mean, (left, right) = arrays
    rotated = bases.change_bases(
        backend, _scale_grads(backend, grads, coefficients), left.basis, right.basis
    )
    # The longer the period, the more the new gradient counts. A skipped one counts for nothing.
    equal_share = 1 / xp.clip(progress.num_used, 1, None)
    share = xp.clip(equal_share, period / (period + constants.COVARIANCE_MEMORY_STEPS), None)
    share = share * (coefficients.grad_weight > 0)
    return bases.refresh(backend, (left, right), rotated, mean, share, progress)


def _is_large(layout: Layout) -> bool:
    return min(layout.rows, layout.columns) >= constants.LARGE_SIDE


def _concentration(backend: Backend, samples: Array, layout: Layout) -> Array:
    """For each matrix, the geometric mean of its sides divided by its effective rank.

    With singular values s, that rank is (Σ s²)² / Σ s⁴. It is estimated from `samples`, which are
    some of the rows and columns. Even pure noise has 1 / rank ≈ 1 / rows + 1 / columns, so that
    term for the sample's shape is replaced by the one for the whole matrix's.
    """
    _, rows, columns = samples.shape
    gram = backend.einsum("sin,sjn->sij" if rows < columns else "sni,snj->sij", samples, samples)
    trace = backend.xp.linalg.diagonal(gram).sum(1)
    gram /= (trace + (trace == 0))[:, None, None]
    size_correction = 1 / layout.rows + 1 / layout.columns - 1 / rows - 1 / columns
    return ((gram**2).sum((1, 2)) + size_correction) * (layout.rows * layout.columns) ** 0.5


def _scale_grads(backend: Backend, grads: Array, coefficients: Coefficients) -> Array:
    """The gradients in the moments' units, or zeros for those that are skipped."""
    scaled = backend.xp.nan_to_num(grads)
    scaled /= coefficients.grad_rms[:, None, None]
    scaled *= coefficients.grad_weight[:, None, None]
    return scaled


def _update_second_moments(
    backend: Backend, moments: Moments, rotated: Array, coefficients: Coefficients
) -> tuple[Moments, list[Array]]:
    """The second moments with this gradient, and the factors that whiten it.

    The factors' product is about 1 over each entry's RMS. A rotated stack has one factor for its
    rows and one for its columns, and any other has a single factor of its own shape.
    """

    def side_factor(relative: Array) -> Array:
        whitening = (relative + constants.WHITENING_DAMPING) ** -0.5
        damped = relative + constants.EXTRA_POWER_DAMPING
        return whitening * damped**constants.EXTRA_EIGENVALUE_POWER

    keep, add = coefficients.kept_squares, coefficients.squares_share
    if isinstance(moments, tuple):
        sides = bases.update_eigenvalues(backend, moments, rotated, keep, add)
        left_mean, left_relative = bases.relative_to_mean(sides[0].values)
        right_mean, right_relative = bases.relative_to_mean(sides[1].values)
        left, right = side_factor(left_relative), side_factor(right_relative)
        left = left * (left_mean * right_mean) ** -0.25
        return sides, [left[:, :, None], right[:, None, :]]
    keep, add = keep[:, None, None], add[:, None, None]
    squares = backend.add_product(keep * moments, add, rotated**2)
    level, relative = bases.relative_to_mean(squares.reshape(len(squares), -1))
    factor = (level * (relative + constants.WHITENING_DAMPING)) ** -0.5
    return squares, [factor.reshape(squares.shape)]
