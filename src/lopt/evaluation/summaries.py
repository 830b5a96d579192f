"""Turns the raw losses of a comparison into its results.

Figures that sum up the training losses of several seeds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from lopt.reports.results import OptimizerResult, TaskResults, TuningResult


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


def final_loss_so_far(loss: Float[np.ndarray, " steps"]) -> Float[np.ndarray, " steps"]:
    """What `final_loss` would be if the run had stopped after 1, 2, 3... steps."""
    ends = np.arange(1, len(loss) + 1)
    widths = np.maximum(1, ends // 10)
    # Summed from the end, or a large early loss would round away a tiny late one.
    remaining = np.append(np.cumsum(loss[::-1])[::-1], 0)
    return (remaining[ends - widths] - remaining[ends]) / widths


# The most points that are kept of one curve.
_POINTS = 250


class OptimizerRuns(NamedTuple):
    """One optimizer's runs on one task, with the seeds on each array's leading axis."""

    name: str
    tuning: TuningResult | None
    loss: np.ndarray
    test: dict[str, np.ndarray]
    seconds_per_step: float


def summarise_task(
    name: str, trials: Sequence[OptimizerRuns], warnings: list[str], reference: str | None = None
) -> TaskResults:
    """Measures every trial against a baseline that held: `reference`, or the lowest at the end."""
    finals = {
        trial.name: float(final_loss_so_far(trial.loss.mean(axis=0))[-1])
        for trial in trials
        if trial.tuning is not None and not has_diverged(trial.loss).any()
    }
    if reference not in finals:
        reference = min(finals, key=finals.__getitem__, default=None)
    target = None if reference is None else finals[reference]
    results = [_result(trial, target) for trial in trials]
    return TaskResults(name, results, reference, target, warnings)


def thin_curves(loss: Float[np.ndarray, "seeds steps"]) -> list[list[float]]:
    """Averages long curves over even stretches, so that a file and a plot stay small."""
    stretches = np.array_split(loss, min(_POINTS, loss.shape[1]), axis=1)
    means = np.stack([stretch.mean(axis=1) for stretch in stretches], axis=1)
    return [[float(f"{value:.7g}") for value in curve] for curve in means]


def _result(trial: OptimizerRuns, target: float | None) -> OptimizerResult:
    lost = has_diverged(trial.loss)
    loss = np.where(lost[:, None], np.nan, trial.loss)
    steps = None if target is None or lost.any() else _steps_to_target(loss.mean(axis=0), target)
    return OptimizerResult(
        name=trial.name,
        tuning=trial.tuning,
        diverged=lost.tolist(),
        mean_loss=loss.mean(axis=1).tolist(),
        final_loss=final_loss(loss).tolist(),
        test={name: np.where(lost, np.nan, x).tolist() for name, x in trial.test.items()},
        steps_to_target=steps,
        seconds_per_step=trial.seconds_per_step,
        curves=thin_curves(np.where(np.isfinite(trial.loss), trial.loss, np.nan)),
    )


def _steps_to_target(loss: Float[np.ndarray, " steps"], target: float) -> int | None:
    """The length from which on every run would have ended at or below `target`.

    The first length that would have is no measure: a short run's final loss is the mean of very
    few batches, so a noisy curve dips below the target by luck long before it is there.
    """
    above = np.flatnonzero(final_loss_so_far(loss) > target)
    steps = int(above[-1]) + 2 if len(above) else 1
    return steps if steps <= len(loss) else None
