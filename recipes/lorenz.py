"""Finding two constants of the Lorenz system from one coordinate of its trajectory.

The system is chaotic, so the exact gradient of the loss is useless, and only a smoothed one leads
anywhere. The problem is from Li, Harrison, Sohl-Dickstein, Smith and Metz 2023,
"Variance-reduced gradient estimation via noise-reuse in online evolution strategies".
"""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

import lopt


class LogConstants(eqx.Module):
    """The logarithms of the two constants that are learned."""

    log_a: Float[Array, ""]
    log_r: Float[Array, ""]


class Lorenz(lopt.AbstractUnroll):
    """Euler steps of a learned system beside the true one, scored by their squared gap in z."""

    schedule: lopt.AbstractTruncationSchedule
    true_a: float = 10.0
    true_r: float = 28.0
    time_step: float = 0.005

    def init(self, meta, problem, length, key):
        start = jnp.array([1.2, 1.3, 1.6])
        return start, start

    def step(self, meta, problem, state, key):
        a, r = jnp.exp(meta.log_a), jnp.exp(meta.log_r)
        learned = self.advance(state[0], a, r)
        true = self.advance(state[1], self.true_a, self.true_r)
        return (learned, true), (learned[2] - true[2]) ** 2, {"a": a, "r": r}

    def advance(self, point, a, r):
        x, y, z = point
        return point + self.time_step * jnp.stack([a * (y - x), x * (r - z) - y, x * y - 8 / 3 * z])
