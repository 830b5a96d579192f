"""Tells a trained matrix from a newly drawn one, by the fourth moment of its singular values.

If the entries are independent, whatever their distribution, that moment is known to within 2 parts
in rows + columns. Training moves it by far more, mostly upwards.
"""

import jax.numpy as jnp

SHORTEST_SIDE, _LONGEST_SIDE = 8, 256


def excess_moment(matrix):
    """The moment's relative excess over a random matrix's, and that in standard deviations."""
    strides = [-(-size // _LONGEST_SIDE) for size in matrix.shape]
    sample = matrix[:: strides[0], :: strides[1]]
    sample = sample - sample.mean()
    sample = sample / jnp.sqrt(jnp.mean(sample**2) + 1e-35)
    sample = sample if sample.shape[0] <= sample.shape[1] else sample.T
    rows, columns = sample.shape
    moment = jnp.sum((sample @ sample.T) ** 2) - jnp.sum(sample**4)
    excess = moment / (rows * columns * (rows + columns - 2)) - 1
    return excess, excess * (rows + columns) / 2
