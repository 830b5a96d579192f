"""Features of how far training has come."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_TIME_SCALES = (1, 3, 10, 30, 100, 300, 1e3, 3e3, 1e4, 3e4, 1e5)


def time_features(step: Int[Array, ""]) -> Float[Array, "11"]:
    """tanh(step / s - 1) for eleven time scales s, from 1 to 100,000 steps."""
    return jnp.tanh(step.astype(jnp.float32) / jnp.asarray(_TIME_SCALES, jnp.float32) - 1)
