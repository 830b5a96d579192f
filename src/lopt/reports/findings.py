"""A comparison in words and figures, the same for a terminal and for a page.

Every optimizer meets the same seeds, so two are compared by their differences seed by seed. One is
called better only if a paired t-test says so at the 5% level.
"""

import math
import statistics
from collections.abc import Sequence

import numpy as np
from rich.console import Console

from lopt.reports.table import (
    EMPTY_CELL,
    TableCell,
    TableColumn,
    format_number,
    mean_cell,
    print_table,
    printable,
    say,
)
from lopt.storage.comparison_file import (
    ComparisonRecord,
    OptimizerResult,
    TaskResults,
    TuningResult,
)

# What each loss is called, by its key in a comparison's rows.
_LOSSES = {
    "mean_loss": "mean training loss",
    "final_loss": "final training loss",
    "valid_loss": "validation loss",
    "test_loss": "test loss",
}


def print_comparison(comparison: ComparisonRecord, console: Console | None = None) -> None:
    """Prints each task's tables and what they show, then how the figures were made."""
    console = console or Console()
    for task in comparison.tasks:
        console.line()
        say(console, printable(task.name), "bold")
        for columns in tables(comparison, task):
            print_table(columns, console)
            console.line()
        for sentence in describe_findings(comparison, task):
            say(console, sentence)
        for warning in task.warnings:
            say(console, f"Warning: {printable(warning)}", "yellow")
    console.line()
    for sentence in sum_up(comparison):
        say(console, sentence, "bold")
    say(console, describe_method(comparison), "dim")


def tables(comparison: ComparisonRecord, task: TaskResults) -> list[list[TableColumn]]:
    """A task's table of training losses and its table of held-out ones. It may lack either."""
    found = []
    for key in _judged_losses(comparison, task):
        is_held_out = key in ("valid_loss", "test_loss")
        names = [TableCell(printable(result.name)) for result in task.results]
        tunings = [x.held_out_tuning if is_held_out else x.tuning for x in task.results]
        columns = [TableColumn("Optimizer", names)]
        if any(tunings):
            columns.append(TableColumn("Tuned rate", [_setting_cell(x, None) for x in tunings]))
        if any(tuning and tuning.setting.get("weight_decay") for tuning in tunings):
            cells = [_setting_cell(tuning, "weight_decay") for tuning in tunings]
            columns.append(TableColumn("Weight decay", cells, optional=True))
        columns += _held_out_columns(task) if is_held_out else _training_columns(task)
        best = _best_baseline(task, key)
        if best and len(task.results) > 1:
            cells = [
                EMPTY_CELL if x is best else _difference_cell(x, best, key) for x in task.results
            ]
            columns.append(TableColumn("Paired difference", cells))
        if not is_held_out and task.target is not None:
            columns.append(TableColumn("Steps to target", list(map(_steps_cell, task.results))))
            cells = list(map(_time_cell, task.results))
            columns.append(TableColumn("Time to target", cells, optional=True))
        failures = [np.isnan(_losses(x, key)) if is_held_out else x.diverged for x in task.results]
        shares = [TableCell(f"{sum(x)}/{len(x)}") if len(x) else EMPTY_CELL for x in failures]
        found.append([*columns, TableColumn("Diverged", shares)])
    if found and task.speed_up_reference is not None:
        speed_ups = TableColumn("Speed-up", list(map(_speed_up_cell, task.results)))
        found[-1].insert(-1, speed_ups)  # In the last table, before "Diverged".
    return found


