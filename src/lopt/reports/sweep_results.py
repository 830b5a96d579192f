"""What a sweep found: each point's scores over its seeds, as a table and as a page with plots."""

import itertools
import math
import statistics
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from lopt.reports import table
from lopt.reports.page import render
from lopt.reports.table import TableCell, TableColumn, format_number, printable
from lopt.storage.run_rows import BEST_VALIDATION, RECENT_LOSS
from lopt.storage.sweep_files import SweepRecord, parse_value, show_value

# A plot with more lines than this shows only the best of them at each value.
_MAX_LINES = 6
# Only this many scores get plots, and a terminal may drop the columns of the rest.
_NUM_MAIN_SCORES = 3
_MAX_FAULTS_LISTED = 20

_Point = tuple[str, ...]


class SweepResults:
    """What `sweep_recipe` returns: a sweep's folder, as it was when it was read.

    It prints as the table of `lopt recipe sweep`, and in a notebook it shows the plots as well.

    **Attributes:**

    - `folder`: The sweep's folder.
    """

    def __init__(self, folder: Path, record: SweepRecord, rows: list[dict[str, Any]]):
        self.folder, self.record, self._rows = folder, record, rows
        self._recipe = tomllib.loads(self.record.recipe)
        # The rows of the runs that finished, for every point of the grid.
        self._finished: dict[_Point, list[dict[str, Any]]] = {}
        for run, row in zip(self.record.runs(), self._rows, strict=True):
            finished = self._finished.setdefault(run.point, [])
            if row["status"] == "finished":
                finished.append(row)
        self._scores, self._baseline_notes = self._choose_scores()

    def rows(self) -> list[dict[str, Any]]:
        """The runs, for `pandas.DataFrame`.

        **Returns:**

        A dictionary for each point and seed, as `read_runs` gives them.
        """
        return [dict(row) for row in self._rows]

    def columns(self) -> list[TableColumn]:
        """The table, with a row for each point."""
        points = list(self._finished)
        seeds = len(self.record.seeds)
        columns = [
            TableColumn(printable(label), [TableCell(printable(show_value(x[i]))) for x in points])
            for i, label in enumerate(self.record.labels())
        ]
        counts = [TableCell(f"{len(rows)} of {seeds}") for rows in self._finished.values()]
        columns.append(TableColumn("Runs finished", counts))
        # The best point is marked separately for each number of steps.
        by_length: dict[str, list[_Point]] = {}
        for point, length in self.record.lengths().items():
            by_length.setdefault(str(length), []).append(point)
        for index, (name, heading) in enumerate(self._scores.items()):
            # A run that failed or diverged keeps its point from being marked as the best.
            cells = {}
            for same_length in by_length.values():
                values = [self._values(point, name) for point in same_length]
                padded = [found + [math.nan] * (seeds - len(found)) for found in values]
                cells |= zip(same_length, table.loss_cells(padded), strict=True)
            in_order = [cells[point] for point in points]
            columns.append(TableColumn(heading, in_order, optional=index >= _NUM_MAIN_SCORES))
        return columns

    def notes(self) -> list[str]:
        """What the table's figures are."""
        kind = "loss" if "fit" in self._recipe else "meta-loss"
        notes = [
            "Figures are means over the seeds that finished, with standard errors. The "
            f"{kind} is averaged over the last tenth of a run. The lowest mean is marked, even if "
            "its lead is within those errors."
        ]
        if any(name.startswith("evaluation/") for name in self._scores):
            notes.append("A task's loss is that of training it afresh with the run's result.")
        return notes + self._baseline_notes

    def faults(self) -> list[str]:
        """A sentence for each run that failed or diverged, and one for those not yet finished."""
        faults = []
        for row in self._rows:
            missing = [x for name, x in self._scores.items() if math.isnan(row.get(name, 0))]
            if "message" in row:
                faults.append(printable(f"{row['run']} {row['status']}: {row['message']}"))
            elif missing and row["status"] == "finished":
                faults.append(f"{row['run']} diverged, and is left out of: {', '.join(missing)}.")
        more = len(faults) - _MAX_FAULTS_LISTED
        if more > 0:
            faults[_MAX_FAULTS_LISTED:] = [f"And {more} more, which `lopt.read_runs` lists."]
        count = sum(row["status"] == "unfinished" for row in self._rows)
        if count:
            faults.append(f"Still under way, or not yet begun: {count} of {len(self._rows)} runs.")
        return faults

    def charts(self) -> list[tuple[str, bytes]]:
        """A description and a plot for each swept key and main score."""
        from lopt.reports.plots import sweep_svg

        charts = []
        grid = list(self.record.grid.values())
        scores = list(self._scores.items())[:_NUM_MAIN_SCORES]
        for (axis, label), (name, heading) in itertools.product(
            enumerate(self.record.labels()), scores
        ):
            values = list(map(parse_value, grid[axis]))
            are_numbers = all(type(x) in (int, float) and math.isfinite(x) for x in values)
            x = values if are_numbers else list(map(show_value, grid[axis]))
            svg = sweep_svg(heading, label, x, self._lines(axis, name))
            charts.append((f"{heading} against {label}", svg))
        return charts

    def print(self, console: Console | None = None) -> None:
        """Prints the table, the runs that went wrong, and what the figures are."""
        console = console or Console()
        console.line()
        table.print_table(self.columns(), console)
        console.line()
        for fault in self.faults():
            table.say(console, fault, "yellow")
        table.say(console, " ".join(self.notes()), "dim")

    def __repr__(self) -> str:
        return table.as_text(self.print)

    def _repr_html_(self) -> str:
        return render("sweep_results.html", sweep=self)

    def _choose_scores(self) -> tuple[dict[str, str], list[str]]:
        """Returns the heading of each score that gets a column, by name, and some sentences.

        A baseline whose loss is the same in every run gets a sentence in place of a column.
        """
        rows = [row for rows in self._finished.values() for row in rows]
        logged = dict.fromkeys(name for row in rows for name in row)
        scores = {RECENT_LOSS: "Loss" if "fit" in self._recipe else "Meta-loss"}
        scores[BEST_VALIDATION] = "Best validation"
        measure = rows[0].get("evaluation.measure", "mean") if rows else "mean"
        sentences = []
        for name in logged:
            if name.startswith("evaluation/") and name.endswith(f"/{measure}_loss"):
                # The name is "evaluation/TASK/LOSS", or "evaluation/TASK/BASELINE/LOSS".
                subject = printable(name.removeprefix("evaluation/").rpartition("/")[0])
                task, _, baseline = name.rpartition("/")[0].rpartition("/")
                values = {row.get(name) for row in rows}
                is_baseline = f"{task}/{measure}_loss" in logged
                is_constant = len(values) == 1 and None not in values
                if is_baseline and is_constant:
                    where = subject.rpartition("/")[0]
                    loss = format_number(rows[0][name])
                    sentences.append(f"Tuned {baseline} has a {measure} loss of {loss} on {where}.")
                else:
                    scores[name] = f"{subject}: {measure} loss"
        return {name: heading for name, heading in scores.items() if name in logged}, sentences

    def _values(self, point: _Point, name: str) -> list[float]:
        return [row[name] for row in self._finished[point] if name in row]

    def _lines(self, axis: int, name: str) -> dict[str, list[tuple[float, float]]]:
        """The mean and error of a score along one key, for each setting of the other keys."""
        labels = self.record.labels()
        lines = {}
        for point in self._finished:
            pairs = (f"{labels[i]} {show_value(x)}" for i, x in enumerate(point) if i != axis)
            line = lines.setdefault(", ".join(pairs), [])
            line.append(_mean_and_error(self._values(point, name)))
        # Runs of different lengths are never reduced to the best of them.
        lengths_differ = "steps" in self.record.grid and labels[axis] != "steps"
        if len(lines) <= _MAX_LINES or lengths_differ:
            return lines
        by_value = zip(*lines.values(), strict=True)
        best = [min(found, key=lambda pair: (math.isnan(pair[0]), pair[0])) for found in by_value]
        return {"the best over the other keys": best}


def _mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    """The mean of the finite values and its standard error, each NaN if there are too few."""
    finite = [value for value in values if math.isfinite(value)]
    error = statistics.stdev(finite) / math.sqrt(len(finite)) if len(finite) > 1 else math.nan
    return statistics.fmean(finite or [math.nan]), error
