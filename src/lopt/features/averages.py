"""Moving averages of one tensor's gradient."""

from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float


@final
class Momenta(eqx.Module):
    """Moving averages at several decays: m <- d m + (1 - d) x, from zero and not debiased.

    **Arguments:**

    - `decays`: Each between 0 and 1.
    """

    decays: tuple[float, ...] = eqx.field(static=True)

    def __init__(self, decays: Sequence[float]):
        self.decays = tuple(decays)

    def init(self, param: Float[Array, "*shape"]) -> Float[Array, "decays *shape"]:
        """Zeros, one for each decay and parameter."""
        return jnp.zeros((len(self.decays), *param.shape), jnp.float32)

    def update(
        self, averages: Float[Array, "decays *shape"], value: Float[Array, "*shape"]
    ) -> Float[Array, "decays *shape"]:
        """Takes `value` into the averages."""
        decays = jnp.asarray(self.decays, jnp.float32).reshape((-1,) + (1,) * value.ndim)
        return decays * averages + (1 - decays) * value[None]