def describe_findings(comparison: ComparisonRecord, task: TaskResults) -> list[str]:
    """How each given optimizer did against the best baseline, by each loss that is judged."""
    sentences = []
    for result in task.results:
        name = printable(result.name)
        failures, seeds = sum(result.diverged), len(result.diverged)
        if failures:
            rest = "" if failures == seeds else "; its losses are those of the rest"
            sentences.append(f"{name} diverged on {failures} of {seeds} seeds{rest}.")
        elif result.tuning is None:
            for key in _judged_losses(comparison, task):
                baseline = _best_baseline(task, key)
                if baseline and _has_finite_losses(result, key):
                    sentences.append(_describe_gap(result, baseline, key))
    if task.target is not None:
        reference = printable(str(task.reference))
        sentences.append(f"The target is {reference}'s final loss, {format_number(task.target)}.")
    if task.speed_up_reference is not None:
        key = _held_out_loss(task) if _best_baseline(task, "valid_loss") else "final_loss"
        sentences.append(
            f"Speed-up is the steps that {printable(task.speed_up_reference)} needs for the same "
            f"{_LOSSES[str(key)]}, over {comparison.num_steps:,}. Outside 0.5 to 2 it is "
            "extrapolated."
        )
    if any(x.tuning and x.test and not x.held_out_tuning for x in task.results):
        sentences.append(
            "The baselines were tuned on training loss, so their test figures are left out. "
            "`lopt evaluate` makes a new comparison, with fair ones."
        )
    return sentences


def describe_settings(task: TaskResults) -> list[str]:
    """What each baseline was tuned to."""
    sentences = []
    for result in task.results:
        tunings = {"training": result.tuning, "validation": result.held_out_tuning}
        if result.tuning == result.held_out_tuning:
            del tunings["training"]
        for loss, tuning in tunings.items():
            if tuning is not None:
                values = ", ".join(
                    f"{name} {_format_setting(x)}" for name, x in tuning.setting.items()
                )
                sentences.append(printable(f"{result.name}, for {loss} loss: {values}."))
    return sentences


def sum_up(comparison: ComparisonRecord) -> list[str]:
    """How each given optimizer did over all of several tasks."""
    wins: dict[str, list[bool]] = {}
    speed_ups: dict[str, list[float]] = {}
    for task in comparison.tasks:
        baselines = [result for result in task.results if result.tuning]
        for result in task.results:
            if result.tuning is None and baselines:
                key = _judged_losses(comparison, task)[0]
                won = all(_is_significantly_lower(result, baseline, key) for baseline in baselines)
                wins.setdefault(printable(result.name), []).append(won)
            if result.tuning is None and result.speed_up is not None:
                speed_ups.setdefault(printable(result.name), []).append(result.speed_up)
    loss = _LOSSES[f"{comparison.measure}_loss"].replace("validation", "held-out")
    sentences = [
        f"{name} has a lower {loss} than every baseline, beyond noise, on {sum(won)} of "
        f"{len(won)} tasks."
        for name, won in wins.items()
        if len(won) > 1
    ]
    return sentences + [
        f"The speed-up of {name} has a geometric mean of {statistics.geometric_mean(found):.2f}, a "
        f"median of {statistics.median(found):.2f} and a worst of {min(found):.2f}."
        for name, found in speed_ups.items()
        if len(found) > 1
    ]


def describe_method(comparison: ComparisonRecord) -> str:
    """A paragraph on how the figures were made."""
    seeds = _count_with_noun(comparison.num_seeds, "fresh seed")
    steps = _count_with_noun(comparison.num_steps, "step")
    error = ", ± one standard error" if comparison.num_seeds > 1 else ""
    text = f"Averages over {seeds}{error}, in runs of {steps}."
    if comparison.measure != "valid":
        text += " Mean loss is the training loss over a run; final loss, over its last tenth."
    baselines = [result for task in comparison.tasks for result in task.results if result.tuning]
    if not baselines:
        return text
    purposes = [_LOSSES[f"{comparison.measure}_loss"]]
    if comparison.measure != "valid" and any(result.held_out_tuning for result in baselines):
        purposes.append("and for validation loss where held-out figures are shown")
    judged = "test loss, or else validation loss" if comparison.measure == "valid" else "loss"
    return (
        f"{text} A paired difference is an optimizer's {judged}, less the best baseline's on the "
        f"same seed. Tuned on other seeds for {', '.join(purposes)}: "
        f"{', '.join(dict.fromkeys(map(_name_in_full, baselines)))}."
    )


