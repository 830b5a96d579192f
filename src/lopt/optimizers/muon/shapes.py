"""Reads a tensor of any rank as a stack of matrices, from its shape alone."""

import math


def as_matrices(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """The `(count, rows, columns)` to reshape a tensor to. A vector has one row or one column.

    - A convolution's kernel is flattened to its outputs by all else. Its window may come last, as
      in Equinox, or before the channels, as in Flax.
    - A first axis that is no longer than the second or the last stacks layers.
    - Any other first axis is set against all the rest, as attention's inputs are against its heads.
    """
    if len(shape) <= 2:
        return 1, math.prod(shape[:-1]), math.prod(shape[-1:])
    for rank in (3, 2):
        if len(shape) >= rank + 2:
            count, kernel = math.prod(shape[: -rank - 2]), shape[-rank - 2 :]
            if _is_window(kernel[2:], kernel[:2]):
                return count, kernel[0], math.prod(kernel[1:])
            if _is_window(kernel[:-2], kernel[-2:]):
                return count, math.prod(kernel[:-1]), kernel[-1]
    if shape[0] <= min(shape[1], shape[-1]):
        count, rows, columns = as_matrices(shape[1:])
        return shape[0] * count, rows, columns
    return 1, shape[0], math.prod(shape[1:])


def _is_window(sides: tuple[int, ...], channels: tuple[int, ...]) -> bool:
    return len(set(sides)) == 1 and sides[0] <= max(channels)
