"""What K-FAC carries from step to step.

Users store this state, so its leaves are part of the file format.
"""

from typing import final

import equinox as eqx
from jaxtyping import Array, Float, Int, PyTree

from lopt.kfac.curvature.estimation import Average


@final
class KFACStats(eqx.Module):
    """What K-FAC's last update did. It is the `stats` of K-FAC's state.

    **Attributes:**

    - `step`: The number of steps so far. The calls of the burn-in do not count.
    - `rate`, `momentum`: The values in the last step that was not dropped.
    - `damping`: The value in the last step or, if the damping adapts, that for the next step.
    - `rho`: The last ratio of the actual to the predicted change in loss, if the damping adapts.
        Otherwise K-FAC uses this field to remember whether the loss is a sum or a mean.
    - `skipped`: The number of steps dropped as not finite, or because the loss contradicted them.
    """

    step: Int[Array, "*lanes"]
    rate: Float[Array, "*lanes"]
    momentum: Float[Array, "*lanes"]
    damping: Float[Array, "*lanes"]
    rho: Float[Array, "*lanes"]
    skipped: Int[Array, "*lanes"]


@final
class KFACState(eqx.Module):
    """What K-FAC carries from step to step. It holds only arrays, so it can be saved or scanned.

    **Attributes:**

    - `calls`: The number of calls of `update`, including those of the burn-in.
    - `average`: The moving average of each layer's statistics, in the order of `KFAC.layers`.
    - `inverses`: Each block's latest inverse, in the same order, with the damping that it had then.
    - `velocity`: The last update δ, with one array for each trained leaf. During the burn-in it is
        the last gradient, by which the first step is judged.
    - `stats`: What the last update did.
    """

    calls: Int[Array, "*lanes"]
    average: Average
    inverses: list[PyTree]
    velocity: list[Array]
    stats: KFACStats
