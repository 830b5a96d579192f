"""Reduces training losses to the figures that tuning, validation and comparisons go by.

All three take their definitions of a final loss and of divergence from here. `summarise_task` then
measures each optimizer of a comparison by the steps that it needs to reach a baseline's final loss.
It all runs on the host, in NumPy.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from lopt.storage.comparison_file import OptimizerResult, TaskResults, TuningResult

# The most points that are kept of one curve.
_MAX_CURVE_POINTS = 250


def final_loss(loss: Float[np.ndarray, "seeds steps"]) -> Float[np.ndarray, " seeds"]:
    """The mean over the final tenth of each run, since one batch's loss is noisy."""
    window = max(1, loss.shape[1] // 10)
    return loss[:, -window:].mean(axis=1)


def has_diverged(loss: Float[np.ndarray, "seeds steps"]) -> Bool[np.ndarray, " seeds"]:
    """Whether each run had a loss that was not finite, or ended above ten times the initial loss.

    The initial loss is taken as the largest absolute first loss of any seed, because a single
    seed's may be negative or close to zero.
    """
    finite = np.isfinite(loss)
    loss = np.where(finite, loss, 0)
    start = np.abs(loss[:, 0]).max()
    return ~finite.all(axis=1) | ((start > 0) & (final_loss(loss) > 10 * start))


def measure_loss(loss: Float[np.ndarray, "seeds steps"], measure: str) -> float:
    """Averages the final loss if `measure` is `"final"`, and otherwise the loss of every step."""
    return float((final_loss(loss) if measure == "final" else loss).mean())


def final_loss_so_far(loss: Float[np.ndarray, " steps"]) -> Float[np.ndarray, " steps"]:
    """What `final_loss` would be if the run had stopped after 1, 2, 3... steps."""
    ends = np.arange(1, len(loss) + 1)
    widths = np.maximum(1, ends // 10)
    # Summed from the end, or a large early loss would round away a tiny late one.
    remaining = np.append(np.cumsum(loss[::-1])[::-1], 0)
    return (remaining[ends - widths] - remaining[ends]) / widths


class OptimizerRuns(NamedTuple):
    """One optimizer's runs on one task, with the seeds on each array's leading axis.

    **Attributes:**

    - `tuning`: The setting that gave `loss`. It is `None` unless the optimizer is a baseline.
    - `loss`: The training loss at each step.
    - `held_out`: The final models' loss and metrics, by split and then by name.
    - `held_out_tuning`: For a baseline, the setting that gave `held_out`.
    - `speed_up`: The speed-up and its standard error, if they were measured.
    """

    name: str
    tuning: TuningResult | None
    loss: np.ndarray
    held_out: dict[str, dict[str, np.ndarray]]
    seconds_per_step: float
    held_out_tuning: TuningResult | None = None
    speed_up: tuple[float, float] | None = None


def summarise_task(
    name: str,
    all_runs: Sequence[OptimizerRuns],
    warnings: list[str],
    reference: str | None = None,
    has_target: bool = True,
    speed_up_reference: str | None = None,
) -> TaskResults:
    """Measures every optimizer against the final loss of a baseline that did not diverge.

    That baseline is `reference`. If none is named, or it diverged, it is the one that ended lowest.
    There is no target if every baseline diverged, or if they were not tuned for training loss.
    """
    final_losses = {
        runs.name: float(final_loss_so_far(runs.loss.mean(axis=0))[-1])
        for runs in all_runs
        if has_target and runs.tuning is not None and not has_diverged(runs.loss).any()
    }
    if reference not in final_losses:
        reference = min(final_losses, key=final_losses.__getitem__, default=None)
    target = None if reference is None else final_losses[reference]
    results = [_summarise_optimizer(runs, target) for runs in all_runs]
    return TaskResults(name, results, reference, target, warnings, speed_up_reference)


def thin_curves(loss: Float[np.ndarray, "seeds steps"]) -> list[list[float]]:
    """Downsamples long curves by averaging bins of steps, so that a file and a plot stay small."""
    bins = np.array_split(loss, min(_MAX_CURVE_POINTS, loss.shape[1]), axis=1)
    means = np.stack([losses.mean(axis=1) for losses in bins], axis=1)
    return [[float(f"{value:.7g}") for value in curve] for curve in means]


def _summarise_optimizer(runs: OptimizerRuns, target: float | None) -> OptimizerResult:
    diverged = has_diverged(runs.loss)
    loss = np.where(diverged[:, None], np.nan, runs.loss)
    mean = loss.mean(axis=0)
    steps = None if target is None or diverged.any() else _steps_to_target(mean, target)

    def as_lists(figures: dict[str, np.ndarray]) -> dict[str, list[float]]:
        return {name: values.tolist() for name, values in figures.items()}

    return OptimizerResult(
        name=runs.name,
        tuning=runs.tuning,
        diverged=diverged.tolist(),
        mean_loss=loss.mean(axis=1).tolist(),
        final_loss=final_loss(loss).tolist(),
        test=as_lists(runs.held_out.get("test", {})),
        steps_to_target=steps,
        seconds_per_step=runs.seconds_per_step,
        curves=thin_curves(np.where(np.isfinite(runs.loss), runs.loss, np.nan)),
        valid=as_lists(runs.held_out.get("valid", {})),
        held_out_tuning=runs.held_out_tuning,
        speed_up=runs.speed_up[0] if runs.speed_up else None,
        speed_up_error=runs.speed_up[1] if runs.speed_up else math.nan,
    )


def _steps_to_target(loss: Float[np.ndarray, " steps"], target: float) -> int | None:
    """The number of steps after which the final loss stays at or below `target`, if it ever does.

    The first step at which it reaches `target` would be misleading. A short run's final loss is the
    mean of very few batches, so a noisy curve dips below the target by luck long before it stays.
    """
    above = np.flatnonzero(final_loss_so_far(loss) > target)
    # Index `i` is a run of `i + 1` steps, and the answer is one step longer than the last such run.
    steps = int(above[-1]) + 2 if len(above) else 1
    return steps if steps <= len(loss) else None
