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

from lopt._pretrained.array_library import Array, Backend, average
from lopt._pretrained.control import Shapes
from lopt._pretrained.moments import Progress

_SAMPLE_SIDE = 256
# In standard deviations: what marks a matrix in a trained model, and what marks one in any model.
CLEAR, _BEYOND_DOUBT = 5, 12
# The share of the votes that shows a model to be trained, and to have a trained part.
MOST, _SOME = 0.5, 0.1
_ROUNDING = 1e-10


class Evidence(NamedTuple):
    """For each matrix, its sum and its unevenness, in standard deviations.

    The unevenness is that of the sizes of its rows and columns, or if greater that of its signs.
    The variance and the mean square are those of its entries.
    """

    rectangles: Array
    unevenness: Array
    variance: Array
    mean_square: Array


def sample(matrices: Array) -> Array:
    """Evenly spaced rows and columns of a stack, which are all that `examine` needs."""
    rows, columns = (-(-size // _SAMPLE_SIDE) for size in matrices.shape[1:])
    return matrices[:, ::rows, ::columns]


def examine(backend: Backend, samples: Array) -> Evidence:
    """The evidence for a stack. A vector has no rectangles."""
    xp, count, mean_square = backend.xp, len(samples), (samples**2).mean((1, 2))
    samples = samples - samples.mean((1, 2))[:, None, None]
    variance = (samples**2).mean((1, 2))
    if min(samples.shape[1:]) == 1:
        return Evidence(xp.zeros_like(variance), xp.zeros_like(variance), variance, mean_square)
    # What is left of a constant matrix is rounding, which is the same in every entry.
    is_varied = variance > _ROUNDING * mean_square
    samples = samples * (is_varied / xp.sqrt(variance + 1e-35))[:, None, None]
    both = xp.concatenate([samples, samples**2])
    squares = both**2
    # The squared Gram matrix also counts the rectangles that have no width or no height.
    flat = (squares.sum(1) ** 2).sum(1) + (squares.sum(2) ** 2).sum(1) - (squares**2).sum((1, 2))
    sums = (backend.einsum("sin,sjn->sij", both, both) ** 2).sum((1, 2)) - flat
    # The second term allows for rounding, where a few entries outweigh all the others.
    deviation = xp.sqrt(4 * abs(sums[count:]) + 1e-5 * flat[count:] + 1)
    excess = samples**2 - 1
    lines = xp.concatenate([excess.sum(x) ** 2 / excess.shape[x] for x in (1, 2)], 1)
    # Each line's term is a chi-squared variable, with one degree of freedom.
    unevenness = lines.mean(1) / ((excess**2).mean((1, 2)) + 1e-3) - 1
    unevenness *= is_varied * (lines.shape[1] / 2) ** 0.5
    offset = abs(mean_square - variance) * is_varied / (variance + 1e-35)
    unevenness = xp.maximum(unevenness, xp.sqrt(offset * math.prod(samples.shape[1:])))
    return Evidence(sums[:count] / deviation, unevenness, variance, mean_square)


def judge(
    backend: Backend, evidence: Evidence, shapes: Shapes, fine_tune: Array, past: Progress
) -> Progress:
    """Sets `trained` for the matrices that are at their first step.

    Where `fine_tune` is 0 or 1, it overrides the evidence.

    Single matrices can mislead, so the model is judged first, by the matrices' `votes`. In a
    trained model, a matrix that looks random may be a new head, or one that training hardly
    changed. Vectors, which have no votes, go with the model unless they are constant, or may be a
    head with one output.
    """
    xp, votes, is_drawn = backend.xp, shapes.votes, evidence.mean_square > 0
    share = average(evidence.rectangles > CLEAR, votes * is_drawn)
    is_unusual = (abs(evidence.rectangles) > CLEAR) | (evidence.unevenness > CLEAR)
    is_varied = evidence.variance > _ROUNDING * evidence.mean_square
    is_varied_vector = is_varied & (shapes.is_vector > shapes.may_be_head)
    is_trained = (evidence.rectangles > _BEYOND_DOUBT) | (
        (is_unusual | is_varied_vector) & (share > _SOME)
    )
    is_trained = is_trained | ((fine_tune == 1) & (share <= MOST))
    verdict = xp.where(is_trained, 1.0, 0.5 * (share > MOST)) * is_drawn * (fine_tune != 0)
    return past._replace(trained=xp.where(past.first_rms == 0, verdict, past.trained))
