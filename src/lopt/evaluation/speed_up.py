"""Speed-up: the steps that a baseline needs to reach an optimizer's loss, over the optimizer's own.

A ratio of losses means another thing on every task, where a ratio of steps means the same. The
baseline is run for half, all and twice the steps, each time with its own decay. Between those runs
and beyond them, log steps are taken to be linear in log loss.
"""

import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

_LEAST, _MOST = 0.1, 10.0


def lengths_to_run(num_steps: int) -> list[int]:
    return sorted({max(1, num_steps // 2), num_steps, 2 * num_steps})


def speed_up(
    losses: Float[np.ndarray, " seeds"], num_steps: int, baseline: Mapping[int, np.ndarray]
) -> tuple[float, float]:
    """An optimizer's speed-up, and its standard error from the paired differences in loss.

    `baseline` has the losses on the same seeds, by the length of the run. An optimizer that
    diverged on any seed gets the least speed-up.
    """
    if not np.isfinite(losses).all():
        return _LEAST, math.nan
    means = {steps: float(x.mean()) for steps, x in baseline.items() if np.isfinite(x).all()}

    def ratio(loss: float) -> float:
        log_ratio = _log_steps_to_reach(loss, means) - math.log(num_steps)
        return math.exp(min(max(log_ratio, math.log(_LEAST)), math.log(_MOST)))

    mean, differences = float(losses.mean()), losses - baseline[num_steps]
    if len(losses) == 1:
        return ratio(mean), math.nan
    error = float(differences.std(ddof=1)) / math.sqrt(len(losses))
    return ratio(mean), (ratio(mean - error) - ratio(mean + error)) / 2


def _log_steps_to_reach(loss: float, by_steps: Mapping[int, float]) -> float:
    """Interpolates between runs. A longer run that ends no lower than a shorter one is no help."""
    points: list[tuple[float, float]] = []
    are_positive = min(loss, *by_steps.values()) > 0
    on_axis = math.log if are_positive else float
    for steps, reached in sorted(by_steps.items()):
        if not points or on_axis(reached) < points[-1][0]:
            points.append((on_axis(reached), math.log(steps)))
    target, (lowest, its_steps) = on_axis(loss), points[-1]
    if target < lowest and its_steps < math.log(max(by_steps)):
        return math.inf
    if len(points) == 1:
        return its_steps if target == lowest else math.copysign(math.inf, lowest - target)
    after = next((i for i in range(1, len(points)) if points[i][0] <= target), len(points) - 1)
    (high, fewer), (low, more) = points[after - 1], points[after]
    return fewer + (more - fewer) * (high - target) / (high - low)
