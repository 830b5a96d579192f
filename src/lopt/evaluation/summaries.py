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
    return loss[:, -max(1, loss.shape[1] // 10) :].mean(axis=1)


def has_diverged(loss: Float[np.ndarray, "seeds steps"]) -> Bool[np.ndarray, " seeds"]:
    """Whether a run's loss was ever not finite, or ended over ten times as high as runs start.

    The start is the greatest first loss in size, since one seed's may be near zero or below it.
    """
    finite = np.isfinite(loss)
    loss = np.where(finite, loss, 0)
    start = np.abs(loss[:, 0]).max()
    return ~finite.all(axis=1) | ((start > 0) & (final_loss(loss) > 10 * start))


def measure_loss(loss: Float[np.ndarray, "seeds steps"], measure: str) -> float:
    """The mean over seeds: of the final loss if `measure` is `"final"`, or else of every step's."""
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

    `held_out` has the final models' figures by split and by name. A baseline's are from the setting
    of `held_out_tuning`. `speed_up` comes with its standard error.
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
    """Averages long curves over even stretches, so that a file and a plot stay small."""
    stretches = np.array_split(loss, min(_MAX_CURVE_POINTS, loss.shape[1]), axis=1)
    means = np.stack([stretch.mean(axis=1) for stretch in stretches], axis=1)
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
    """The length from which on every run would have ended at or below `target`.

    The first length that would have is no measure: a short run's final loss is the mean of very
    few batches, so a noisy curve dips below the target by luck long before it is there.
    """
    above = np.flatnonzero(final_loss_so_far(loss) > target)
    steps = int(above[-1]) + 2 if len(above) else 1
    return steps if steps <= len(loss) else None