def _judged_losses(comparison: ComparisonRecord, task: TaskResults) -> list[str]:
    """The key of the loss by which each of a task's tables is judged. The first is the main one."""
    if not task.results:
        return []
    keys = [f"{comparison.measure}_loss"] if comparison.measure != "valid" else []
    held_out = _held_out_loss(task)
    if held_out:
        keys.append(held_out)
    return keys


def _held_out_loss(task: TaskResults) -> str | None:
    """The key of the held-out loss to judge by, or `None` if the task has no held-out figures.

    The test loss is preferred, since the baselines were tuned on the validation split.
    """
    keys = {key for result in task.results for key in result.held_out_figures()}
    return next((key for key in ("test_loss", "valid_loss") if key in keys), None)


def _losses(result: OptimizerResult, key: str) -> list[float]:
    """Each seed's value for a key of `Comparison.rows`. It is empty if the optimizer lacks it."""
    training = {"mean_loss": result.mean_loss, "final_loss": result.final_loss}
    return (training | result.held_out_figures()).get(key, [])


def _has_finite_losses(result: OptimizerResult, key: str) -> bool:
    """Whether the optimizer has this loss, and it is finite on every seed."""
    losses = _losses(result, key)
    return bool(losses) and all(map(math.isfinite, losses))


def _best_baseline(task: TaskResults, key: str) -> OptimizerResult | None:
    """The baseline with the lowest loss among those that did not diverge, if there is one."""
    tuned = [result for result in task.results if result.tuning and _has_finite_losses(result, key)]
    return min(tuned, key=lambda result: statistics.fmean(_losses(result, key)), default=None)


def _is_significantly_lower(ours: OptimizerResult, theirs: OptimizerResult, key: str) -> bool:
    """Whether `ours` has a lower loss than `theirs`, by a two-sided paired t-test at the 5% level.

    An optimizer that diverged on any seed is never lower, and loses to one that diverged on none.
    """
    if not (_has_finite_losses(ours, key) and _has_finite_losses(theirs, key)):
        return _has_finite_losses(ours, key) and bool(_losses(theirs, key))
    differences = np.subtract(_losses(ours, key), _losses(theirs, key))
    if len(differences) < 2:
        return False
    error = differences.std(ddof=1) / math.sqrt(len(differences))
    if differences.mean() >= 0:
        return False
    t = -differences.mean() / error if error else math.inf
    return _probability_within(t, len(differences) - 1) > 0.95


