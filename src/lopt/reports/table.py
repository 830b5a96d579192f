"""A comparison in words and figures, the same for a terminal and for a page.

`table_columns`, `describe_findings`, `count_wins` and `describe_method` decide what is said, as
plain text. `print_comparison` fits that to a terminal's width, and the page's template lays out the
same text in HTML, so the two cannot disagree.
"""

import io
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lopt.reports.results import Comparison, OptimizerResult, TaskResults


class TableCell(NamedTuple):
    """A figure, its standard error if it has one, and whether it is its column's best."""

    text: str
    error: str = ""
    best: bool = False


class TableColumn(NamedTuple):
    """One figure for each optimizer. An `optional` column may be dropped for lack of room."""

    heading: str
    cells: list[TableCell]
    optional: bool = False


_EMPTY_CELL = TableCell("-")


def print_comparison(comparison: Comparison, console: Console | None = None) -> None:
    """Prints each task's table and what it shows, then how the figures were made."""
    console = console or Console()
    for task in comparison.tasks:
        console.line()
        say(console, printable(task.name), "bold")
        if task.results:
            print_table(table_columns(task), console)
        for sentence in describe_findings(comparison, task):
            say(console, sentence)
        for warning in task.warnings:
            say(console, f"Warning: {printable(warning)}", "yellow")
    console.line()
    for sentence in count_wins(comparison):
        say(console, sentence, "bold")
    say(console, describe_method(comparison), "dim")


def print_table(columns: Sequence[TableColumn], console: Console) -> None:
    """Prints a table in the fullest layout that fits the console."""
    console.print(_fit_to_width(columns, console), crop=False)


def say(console: Console, text: str, style: str = "") -> None:
    """Prints a paragraph. It is never read as markup, and what cannot be encoded is replaced."""
    console.print(Text(_encodable(text, console), style), width=min(console.width, 100))


def as_text(print_to: Callable[[Console], None]) -> str:
    """What a function prints to a console, without colours."""
    file = io.StringIO()
    print_to(Console(file=file, width=120, force_jupyter=False, force_terminal=False))
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines()).strip("\n")


def table_columns(task: TaskResults) -> list[TableColumn]:
    """The table of one task, with the optimizers' names first."""
    results = task.results
    table = [TableColumn("Optimizer", [TableCell(printable(result.name)) for result in results])]
    if any(result.tuning for result in results):
        table.append(TableColumn("Tuned rate", list(map(_rate_cell, results))))
    table.append(TableColumn("Mean loss", loss_cells([result.mean_loss for result in results])))
    table.append(TableColumn("Final loss", loss_cells([result.final_loss for result in results])))
    metrics = {name for result in results for name in result.test}
    if "loss" in metrics:
        losses = [result.test.get("loss", []) for result in results]
        table.append(TableColumn("Test loss", loss_cells(losses)))
    for name in sorted(metrics - {"loss"}):
        cells = [_mean_cell(result.test.get(name, [])) for result in results]
        table.append(TableColumn(f"Test {printable(name)}", cells, optional=True))
    if task.target is not None:
        table.append(TableColumn("Steps to target", [_steps_cell(result) for result in results]))
        table.append(TableColumn("Time to target", [_time_cell(result) for result in results]))
    shares = [TableCell(f"{sum(result.diverged)}/{len(result.diverged)}") for result in results]
    return [*table, TableColumn("Diverged", shares)]


def describe_findings(comparison: Comparison, task: TaskResults) -> list[str]:
    """How each given optimizer did against the best baseline, in what that was tuned for."""
    measure, baseline = comparison.measure, _best_baseline(comparison, task)
    sentences = []
    for result in task.results:
        name, failures, seeds = printable(result.name), sum(result.diverged), len(result.diverged)
        if failures:
            rest = "" if failures == seeds else "; its losses are those of the rest"
            sentences.append(f"{name} diverged on {failures} of {seeds} seeds{rest}.")
        elif result.tuning is None and baseline is not None:
            gap = _describe_gap(_tuned_measure(result, measure), _tuned_measure(baseline, measure))
            sentences.append(f"{name}: {measure} loss {gap} tuned {printable(baseline.name)}'s.")
    if task.target is not None:
        reference = printable(str(task.reference))
        sentences.append(f"The target is {reference}'s final loss, {format_number(task.target)}.")
    return sentences


def count_wins(comparison: Comparison) -> list[str]:
    """On how many of several tasks each given optimizer beat every baseline."""
    measure, wins = comparison.measure, {}
    for task in comparison.tasks:
        baseline = _best_baseline(comparison, task)
        for result in task.results:
            if result.tuning is None and baseline is not None:
                won = _tuned_measure(result, measure) < _tuned_measure(baseline, measure)
                wins.setdefault(printable(result.name), []).append(won)
    return [
        f"{name} has a lower {measure} loss than every baseline on {sum(won)} of {len(won)} tasks."
        for name, won in wins.items()
        if len(won) > 1
    ]


def describe_method(comparison: Comparison) -> str:
    """A paragraph on how the figures were made."""
    seeds = _counted(comparison.num_seeds, "fresh seed")
    steps = _counted(comparison.num_steps, "step")
    error = ", ± one standard error" if comparison.num_seeds > 1 else ""
    text = (
        f"Averages over {seeds}{error}. Mean loss is the training loss over the whole run of "
        f"{steps}; final loss, over its last tenth."
    )
    baselines = {
        f"{printable(result.name)} ({printable(result.tuning.description)})": None
        for task in comparison.tasks
        for result in task.results
        if result.tuning
    }
    if baselines:
        text += f" Tuned for {comparison.measure} loss, on other seeds: {', '.join(baselines)}."
    return text


