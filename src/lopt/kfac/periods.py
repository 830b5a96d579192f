"""On which steps K-FAC estimates the curvature, and on which it inverts it.

The curvature changes fast while the model is new, and slowly after that. So unless a period is
given, it lengthens as the run goes on, until most steps cost only a gradient and two products for
each layer. The choice depends on the step's number alone, so it is the same in every lane of a
`vmap`.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

# The curvature is estimated on each of the `_FIRST_STEPS`. The mean gap between estimates then
# grows in proportion to the step's number, up to `_LONGEST_GAP`.
_FIRST_STEPS = 10
_LONGEST_GAP = 8
_FIRST_INVERSE_PERIOD = 5
# The period of the inversions doubles at each of these steps.
_DOUBLINGS = (40, 120)
# 2³² over the golden ratio. Its multiples, modulo 2³², are spread evenly and have no short cycle.
_GOLDEN_STRIDE = 0x9E3779B9


def is_estimate_due(t: Int[Array, ""], period: int | None) -> Bool[Array, ""]:
    """Whether step `t` adds its batch to the curvature.

    With no `period` the steps are spread evenly, but in no cycle. Data that comes in a cycle, such
    as eight batches in the same order, would otherwise show K-FAC only a part of itself.
    """
    if period is not None:
        return t % period == 0
    phase = (t.astype(jnp.uint32) * jnp.uint32(_GOLDEN_STRIDE)).astype(jnp.float32) / 2.0**32
    return phase * _mean_gap(t) <= 1


def decay_of_estimate(t: Int[Array, ""], period: int | None, ema: float | int) -> Float[Array, ""]:
    """How much of the moving average an estimate keeps.

    To decay by `ema` for every step of a gap would leave few batches in the average, and to decay
    by it only once would leave them stale. So the decay is `ema` to the power √gap, in between.
    """
    return jnp.asarray(ema) if period is not None else ema ** jnp.sqrt(_mean_gap(t))


def is_inversion_due(t: Int[Array, ""], period: int | None) -> Bool[Array, ""]:
    """Whether step `t` inverts the blocks."""
    if period is not None:
        return t % period == 0
    doublings = sum((t >= step).astype(t.dtype) for step in _DOUBLINGS)
    return t % (_FIRST_INVERSE_PERIOD << doublings) == 0


def _mean_gap(t: Int[Array, ""]) -> Float[Array, ""]:
    return jnp.clip(t.astype(jnp.float32) / _FIRST_STEPS, 1, _LONGEST_GAP)
