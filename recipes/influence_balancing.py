"""Influence balancing: a parameter whose short-term effect is the opposite of its lasting one.

The problem is from Tallec and Ollivier 2017, "Unbiasing truncated backpropagation through time",
with the sizes of Vicol, Metz and Sohl-Dickstein 2021.
"""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

import lopt


class Influence(eqx.Module):
    """The one meta-parameter."""

    theta: Float[Array, ""]


class InfluenceBalancing(lopt.AbstractUnroll):
    """A chain of cells, each of which moves halfway to the next. The first should reach 1.

    Theta is added to the first `num_positive` cells and taken from the rest. Those are more, but
    they are further away, so their influence arrives late.
    """

    schedule: lopt.AbstractTruncationSchedule
    size: int = 23
    num_positive: int = 10

    def init(self, meta, problem, length, key):
        return jnp.ones(self.size)

    def step(self, meta, problem, cells, key):
        signs = jnp.where(jnp.arange(self.size) < self.num_positive, 1.0, -1.0)
        cells = (cells + jnp.pad(cells[1:], (0, 1))) / 2 + signs * meta.theta
        return cells, (cells[0] - 1) ** 2 / 2
