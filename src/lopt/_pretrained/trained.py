"""Tells trained matrices from newly drawn ones.

Take the product of the four corners of each rectangle in a matrix, and add those up. If the entries
are drawn independently, the products have random signs and are uncorrelated, so the sum's variance
is known from their squares. That holds for any distribution, mask or scale of the rows. Training
adds matrices of low rank, whose products are all positive, and the sum rises far above its noise.

In a model that is known to be trained, it is enough that a matrix is unlike a plain random one:
that the sum is far below zero, that its rows or columns differ in size, or that its mean is not
zero.
"""

import math
from typing import NamedTuple

from lopt._pretrained import constants
from lopt._pretrained.array_library import Array, Backend, average
from lopt._pretrained.control import Shapes
from lopt._pretrained.moments import Progress

# A variance below this share of the mean square is only rounding, so the matrix is constant.
_ROUNDING = 1e-10


class Evidence(NamedTuple):
    """How unlike a newly drawn matrix each one is. The first two are in standard deviations.

    - `rectangles`: The sum over its rectangles of the products of their corners.
    - `unevenness`: How much its rows and columns differ in size, or how far its mean is from zero,
        whichever is greater.
    - `variance`, `mean_square`: Those of its entries.
    """

    rectangles: Array
    unevenness: Array
    variance: Array
    mean_square: Array


def sample(matrices: Array) -> Array:
    """Evenly spaced rows and columns of a stack, which are all that `gather_evidence` needs."""
    _, rows, columns = matrices.shape
    row_stride = math.ceil(rows / constants.TRAINED_SAMPLE_SIDE)
    column_stride = math.ceil(columns / constants.TRAINED_SAMPLE_SIDE)
    return matrices[:, ::row_stride, ::column_stride]


def gather_evidence(backend: Backend, samples: Array) -> Evidence:
    """The evidence for a stack. A vector has no rectangles."""
    xp, count = backend.xp, len(samples)
    mean_square = (samples**2).mean((1, 2))
    samples = samples - samples.mean((1, 2))[:, None, None]
    variance = (samples**2).mean((1, 2))
    if min(samples.shape[1:]) == 1:
        return Evidence(xp.zeros_like(variance), xp.zeros_like(variance), variance, mean_square)
    # What is left of a constant matrix is rounding, which is the same in every entry.
    is_varied = variance > _ROUNDING * mean_square
    samples = samples * (is_varied / xp.sqrt(variance + 1e-35))[:, None, None]

    # The sum over the rectangles of the squared entries gives the variance of the sum itself.
    both = xp.concatenate([samples, samples**2])
    squares = both**2
    # The squared Gram matrix also counts the rectangles that have no width or no height.
    flat = (squares.sum(1) ** 2).sum(1) + (squares.sum(2) ** 2).sum(1) - (squares**2).sum((1, 2))
    sums = (backend.einsum("sin,sjn->sij", both, both) ** 2).sum((1, 2)) - flat
    # The second term allows for rounding, where a few entries outweigh all the others.
    deviation = xp.sqrt(4 * abs(sums[count:]) + 1e-5 * flat[count:] + 1)

    excess = samples**2 - 1
    lines = xp.concatenate([excess.sum(x) ** 2 / excess.shape[x] for x in (1, 2)], 1)
    # The term of each row and column is a chi-squared variable, with one degree of freedom.
    unevenness = lines.mean(1) / ((excess**2).mean((1, 2)) + 1e-3) - 1
    unevenness *= is_varied * (lines.shape[1] / 2) ** 0.5
    offset = abs(mean_square - variance) * is_varied / (variance + 1e-35)
    unevenness = xp.maximum(unevenness, xp.sqrt(offset * math.prod(samples.shape[1:])))
    return Evidence(sums[:count] / deviation, unevenness, variance, mean_square)


def mark_trained(
    backend: Backend, evidence: Evidence, shapes: Shapes, fine_tune: Array, past: Progress
) -> Progress:
    """Sets `trained` for the matrices that are at their first step.

    Where `fine_tune` is 0 or 1, it overrides the evidence.

    Single matrices can mislead, so the model is judged first, by the share of its matrices that
    look trained, weighted by their `votes`. In a trained model, a matrix that looks random gets a
    half: it may be a new head, or one that training hardly changed. Vectors have no votes. They
    count as trained if the model is, unless they are constant or may be a head with one output.
    """
    xp, clear = backend.xp, constants.CLEAR_EVIDENCE
    is_nonzero = evidence.mean_square > 0
    share = average(evidence.rectangles > clear, shapes.votes * is_nonzero)
    is_unusual = (abs(evidence.rectangles) > clear) | (evidence.unevenness > clear)
    is_varied = evidence.variance > _ROUNDING * evidence.mean_square
    # The flags are 0 or 1, so this comparison means "a vector that cannot be a head".
    is_varied_vector = is_varied & (shapes.is_vector > shapes.may_be_head)
    is_conclusive = evidence.rectangles > constants.CONCLUSIVE_EVIDENCE
    is_likely = (is_unusual | is_varied_vector) & (share > constants.PARTLY_TRAINED_SHARE)
    is_trained = is_conclusive | is_likely
    # If the user says that a model is trained and the evidence does not, all of it counts.
    is_trained = is_trained | ((fine_tune == 1) & (share <= constants.TRAINED_MODEL_SHARE))
    in_doubt = 0.5 * (share > constants.TRAINED_MODEL_SHARE)
    verdict = xp.where(is_trained, 1.0, in_doubt) * is_nonzero * (fine_tune != 0)
    return past._replace(trained=xp.where(past.first_rms == 0, verdict, past.trained))