def _probability_within(t: float, degrees_of_freedom: int) -> float:
    """The chance that Student's t lies between `-t` and `t`.

    For whole degrees of freedom it is a finite sum (Abramowitz and Stegun, 26.7.3 and 26.7.4).
    """
    angle = math.atan(t / math.sqrt(degrees_of_freedom))
    is_odd = degrees_of_freedom % 2 == 1
    first_power = 1 if is_odd else 0
    total = 0.0
    term = math.cos(angle) ** first_power
    for power in range(first_power, degrees_of_freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    series = math.sin(angle) * total
    return 2 / math.pi * (angle + series) if is_odd else series


def _training_columns(task: TaskResults) -> list[TableColumn]:
    return [
        TableColumn("Mean loss", _significance_cells(task.results, "mean_loss")),
        TableColumn("Final loss", _significance_cells(task.results, "final_loss")),
    ]


def _held_out_columns(task: TaskResults) -> list[TableColumn]:
    """The loss on each held-out split, and the metrics on the last of them."""
    keys = {key for result in task.results for key in result.held_out_figures()}
    losses = [key for key in ("valid_loss", "test_loss") if key in keys]
    columns = [
        TableColumn(_LOSSES[x].capitalize(), _significance_cells(task.results, x)) for x in losses
    ]
    last_loss = losses[-1]
    prefix = last_loss.removesuffix("loss")  # "valid_" or "test_".
    split = _LOSSES[last_loss].split()[0].capitalize()  # "Validation" or "Test".
    for key in sorted(key for key in keys - {last_loss} if key.startswith(prefix)):
        cells = [mean_cell(_losses(result, key)) for result in task.results]
        metric = printable(key.removeprefix(prefix))
        columns.append(TableColumn(f"{split} {metric}", cells, optional=True))
    return columns


def _significance_cells(results: Sequence[OptimizerResult], key: str) -> list[TableCell]:
    """A cell for each optimizer. One is marked as the best if it is below all others."""

    def is_best(result: OptimizerResult) -> bool:
        others = [other for other in results if other is not result]
        return bool(others) and all(_is_significantly_lower(result, other, key) for other in others)

    return [mean_cell(_losses(result, key))._replace(best=is_best(result)) for result in results]


def _difference_cell(ours: OptimizerResult, theirs: OptimizerResult, key: str) -> TableCell:
    if not _has_finite_losses(ours, key):
        return EMPTY_CELL
    return mean_cell(np.subtract(_losses(ours, key), _losses(theirs, key)).tolist(), digits=2)


def _setting_cell(tuning: TuningResult | None, name: str | None) -> TableCell:
    """A cell for the value called `name` in a baseline's setting, or for its rate if `None`."""
    if tuning is None:
        return EMPTY_CELL
    value = tuning.rate if name is None else tuning.setting.get(name)
    return TableCell(format_number(value, 2)) if isinstance(value, float) else EMPTY_CELL


def _steps_cell(result: OptimizerResult) -> TableCell:
    if any(result.diverged):
        return EMPTY_CELL
    return TableCell("never" if result.steps_to_target is None else f"{result.steps_to_target:,}")


def _time_cell(result: OptimizerResult) -> TableCell:
    if result.steps_to_target is None:
        return EMPTY_CELL
    seconds = result.steps_to_target * result.seconds_per_step
    if seconds >= 1:
        scale, unit = 1, "s"
    elif seconds >= 1e-3:
        scale, unit = 1e3, "ms"
    else:
        scale, unit = 1e6, "µs"
    return TableCell(f"{format_number(seconds * scale, 2)} {unit}")


def _speed_up_cell(result: OptimizerResult) -> TableCell:
    if result.speed_up is None:
        return EMPTY_CELL
    error = f"±{result.speed_up_error:.2f}" if result.speed_up_error > 0 else ""
    return TableCell(f"{result.speed_up:.2f}", error)


def _describe_gap(result: OptimizerResult, baseline: OptimizerResult, key: str) -> str:
    """A sentence that compares an optimizer's loss with a baseline's, and says if it is noise."""
    ours, theirs = (statistics.fmean(_losses(x, key)) for x in (result, baseline))
    side = "below" if ours < theirs else "above"
    if ours == theirs:
        gap = "equal to"
    elif ours <= 0 or theirs <= 0:  # A percentage or a ratio would mean nothing.
        gap = f"{format_number(abs(ours - theirs))} {side}"
    elif 0.1 < ours / theirs < 2:
        gap = f"{abs(ours / theirs - 1):.1%} {side}"
    else:
        gap = f"{format_number(ours / theirs, 2)} times"
    if (
        ours == theirs
        or _is_significantly_lower(result, baseline, key)
        or _is_significantly_lower(baseline, result, key)
    ):
        caveat = ""
    else:
        caveat = ", which is within noise" if len(result.diverged) > 1 else ", on a single seed"
    subject = f"{printable(result.name)}: {_LOSSES[key]}"
    return f"{subject} {gap} that of tuned {_name_in_full(baseline)}{caveat}."


def _name_in_full(baseline: OptimizerResult) -> str:
    description = baseline.tuning.description if baseline.tuning else ""
    return printable(f"{baseline.name} ({description})")


def _format_setting(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:.3g}"


def _count_with_noun(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