def format_number(value: float, digits: int = 3) -> str:
    """A number to `digits` significant figures, as briefly as it can be read."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    if -3 <= int(exponent) < 5:
        return f"{value:.{max(0, digits - 1 - int(exponent))}f}"
    return f"{mantissa}e{int(exponent)}"


def printable(text: str) -> str:
    """Replaces what a terminal would obey or a page could not hold, such as an escape code."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)


def loss_cells(rows: Sequence[Sequence[float]]) -> list[TableCell]:
    """A cell for each optimizer's losses over its seeds, with the lowest mean marked as best."""
    # Only an optimizer that diverged on no seed can be the best.
    means = [np.mean(row) if len(row) and np.isfinite(row).all() else math.inf for row in rows]
    least = min(means) if len(rows) > 1 else math.nan
    return [
        _mean_cell(row)._replace(best=math.isfinite(mean) and bool(mean == least))
        for row, mean in zip(rows, means, strict=True)
    ]


def _mean_cell(values: Sequence[float]) -> TableCell:
    """The mean and the standard error of the finite values, to the same decimal place."""
    finite = [value for value in values if math.isfinite(value)]
    if not finite:
        return _EMPTY_CELL
    mean = format_number(float(np.mean(finite)))
    if len(finite) == 1:
        return TableCell(mean)
    error = float(np.std(finite, ddof=1)) / math.sqrt(len(finite))
    if "e" in mean or mean == "0":
        return TableCell(mean, f"±{format_number(error, 1)}")
    return TableCell(mean, f"±{error:.{len(mean.partition('.')[2])}f}")


def _rate_cell(result: OptimizerResult) -> TableCell:
    return TableCell(format_number(result.tuning.rate, 2)) if result.tuning else _EMPTY_CELL


def _steps_cell(result: OptimizerResult) -> TableCell:
    if any(result.diverged):
        return _EMPTY_CELL
    return TableCell("never" if result.steps_to_target is None else f"{result.steps_to_target:,}")


def _time_cell(result: OptimizerResult) -> TableCell:
    if result.steps_to_target is None:
        return _EMPTY_CELL
    seconds = result.steps_to_target * result.seconds_per_step
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return TableCell(f"{format_number(seconds * scale, 2)} {unit}")


def _tuned_measure(result: OptimizerResult, measure: str) -> float:
    """The loss that the baselines were tuned for. NaN, which never wins, if a seed diverged."""
    return float(np.mean(result.final_loss if measure == "final" else result.mean_loss))


def _best_baseline(comparison: Comparison, task: TaskResults) -> OptimizerResult | None:
    """The baseline with the lowest loss among those that did not diverge, if there is one."""
    tuned = [result for result in task.results if result.tuning and not any(result.diverged)]
    return min(tuned, key=lambda result: _tuned_measure(result, comparison.measure), default=None)


def _describe_gap(ours: float, theirs: float) -> str:
    """How one loss stands to another: as a percentage if they are close, or else as a ratio.

    Neither means anything unless both are positive, so otherwise it gives their difference.
    """
    side = "below" if ours < theirs else "above"
    if ours == theirs:
        return "equal to"
    if ours <= 0 or theirs <= 0:
        return f"{format_number(abs(ours - theirs))} {side}"
    if not 0.1 < ours / theirs < 2:
        return f"{format_number(ours / theirs, 2)} times"
    return f"{abs(ours / theirs - 1):.1%} {side}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _fit_to_width(columns: Sequence[TableColumn], console: Console) -> Table:
    """The fullest layout that fits. No figure is ever cut short: in the end, names are folded."""
    essential = [column for column in columns if not column.optional]
    unbounded = console.options.update_width(10_000)
    table, width = Table(), 0
    for compact, chosen in itertools.product([False, True], [columns, essential]):
        table = _lay_out(chosen, compact, console)
        width = console.measure(table, options=unbounded).maximum
        if width <= console.width:
            return table
    shortest = len(essential[0].heading)
    longest = max(shortest, *(Text(cell.text).cell_len for cell in essential[0].cells))
    table.columns[0].width = names = max(shortest, longest + console.width - width)
    table.width = width - longest + names
    return table


def _lay_out(columns: Sequence[TableColumn], compact: bool, console: Console) -> Table:
    """A `compact` table has one word on each line of a heading, and errors below their figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column(Text(_encodable(columns[0].heading, console)), overflow="fold")
    for column in columns[1:]:
        heading = _encodable(column.heading, console)
        words = heading.replace("accuracy", "acc.").split() if compact else heading.rsplit(" ", 1)
        table.add_column(Text("\n".join(words)), justify="right", no_wrap=True)
    before_error = "\n" if compact else " "
    for row in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*(_cell_text(cell, before_error, console) for cell in row))
    return table


def _cell_text(cell: TableCell, before_error: str, console: Console) -> Text:
    figure = _encodable(cell.text, console), "bold green" if cell.best else ""
    error = _encodable(cell.error and before_error + cell.error, console), "dim"
    return Text.assemble(figure, error)


def _encodable(text: str, console: Console) -> str:
    """`text` without the characters that the console's encoding lacks."""
    if console.options.ascii_only:
        text = text.replace("±", "+-").replace("µs", "us")
    return text.encode(console.encoding, "replace").decode(console.encoding)
