"""A schedule that can be meta-learned."""

import math
from typing import final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from lopt.checks import check_count, check_positive


@final
class LearnableSchedule(eqx.Module):
    """A positive function of the step, for K-FAC's rate or damping. It starts out constant.

    Its logarithm is linear between evenly spaced knots, which are its meta-parameters.

    **Arguments:**

    - `value`: Where every knot starts.
    - `num_steps`: The length of the run. The last knot is at its last step, and holds after it.
    - `num_knots`: How many knots there are.
    """

    log_values: Float[Array, " knots"]
    num_steps: int = eqx.field(static=True)

    def __init__(self, value: float | int, num_steps: int, num_knots: int = 4):
        check_positive("value", value)
        check_count("num_knots", num_knots, 2)
        check_count("num_steps", num_steps, num_knots)
        self.log_values = jnp.full(num_knots, math.log(value), float)
        self.num_steps = num_steps

    @property
    def value(self) -> Float[Array, ""]:
        """The value at step 0."""
        return jnp.exp(self.log_values[0])

    @property
    def num_knots(self) -> int:
        """The number of knots."""
        return len(self.log_values)

    def __call__(self, step: ArrayLike) -> Float[Array, "..."]:
        dtype = self.log_values.dtype
        knots = jnp.linspace(0, self.num_steps - 1, self.num_knots, dtype=dtype)
        return jnp.exp(jnp.interp(jnp.asarray(step).astype(dtype), knots, self.log_values))
