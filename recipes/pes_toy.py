"""Learning a schedule of two rates, on a landscape whose early losses mislead.

The problem is the two-dimensional toy of Vicol, Metz and Sohl-Dickstein 2021, "Unbiased gradient
estimation in unrolled computation graphs with persistent evolution strategies".
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import lopt


class LogRates(eqx.Module):
    """The logarithms of the first and the last rate, between which the rate moves linearly."""

    theta: Float[Array, "2"]


def landscape(point):
    """A long slope towards y = 100, with ridges across it where x is near 0."""
    x, y = point
    bowl = jnp.sqrt(x**2 + 5) - jnp.sqrt(5)
    return bowl + jnp.sin(y) ** 2 * jnp.exp(-5 * x**2) + jnp.abs(y - 100) / 4


class Descent(lopt.AbstractUnroll):
    """Gradient descent from (1, 1). The paper's objective is the sum of an episode's losses."""

    schedule: lopt.ConstantSchedule

    def init(self, meta, problem, length, key):
        return jnp.ones(2), jnp.zeros(())

    def step(self, meta, problem, state, key):
        point, step = state
        first, last = jnp.exp(meta.theta)
        rate = first + (last - first) * step / self.schedule.length
        point -= rate * jax.grad(landscape)(point)
        # A mean per step of these is that sum.
        return (point, step + 1), self.schedule.length * landscape(point)
