"""Where a run stands, whether or not it knows when it will end.

The rate goes as `remaining / √horizon`. In a run of known length, the horizon is that length and
`remaining` falls linearly from 1 to 0. An open-ended run always behaves as if it were halfway, so
its rate falls as 1/√t. Once it learns of its end, the horizon stays, and `remaining` falls linearly
from where it is.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lopt._internal.trees import select
from lopt.optimizers.optimizer import check_steps_left

Scalar = Float[Array, ""]

_NO_END = 2**31 - 1
# An open-ended run starts as one of this length would. The higher rate of a shorter one does harm
# that a long run never makes up.
_SHORTEST_OPEN_HORIZON = 1000


class RateSchedule(NamedTuple):
    """The number of updates made, and the plan for the rest.

    - `end`: The number of updates at which the run ends.
    - `horizon`: The length of run that the rate is chosen for.
    - `slope`: How much `remaining` falls in each step.
    """

    step: Int[Array, ""]
    end: Int[Array, ""]
    horizon: Scalar
    slope: Scalar

    def steps_left(self) -> Scalar:
        """How many updates are to come, with the present one. Past the end it stays at 1."""
        return jnp.maximum(self.end - self.step, 1).astype(jnp.float32)

    def remaining(self) -> Scalar:
        """The share of the horizon that has yet to pass."""
        passed = self.step.astype(jnp.float32) / self.horizon
        return jnp.where(self.end == _NO_END, 1 - passed, self.slope * self.steps_left())

    def advance(self) -> "RateSchedule":
        """The schedule after one more update."""
        step = self.step + 1
        growing = jnp.maximum(self.horizon, 2 * step.astype(jnp.float32))
        return self._replace(
            step=step, horizon=jnp.where(self.end == _NO_END, growing, self.horizon)
        )

    def ending_in(self, steps_left: Any) -> "RateSchedule":
        """The schedule that ends after so many updates. An infinite number changes nothing."""
        check_steps_left(steps_left)
        left = jnp.asarray(steps_left, jnp.float32)
        is_given = left < _NO_END / 2
        is_whole_run = (self.step == 0) & (left >= 1)
        step = self.step.astype(jnp.float32)
        left = jnp.clip(left, 1, _NO_END / 2)
        # An open-ended run that is not yet halfway goes on as if it had always known its length.
        horizon = jnp.where(self.end == _NO_END, jnp.maximum(2 * step, step + left), self.horizon)
        remaining = self._replace(horizon=horizon).remaining()
        # A very short run has a far higher rate. A run that is under way must not jump to it.
        at_same_rate = self.remaining() * jnp.sqrt(horizon / self.horizon)
        may_jump = (horizon < self.horizon) & ~is_whole_run
        remaining = jnp.where(may_jump, jnp.minimum(remaining, at_same_rate), remaining)
        ending = RateSchedule(
            self.step, self.step + left.astype(jnp.int32), horizon, remaining / left
        )
        return select(is_given & (ending.end != self.end), ending, self)


def start_schedule(num_steps: Int[Array, ""] | None) -> RateSchedule:
    """The schedule of a run of `num_steps`, or of an open-ended one."""
    end = jnp.array(_NO_END if num_steps is None else num_steps, jnp.int32)
    horizon = jnp.array(_SHORTEST_OPEN_HORIZON if num_steps is None else num_steps, jnp.float32)
    return RateSchedule(jnp.zeros((), jnp.int32), end, horizon, 1 / horizon)
