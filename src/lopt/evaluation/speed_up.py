"""Speed-up: the steps that a baseline needs to reach an optimizer's loss, over the optimizer's own.

A ratio of losses means another thing on every task, where a ratio of steps means the same. The
baseline is run for half, all and twice the steps, each time with its own decay. Between those runs
and beyond them, log steps are taken to be linear in log loss.
"""

import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

_MIN_SPEED_UP, _MAX_SPEED_UP = 0.1, 10.0


def lengths_to_run(num_steps: int) -> list[int]:
    """The numbers of steps for which the baseline is run: half, all and twice `num_steps`."""
    return sorted({max(1, num_steps // 2), num_steps, 2 * num_steps})


def speed_up(
    losses: Float[np.ndarray, " seeds"], num_steps: int, baseline: Mapping[int, np.ndarray]
) -> tuple[float, float]:
    """An optimizer's speed-up, and its standard error from the paired differences in loss.

    `baseline` has the losses on the same seeds, by the length of the run. An optimizer that
    diverged on any seed gets the least speed-up.
    """
    if not np.isfinite(losses).all():
        return _MIN_SPEED_UP, math.nan
    means = {steps: float(x.mean()) for steps, x in baseline.items() if np.isfinite(x).all()}

    def ratio(loss: float) -> float:
        log_ratio = _log_steps_to_reach(loss, means) - math.log(num_steps)
        return math.exp(min(max(log_ratio, math.log(_MIN_SPEED_UP)), math.log(_MAX_SPEED_UP)))

    mean = float(losses.mean())
    differences = losses - baseline[num_steps]
    if len(losses) == 1:
        return ratio(mean), math.nan
    error = float(differences.std(ddof=1)) / math.sqrt(len(losses))
    return ratio(mean), (ratio(mean - error) - ratio(mean + error)) / 2


def _log_steps_to_reach(loss: float, loss_by_steps: Mapping[int, float]) -> float:
    """The log of the number of steps that the baseline needs to reach `loss`.

    It is interpolated or extrapolated from the baseline's runs, linearly in log loss, or in the
    loss itself if any loss is not positive. A run that ends no lower than a shorter one is ignored.
    """
    are_positive = min(loss, *loss_by_steps.values()) > 0
    transform = math.log if are_positive else float
    # Each point is a transformed loss and its log steps. The losses fall as the steps rise.
    points: list[tuple[float, float]] = []
    for steps, reached in sorted(loss_by_steps.items()):
        if not points or transform(reached) < points[-1][0]:
            points.append((transform(reached), math.log(steps)))
    target = transform(loss)
    lowest, log_steps_at_lowest = points[-1]
    if target < lowest and log_steps_at_lowest < math.log(max(loss_by_steps)):
        return math.inf  # The baseline stopped improving before it reached the target.
    if len(points) == 1:
        if target == lowest:
            return log_steps_at_lowest
        return math.copysign(math.inf, lowest - target)
    # Use the two points on either side of the target, or else the two nearest to it.
    after = next((i for i in range(1, len(points)) if points[i][0] <= target), len(points) - 1)
    high, log_shorter = points[after - 1]
    low, log_longer = points[after]
    return log_shorter + (log_longer - log_shorter) * (high - target) / (high - low)
