"""Settings that a family draws afresh for each task."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, PRNGKeyArray

from lopt.checks import check_positive

Range = float | int | Sequence[float | int]
"""A fixed number, or the ends `(low, high)` between which it is drawn."""


def as_range(name: str, value: Range) -> tuple[float, float]:
    """Reads a positive number, or a pair `(low, high)` of them, as a pair."""
    ends = tuple(value) if isinstance(value, Sequence) else (value, value)
    for end in ends:
        check_positive(name, end)
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(f"`{name}` must be a number or a pair (low, high), got {value!r}.")
    return float(ends[0]), float(ends[1])


def log_uniform(
    key: PRNGKeyArray, ends: tuple[float, float], shape: tuple[int, ...] = ()
) -> Float[Array, "..."]:
    """Draws numbers whose logarithms are uniform between those of `ends`."""
    low, high = ends
    if low == high:
        return jnp.full(shape, low, float)
    return jnp.exp(jr.uniform(key, shape, minval=math.log(low), maxval=math.log(high)))
