"""What K-FAC carries from step to step."""

from typing import final

import equinox as eqx
from jaxtyping import Array, Float, Int, PyTree

from lopt.optimizers.kfac.curvature import Average


@final
class KFACStats(eqx.Module):
    """How the last call went.

    - `step`: The number of steps taken. Burn-in does not count.
    - `rate`, `momentum`: What the last step used.
    - `damping`: The same, or what the next step will use if it adapts.
    - `rho`: The last ratio of the actual to the predicted change in loss, if the damping adapts.
    - `skipped`: The number of steps that were dropped because they were not finite.
    """

    step: Int[Array, "*lanes"]
    rate: Float[Array, "*lanes"]
    momentum: Float[Array, "*lanes"]
    damping: Float[Array, "*lanes"]
    rho: Float[Array, "*lanes"]
    skipped: Int[Array, "*lanes"]


@final
class KFACState(eqx.Module):
    """Arrays only. `average.statistics` and `inverses` follow the order of `KFAC.layers`."""

    calls: Int[Array, "*lanes"]
    average: Average
    inverses: list[PyTree]
    velocity: list[Array]
    stats: KFACStats
