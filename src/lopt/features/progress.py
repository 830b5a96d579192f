"""Features of how far training has come."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_TIME_SCALES = (1, 3, 10, 30, 100, 300, 1e3, 3e3, 1e4, 3e4, 1e5)
_MILESTONES = (0.03, 0.1, 0.2, 0.4, 0.6, 0.8, 0.9, 1.0)


def time_features(step: Int[Array, ""]) -> Float[Array, "11"]:
    """The step on many scales: tanh(step / s - 1) for eleven s, from 1 to 100,000 steps."""
    return jnp.tanh(step.astype(jnp.float32) / jnp.asarray(_TIME_SCALES, jnp.float32) - 1)


def progress_features(step: Int[Array, ""], num_steps: int | Int[Array, ""]) -> Float[Array, "8"]:
    """The run's progress: tanh(10 (step / num_steps - f)) for eight f, from 0.03 to 1."""
    fraction = step.astype(jnp.float32) / jnp.asarray(num_steps, jnp.float32)
    return jnp.tanh(10 * (fraction - jnp.asarray(_MILESTONES, jnp.float32)))
